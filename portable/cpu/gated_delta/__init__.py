"""The gated delta rule in C++."""
