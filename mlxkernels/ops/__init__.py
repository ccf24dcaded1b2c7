"""A folder for each op. It holds all of that op that is not a kernel.

`api.py` has the public function, `declaration.py` the inputs and their checks, and `reference.py`
the op in array operations, for `jax.numpy` and `mlx.core` alike, and in float64. The small private
ops in `layers/` and `rowwise/` have one file each.
"""
