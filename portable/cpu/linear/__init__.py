"""The C++ kernels of `mk.linear`."""
