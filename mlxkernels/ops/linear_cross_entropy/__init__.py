"""The loss that never holds all logits. It is made of other ops."""
