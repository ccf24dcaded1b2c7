"""The kernels that do all of a layer's work between two of its projections."""
