"""Binds a launch plan to `mx.fast.metal_kernel`, or to the simulator in its place."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlxkernels.core.arrays import Array, dtype_in
from mlxkernels.core.kernel import AnySignature
from mlxkernels.core.op import Results
from mlxkernels.metal.gpu import Launcher
from mlxkernels.metal.launch import (
    NUMBERS,
    SIMD_WIDTH,
    Buffer,
    Constant,
    Field,
    Launch,
    Numbers,
    Passed,
    source_of,
)


class MetalGpu(NamedTuple):
    """An Apple GPU, or the simulator of one."""

    metal_kernel: Callable[..., Any]  # as `mx.fast.metal_kernel`
    has_nax: Callable[[], bool]

    def bind(self, signature: AnySignature, launch: Launch) -> Launcher:
        """Builds the kernel and its constant buffers, so that a call has only to list arrays."""
        header, source = source_of(launch.file)
        numbers = Numbers()
        # These statements have no line break, and so move no line number.
        declarations = "".join(f"{x} " for x in numbers.declare(launch, "as_type<float>"))
        buffers = {name: x for name, x in launch.buffers.items() if not isinstance(x, int | float)}
        if numbers:
            buffers[NUMBERS] = Constant(tuple(numbers))
        kernel = self.metal_kernel(
            name="mk_" + launch.file.replace("/", "_"),
            input_names=list(buffers),
            output_names=list(launch.outputs),
            source=declarations + source,
            header=header,
            ensure_row_contiguous=not launch.strided,
        )
        template = [
            (name, dtype_in(mx, value) if isinstance(value, str) else value)
            for name, value in launch.template.items()
        ]
        grid, threadgroup = (SIMD_WIDTH, *launch.simdgroups), (SIMD_WIDTH, launch.group, 1)
        shapes = [spec.shape for spec in launch.outputs.values()]
        dtypes = [dtype_in(mx, spec.dtype) for spec in launch.outputs.values()]
        constants, passed_names, in_order = _sort_buffers(list(signature.op.inputs), buffers)

        def run(
            inputs: Sequence[Any], cotangents: Results = (), /, **passed: Array | int
        ) -> list[Array]:
            available = [*inputs, *constants]
            if passed_names:
                available += map(passed.__getitem__, passed_names)
            return kernel(
                inputs=in_order(available),
                template=template or None,
                grid=grid,
                threadgroup=threadgroup,
                output_shapes=shapes,
                output_dtypes=dtypes,
            )

        return run


def _sort_buffers(
    fields: list[str], buffers: Mapping[str, Buffer]
) -> tuple[list[mx.array], list[str], Callable[[Sequence[Any]], Sequence[Any]]]:
    """The constant buffers, the names of the passed ones, and a function that orders them all.

    That function takes the op's inputs, the constants and the passed buffers, end to end.
    """
    constants = {
        name: mx.array(buffer.values, dtype_in(mx, buffer.dtype))
        for name, buffer in buffers.items()
        if isinstance(buffer, Constant)
    }
    passed = [name for name, buffer in buffers.items() if isinstance(buffer, Passed)]
    others = [*constants, *passed]
    places = [
        fields.index(buffer.name) if isinstance(buffer, Field) else len(fields) + others.index(name)
        for name, buffer in buffers.items()
    ]
    return list(constants.values()), passed, operator.itemgetter(*places)
