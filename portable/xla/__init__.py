"""Array forms as XLA runs them."""
