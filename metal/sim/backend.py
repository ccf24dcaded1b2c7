"""What the dispatcher sees of the "metal-sim" back end."""

from mlxkernels import _arrays, _build
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels._errors import UnsupportedError
from mlxkernels.metal import selection
from mlxkernels.metal.sim.kernel import metal_kernel

_MAX_ELEMENTS = 2**24  # in one input; a call of this size already takes minutes


class Simulated:
    def choose(self, call: Call) -> Choice:
        try:
            _build.compiler()
        except _build.BuildError as error:
            raise UnsupportedError(f"the simulator needs a C++ compiler, and {error}") from None
        if (size := max(x.size for x in _arrays.present(call.inputs))) > _MAX_ELEMENTS:
            raise UnsupportedError(f"the simulator takes {_MAX_ELEMENTS} elements, not {size}")
        if _arrays.is_traced(call.kind, call.arrays):
            raise UnsupportedError("the simulator cannot read arrays inside mx.compile or mx.vmap")
        return selection.choose(call, lambda call, variant: None)

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        return selection.kernels(call).run(metal_kernel, variant, call)


BACKEND = Simulated()
