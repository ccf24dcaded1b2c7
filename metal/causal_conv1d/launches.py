"""The launch plans of the causal convolution's kernels."""

from mlxkernels.core.arrays import Spec
from mlxkernels.metal import sequence
from mlxkernels.metal.launch import Buffer, Launch, Template, fields, floats, optional, passed
from mlxkernels.ops.causal_conv1d.declaration import Inputs, Options

_SPAN = 32  # kSpan in common.h


def _width(specs: Inputs[Spec]) -> int:
    """How many channels a lane owns: four, if that divides them and their windows fit registers."""
    C, K = specs.weight.shape
    return 4 if C % 4 == 0 and K <= 6 else 1


def grid(specs: Inputs[Spec]) -> tuple[int, int]:
    return -(-specs.x.shape[2] // (32 * _width(specs))), sequence.slots(specs, _SPAN)


def _buffers(specs: Inputs[Spec], options: Options) -> dict[str, Buffer]:
    located = sequence.located(specs, specs.bias is not None, options.silu)
    return located | fields("x weight") | optional(specs, bias="float32", state=specs.x.dtype)


def _template(specs: Inputs[Spec]) -> Template:
    return {"Element": specs.x.dtype, "K": specs.weight.shape[1], "Width": _width(specs)}


def convolve(specs: Inputs[Spec], options: Options) -> Launch:
    buffers, outputs = _buffers(specs, options), sequence.outputs(specs)
    return Launch("causal_conv1d/convolve", buffers, outputs, _template(specs), grid(specs))


def taps(specs: Inputs[Spec], options: Options) -> Launch:
    """Gives the gradient before the activation, and each span's share of the taps' gradient."""
    C, K = specs.weight.shape
    outputs = floats(g=specs.x.shape, d_taps=(grid(specs)[1], K + 1, C))
    buffers = _buffers(specs, options) | passed("dy")
    return Launch(
        "causal_conv1d/taps", buffers, outputs, {"K": K, "Width": _width(specs)}, grid(specs)
    )


def inputs(specs: Inputs[Spec]) -> Launch:
    """Gives the gradients of x and of the first state."""
    buffers = sequence.located(specs) | passed("g") | fields("weight") | passed("d_last")
    outputs = dict(zip(("dx", "d_first"), specs.results, strict=True))
    return Launch("causal_conv1d/inputs", buffers, outputs, _template(specs), grid(specs))
