"""What the C++ kernels of the selective scan and of SSD share."""
