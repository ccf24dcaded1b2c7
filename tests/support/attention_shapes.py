"""Calls of attention at real models' sizes."""

import mlx.core as mx

import mlxkernels as mk
from mlxkernels.metal import sim
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.ops.kv_quantize.formats import Format
from mlxkernels.runtime.call import Call
from tests.support.limits import kernel_name

KEYS, KV_HEADS = 4096, 2


def zeros(T, heads, D, dtype="bfloat16"):
    return mx.zeros((1, T, heads, D), getattr(mx, dtype))


def paged_launches(D, G, format, dtype, Tq):
    """Attention's launch, and that of the merge if there is one."""
    cache, k = mk.KVCache(1, KV_HEADS, D, format=format, backend="metal-sim"), zeros(KEYS, 2, D)
    with sim.dry_run() as launches:
        cache.append(k, k)
        cache.attend(zeros(Tq, KV_HEADS * G, D, dtype))
    return [launch for launch in launches if kernel_name(launch).startswith("attention")]


def mlx_lm_call(D, G, bits, Tq, keys=KEYS, group=64):
    """What the patch makes of mlx-lm's quantized cache: no table, and heads before keys."""
    words = mx.zeros((1, KV_HEADS, keys, D * bits // 32), mx.uint32)
    scales = mx.zeros((1, KV_HEADS, keys, D // group), mx.bfloat16)
    inputs = Inputs(zeros(Tq, KV_HEADS * G, D), words, words, *[scales] * 4)
    return Call(OP, inputs, Options(0.1, form=Format(bits), heads_first=True), "metal-sim")
