"""The patch for mixtures of experts in a decoding step."""
