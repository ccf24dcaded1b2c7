"""Mamba's selective scan in C++."""
