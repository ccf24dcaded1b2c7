"""The Metal kernels that work on each token's row alone: norms, RoPE and sampling."""
