"""The router of a mixture of experts, and the chosen experts."""
