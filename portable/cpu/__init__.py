"""C++ kernels for the CPU, and the code that builds and calls them."""
