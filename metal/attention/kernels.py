"""Attention's row. It has no backward kernel, so its gradients run in plain MLX ops."""

import functools
from typing import Any

import mlx.core as mx

from mlxkernels.core.arrays import Array, Spec
from mlxkernels.core.kernel import AnyKernel, Kernel, Run, Trial
from mlxkernels.core.op import Results, Role
from mlxkernels.metal.attention import launches
from mlxkernels.metal.attention.launches import MAX_WIDTH
from mlxkernels.metal.gpu import Gpu, Launcher
from mlxkernels.metal.launch import LEAST_DEVICE_SIZE, MAX_COUNT
from mlxkernels.metal.trials import is_small
from mlxkernels.ops.attention import inputs as attention
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import MAX_TOKENS, Inputs, Options, Signature
from mlxkernels.ops.attention.key_ranges import Window


def _supports(signature: Signature) -> str | None:
    B, Tq, H, D, _, Dv, _, positions = attention.sizes_of(signature.specs, signature.options)
    if signature.specs.seen is not None or signature.specs.bias is not None:
        return "the Metal kernel takes no mask of single keys"
    if max(D, Dv) > MAX_WIDTH:
        return f"the Metal kernel takes heads up to {MAX_WIDTH}, not {max(D, Dv)}"
    if B * Tq * H * max(signature.options.splits, 1) > MAX_COUNT or positions > MAX_TOKENS:
        return f"the Metal kernel takes B * Tq * H * splits up to {MAX_COUNT}, and 2^30 keys"
    return None


def _bind(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    specs, options = signature.specs, signature.options
    key_axis = 2 if options.heads_first else 1

    @functools.lru_cache(maxsize=4)  # the splits change only when the keys double
    def launchers(bit_length: int) -> tuple[Launcher, Launcher | None]:
        splits = launches.splits_for(specs, options, 1 << (bit_length - 1))
        attend = gpu.bind(signature, launches.simdgroup(specs, options, splits))
        if splits == 1:
            return attend, None
        return attend, gpu.bind(signature, launches.merge(specs, options, splits))

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        shape, table = inputs.k.shape, inputs.table
        positions = shape[key_axis] if table is None else shape[key_axis] * table.shape[1]
        attend, merge = launchers(positions.bit_length())
        if shape[0] * shape[1] * shape[2] < LEAST_DEVICE_SIZE:
            inputs = _with_larger_stores(inputs)
        y, lse = attend(inputs)
        return (y, lse) if merge is None else merge(inputs, parts=y, stats=lse)

    return run


def _stores_in(inputs: Inputs[Any]) -> dict[str, Any]:
    return OP.given(
        inputs._replace(table=None, ranges=None, shifts=None), Role.MEMORY, Role.CONSTANT
    )


def _with_larger_stores(inputs: Inputs[Array]) -> Inputs[Array]:
    """Repeats the pages of a cache's first few keys, so that MLX compiles no kernel for them."""
    stores = _stores_in(inputs).items()
    return inputs._replace(**{name: mx.concatenate([x] * LEAST_DEVICE_SIZE) for name, x in stores})


def _trial(signature: Signature) -> Trial:
    """One key head. An input has under eight elements here exactly if it has in the real call."""
    like, options = signature.specs, signature.options
    B, Tq, H, D, _, _, _, positions = attention.sizes_of(like, options)
    if is_small(like.q):
        T, heads = B * Tq, H
    else:
        T = 2 if is_small(like.ranges) else 4
        heads = {1: 8, 2: 12, 4: 28}[launches.tiles_for(like, options)] // T

    stores = _stores_in(like)
    pages, page_size = (1, 104) if like.table is None else (8, 15)
    specs = Inputs(
        q=Spec((1, T, heads, D), like.q.dtype),
        **{name: Spec((pages, page_size, 1, x.shape[3]), x.dtype) for name, x in stores.items()},
        table=like.table and Spec((1, 7 if is_small(like.table) else 8), "int32"),
        ranges=like.ranges and Spec((1, T, 2), "int32"),
        shifts=like.shifts and Spec((1, T, heads), "float32"),
    )
    splits = 2 if launches.splits_for(like, options, positions) > 1 else 1
    softcap = 0.0 if like.shifts is None else 5.0
    tiny = Options(0.1, Window(80, None), softcap, splits, options.form)
    return Trial(specs, tiny, tolerance=1e-2)  # on some GPUs MLX's own product keeps 11 bits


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
