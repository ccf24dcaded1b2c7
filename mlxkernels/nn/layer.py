"""The call that all layers which mix tokens share."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.core.checks import Checker, nan_unless_valid


class Layer(nn.Module):
    """It checks a call, and hands it to `_forward`."""

    def __init__(self, dims: int) -> None:
        super().__init__()
        self._require_sizes(dims=dims)
        self._dims = dims

    def _require_sizes(self, **sizes: int) -> None:
        for name, size in sizes.items():
            self._check.count(name, size, least=1)

    @property
    def _check(self) -> Checker:
        return Checker(type(self).__name__)

    def __call__(
        self,
        x: mx.array,
        mask: mx.array | None = None,
        cache: Any = None,
        *,
        cu_seqlens: mx.array | None = None,
    ) -> mx.array:
        """Mixes each token of `x`, `[B, T, dims]`, with those before it.

        Args:
            x: The tokens.
            mask: `[B, T]` bool. False marks a token that is not there, whatever it holds. Its
                neighbours close up over it, and its output is zero.
            cache: From `make_cache()`. It carries the past from one call to the next.
            cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1` and no
                cache: independent sequences that are packed into one row.
        """
        if not isinstance(x, mx.array):
            raise self._check.type_error(
                f"x is a {type(x).__name__}; expected an MLX array. These layers are MLX modules."
            )
        if x.ndim != 3 or x.shape[2] != self._dims:
            raise self._check.value_error(f"x has shape {x.shape}; expected [B, T, {self._dims}].")
        if mask is None and cu_seqlens is None:
            return self._forward(x, None, cache, None)
        check, sizes = self._check, {"B": x.shape[0], "T": x.shape[1]}
        check.kind({"x": x}, {"mask": mask, "cu_seqlens": cu_seqlens})
        if mask is not None:
            check.shape("mask", mask, sizes, "B T")
            check.dtype("mask", mask, ["bool"])
        if cu_seqlens is None:
            return self._forward(x, mask, cache, None)
        if cache is not None:
            raise check.value_error(
                "cu_seqlens cannot go with a cache, which holds one sequence in each row. "
                "Pad the sequences to rows and give a mask instead."
            )
        y = self._forward(x, mask, None, check.packed("mlx", "cu_seqlens", cu_seqlens, sizes))
        (y,) = nan_unless_valid("mlx", cu_seqlens, x.shape[1], [y])
        return y

    def _wrong_cache(self, cache: object) -> TypeError:
        found = type(cache).__name__
        return self._check.type_error(
            f"cache is a {found}; expected one from this layer's make_cache()."
        )
