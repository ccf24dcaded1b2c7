"""The C++ kernels that do a few tokens of a whole layer in one call."""
