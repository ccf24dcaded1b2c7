"""The causal convolution in Metal."""
