"""The product with a dense or quantized weight."""
