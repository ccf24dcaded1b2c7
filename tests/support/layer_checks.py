"""Runs a layer op, and compares it with the oracle."""

from mlxkernels.runtime import dispatch
from tests.support import arrays
from tests.support.oracle import relative_rms

LIMITS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}  # a layer rounds more than once


def run(layer, backend, variant=None, **more):
    return [arrays.to_numpy(x) for x in dispatch.run(layer.call(backend, variant, **more))]


def assert_close(results, expected, limit=1e-5):
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert relative_rms(got, wanted) <= limit, f"result {index}"


def check_on_the_cpu(layer, limit=1e-5):
    """Some layers have no C++ kernel but those of their parts."""
    in_parts = "mamba_convolution", "gated_convolution", "lightning_layer"
    fused = "parts" if layer.op.name in in_parts else "native"
    assert dispatch.explain(layer.call("jax")).variant == fused
    results = run(layer, "jax")
    assert_close(results, layer.expected(), limit)
    return results
