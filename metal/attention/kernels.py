"""Attention's row. It has no backward kernel, so its gradients run in plain MLX ops."""

import functools
from typing import Any

import mlx.core as mx

from mlxkernels.algorithms import attention_inputs as attention
from mlxkernels.algorithms.attention import OP
from mlxkernels.algorithms.attention_inputs import MAX_TOKENS, Inputs, Options, Signature
from mlxkernels.core.arrays import Array, Spec
from mlxkernels.core.kernel import AnyKernel, Kernel, Run, Trial
from mlxkernels.core.op import Results, Role
from mlxkernels.metal.attention import launches
from mlxkernels.metal.launch import MAX_COUNT
from mlxkernels.metal.mlx_launch import Gpu, Launcher
from mlxkernels.metal.trials import is_small

_MAX_WIDTH = 256


def _supports(signature: Signature) -> str | None:
    B, Tq, H, D, _, Dv, _, positions = attention.sizes_of(signature.specs, signature.options)
    if max(D, Dv) > _MAX_WIDTH:
        return f"the Metal kernel takes heads up to {_MAX_WIDTH}, not {max(D, Dv)}"
    if B * Tq * H * max(signature.options.splits, 1) > MAX_COUNT or positions > MAX_TOKENS:
        return f"the Metal kernel takes B * Tq * H * splits up to {MAX_COUNT}, and 2^30 keys"
    return None


def _bind(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    specs, options = signature.specs, signature.options
    sizes = attention.sizes_of(specs, options)
    merge = gpu.bind(signature, launches.merge(specs, options))

    @functools.lru_cache(maxsize=2)  # the splits change only now and then, as the keys grow
    def attend_in(splits: int) -> Launcher:
        return gpu.bind(signature, launches.simdgroup(specs, options, splits))

    def run(inputs: Inputs[Any], cotangents: Results = ()) -> Results:
        page_size, positions = attention.extent(inputs, options)
        splits = launches.splits_for(sizes, options, positions)
        # This kernel reads its stores by their strides, but takes the rest to be contiguous.
        if inputs.ranges is None:
            ranges = attention.whole_ranges("mlx", options.window, sizes.B, sizes.Tq, positions)
        else:
            ranges = mx.contiguous(inputs.ranges)
        passed: dict[str, Array | int]
        passed = {"q": mx.contiguous(inputs.q), "ranges": ranges, "page_size": page_size}
        if inputs.table is not None:
            passed |= {"table": mx.contiguous(inputs.table), "pages": inputs.table.shape[1]}
        y, lse = attend_in(splits)(inputs, **passed)
        return (y, lse) if splits == 1 else merge(inputs, parts=y, stats=lse)

    return run


def _trial(signature: Signature) -> Trial:
    """One key head, whose shuffled pages hold seven keys each."""
    like, sizes = signature.specs, attention.sizes_of(signature.specs, signature.options)
    T = 1 if is_small(Spec((sizes.B, sizes.Tq, 2), "int32")) else 4
    pages, heads = 3 if is_small(like.table) else 8, 2 if launches.tiles_for(sizes) == 1 else 9
    stores = OP.given(like._replace(table=None, ranges=None), Role.MEMORY, Role.CONSTANT)
    specs = Inputs(
        q=Spec((1, T, heads, sizes.D), like.q.dtype),
        **{name: Spec((pages, 7, 1, x.shape[3]), x.dtype) for name, x in stores.items()},
        table=Spec((1, pages), "int32"),
        ranges=Spec((1, T, 2), "int32"),
    )
    is_split = launches.splits_for(sizes, signature.options, sizes.positions) > 1
    options = Options(0.1, splits=3 if is_split else 1, form=signature.options.form)
    return Trial(specs, options, tolerance=1e-2)  # on some GPUs MLX's own product keeps 11 bits


def rows(gpu: Gpu) -> list[AnyKernel]:
    kernel = Kernel(
        op=OP,
        variant="simdgroup",
        summary="the Metal kernel",
        supports=_supports,
        bind=functools.partial(_bind, gpu),
        trial=_trial,
    )
    return [kernel]
