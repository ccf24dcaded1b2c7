"""Turns a launch plan into the text, the numbers and the grid of a CUDA launch.

Lengths and options travel in one buffer of integers, so a new length compiles nothing.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlxkernels.core.arrays import Array, Spec
from mlxkernels.metal.launch import NUMBERS, SIMD_WIDTH, Constant, Launch, Numbers
from mlxkernels.portable.cuda import dialect

_BLOCKS_ALONG_X = 2**16  # MLX counts the threads along an axis in an int
_TYPES = {
    "float32": "float",
    "float16": "Float16",
    "bfloat16": "Bfloat16",
    "int32": "int",
    "uint32": "uint",
    "uint8": "unsigned char",
    "bool": "bool",
}

_RUN = """\
namespace {namespace} {{
constexpr bool kAligned = {is_aligned};
{helpers}
__device__ __forceinline__ void run({typed_parameters}) {{
{declarations}
const Position thread_position_in_grid = position_in_grid(mk_rows);
if (thread_position_in_grid.y >= mk_rows || thread_position_in_grid.z >= mk_layers) return;
const uint thread_index_in_simdgroup = threadIdx.x, simdgroup_index_in_threadgroup = threadIdx.y;
{body}
}}
}}
"""

# A kernel is compiled twice: with wide loads, and for arrays that start at any element.
_TEXT = """\
namespace mlxkernels {{
{prelude}
{aligned}
{anywhere}
__device__ __forceinline__ void enter({parameters}) {{
if (are_aligned({names})) {{
aligned::run({aligned_arguments});
}} else {{
anywhere::run({arguments});
}}
}}
}}
"""


class Program(NamedTuple):
    """A kernel with its template arguments and dtypes. Every binding compiles this text."""

    title: str  # the name of its file
    text: str
    inputs: tuple[str, ...]  # the last holds the numbers
    outputs: tuple[str, ...]

    @property
    def name(self) -> str:
        digest = hashlib.sha256(self.text.encode()).hexdigest()[:16]
        return f"mk_{self.title.replace('/', '_')}_{digest}"

    @property
    def call(self) -> str:
        """The body of a `__global__` function that takes the buffers by their names."""
        return f"::mlxkernels::enter({', '.join(self.inputs + self.outputs)});"

    @property
    def whole_text(self) -> str:
        """With that function, which MLX would write itself."""
        parameters = _untyped(self.inputs, self.outputs)
        entry = f'extern "C" __global__ void {self.name}({parameters})'
        return f"{self.text}\n{entry} {{ {self.call} }}\n"


class CudaLaunch(NamedTuple):
    program: Program
    constants: Mapping[str, tuple[int, ...]]  # the int32 inputs that the plan itself fills
    outputs: tuple[Spec, ...]
    blocks: tuple[int, int, int]
    threads: tuple[int, int, int]  # of a block

    @property
    def grid(self) -> tuple[int, ...]:
        """In threads."""
        return tuple(a * b for a, b in zip(self.blocks, self.threads, strict=True))

    def in_order(self, buffers: Mapping[str, Array]) -> list[Array]:
        """The kernel's inputs, from the arrays of a call and those of the constants."""
        return [buffers[name] for name in self.program.inputs]


def translate(launch: Launch, arrays: Mapping[str, Spec]) -> CudaLaunch:
    """`arrays` describes the buffers that a call hands over.

    The text is the same whether or not an optional input is given.
    """
    helpers, body = dialect.source_of(launch.file)
    specs, constants = dict[str, Spec](), dict[str, tuple[int, ...]]()
    for name, buffer in launch.buffers.items():
        if isinstance(buffer, Constant):
            specs[name], constants[name] = Spec((len(buffer.values),), buffer.dtype), buffer.values
        elif name in arrays:
            specs[name] = arrays[name]
    numbers = Numbers()
    declarations = [
        *_template_arguments(launch),
        *_shapes(specs, body, numbers),
        *_strides(specs, " ".join([body, *launch.aliases.values()]), numbers),
        "const uint mk_rows = {}, mk_layers = {};".format(*map(numbers.word, launch.simdgroups)),
        *numbers.declare(launch, "__int_as_float"),
    ]
    types = {name: f"const {_TYPES[spec.dtype]}*" for name, spec in specs.items()}
    types[NUMBERS] = "const int*"
    inputs, outputs = tuple(types), tuple(launch.outputs)
    types |= {name: f"{_TYPES[spec.dtype]}*" for name, spec in launch.outputs.items()}
    arguments = [f"static_cast<{type_}>({name})" for name, type_ in types.items()]
    run = functools.partial(
        _RUN.format,
        helpers=helpers,
        typed_parameters=", ".join(f"{type_} __restrict__ {name}" for name, type_ in types.items()),
        declarations="\n".join(declarations),
        body=body,
    )
    text = _TEXT.format(
        prelude=dialect.prelude(),
        aligned=run(namespace="aligned", is_aligned="true"),
        anywhere=run(namespace="anywhere", is_aligned="false"),
        parameters=_untyped(inputs, outputs),
        names=", ".join(types),
        aligned_arguments=", ".join(
            f"known_aligned<kAlignment>({argument})" for argument in arguments
        ),
        arguments=", ".join(arguments),
    )

    rows, layers = launch.simdgroups
    group = min(launch.group, rows)
    blocks = -(-rows // group) * layers
    return CudaLaunch(
        Program(launch.file, text, inputs, outputs),
        constants | {NUMBERS: tuple(numbers)},
        tuple(launch.outputs.values()),
        blocks=(min(blocks, _BLOCKS_ALONG_X), 1, -(-blocks // _BLOCKS_ALONG_X)),
        threads=(SIMD_WIDTH, group, 1),
    )


def _untyped(inputs: tuple[str, ...], outputs: tuple[str, ...]) -> str:
    return ", ".join([*(f"const void* {x}" for x in inputs), *(f"void* {x}" for x in outputs)])


def _template_arguments(launch: Launch) -> Iterator[str]:
    for name, value in launch.template.items():
        if isinstance(value, str):
            yield f"typedef {_TYPES[value]} {name};"
        else:
            yield f"constexpr {type(value).__name__} {name} = {int(value)};"


def _shapes(arrays: Mapping[str, Spec], body: str, numbers: Numbers) -> Iterator[str]:
    """Those that the body names. The mask changes nothing, but shows that rows are aligned."""
    for name, spec in arrays.items():
        if f"{name}_shape" in body:
            sizes = ", ".join(map(numbers.word, spec.shape))
            yield f"const int {name}_shape[] = {{{sizes} & -{math.gcd(spec.shape[-1], 8)}}};"


def _strides(arrays: Mapping[str, Spec], code: str, numbers: Numbers) -> Iterator[str]:
    """Those that the code names. Both bindings hand over contiguous arrays."""
    for name, spec in arrays.items():
        if f"{name}_strides" in code:
            sizes = [numbers.word(size) for size in spec.shape[1:]]
            strides = [" * ".join(["ulong(1)", *sizes[axis:]]) for axis in range(spec.ndim)]
            yield f"const ulong {name}_strides[] = {{{', '.join(strides)}}};"
