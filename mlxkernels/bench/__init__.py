"""`mlxkernels bench`: our kernels beside every installed peer, in one run."""
