"""The causal convolution in C++."""
