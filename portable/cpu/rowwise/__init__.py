"""The C++ kernels of the ops that work on each row alone."""
