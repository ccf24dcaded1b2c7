"""The declaration of the product with a dense or quantized weight, and its backward pass."""

from collections.abc import Callable
from typing import Annotated, Generic, NamedTuple, TypeAlias

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, Namespace, ShapedT, Spec, cast, dtype_name
from mlxkernels.core.checks import ACTIVATIONS, FLOATS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.linear import weights
from mlxkernels.ops.linear.reference import definition, reference, result_dtype
from mlxkernels.ops.linear.weights import Layout


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T K", ACTIVATIONS)]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, None, (*FLOATS, "uint32"))]
    scales: Annotated[ShapedT | None, Input(Role.PARAMETER, None, (*FLOATS, "uint8"))] = None
    biases: Annotated[ShapedT | None, Input(Role.PARAMETER)] = None
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER)] = None
    # Each token's expert, for MLX arrays. The four arrays above then have a first axis of experts.
    indices: Annotated[ShapedT | None, Input(Role.TOKENS, "B T", ("int32", "uint32"))] = None
    # It is added to the result, and decides its dtype.
    residual: Annotated[ShapedT | None, Input(Role.TOKENS, "B T N", ACTIVATIONS)] = None


class Options(NamedTuple):
    layout: Layout | None = None  # None for a dense weight
    transposed: bool = False  # the weight is [K, N], and a quantized one has its groups along N
    dtype: str | None = None  # of the result, where that does not follow from the inputs
    rough: bool = False  # a float32 result need be no more exact than one in the dtype of x
    # On a CPU, a quantized weight may meet bfloat16 activations as 8-bit integers.
    eight_bits: bool = False


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def outputs_of(inputs: Inputs[ShapedT], options: Options) -> int:
    rows, stored = inputs.weight.shape[-2:]
    if not options.transposed:
        return rows
    return stored if options.layout is None else stored * 32 // options.layout.bits


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    return [Spec((*inputs.x.shape[:2], outputs_of(inputs, options)), result_dtype(inputs, options))]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x")
    sizes, layout = checker.sizes, options.layout
    experts = "" if specs.indices is None else "E "
    rows, columns = ("K", "N") if options.transposed else ("N", "K")
    if layout is None:
        checker.dtype("weight", specs.weight, (*FLOATS, "uint32"))
        if specs.weight.dtype == "uint32":
            raise checker.type_error("weight has dtype uint32, so it needs its scales.")
        checker.shape("weight", specs.weight, sizes, f"{experts}{rows} {columns}")
    else:
        checker.dtype("a weight with scales", specs.weight, ["uint32"])
        checker.shape("weight", specs.weight, sizes, f"{experts}{rows} words")
        _check_groups(checker, specs, layout, f"{experts}{rows} groups", columns)
    checker.not_empty("weight", specs.weight, 0, "one row and one column")
    if specs.bias is not None:
        checker.shape("bias", specs.bias, sizes, f"{experts}N")


def _check_groups(
    checker: InputChecker, specs: Inputs[Spec], layout: Layout, axes: str, columns: str
) -> None:
    sizes, held = checker.sizes, checker.sizes["words"] * 32
    if held != sizes.setdefault(columns, held // layout.bits) * layout.bits:
        raise checker.value_error(
            f"a row of weight holds {held / layout.bits:g} codes of {layout.bits} bits, but x has "
            f"{sizes['K']} features."
        )
    checker.multiple("a row of weight has {} codes", sizes[columns], "group_size={}", layout.group)
    sizes["groups"], is_affine = sizes[columns] // layout.group, layout.mode == "affine"
    if is_affine != (specs.biases is not None):
        raise checker.value_error(
            f"the {layout.mode} mode {'needs' if is_affine else 'has no'} biases."
        )
    for name in ("scales", "biases"):
        if (spec := getattr(specs, name)) is not None:
            checker.shape(name, spec, sizes, axes)
            checker.dtype(name, spec, FLOATS if is_affine else ["uint8"])


def gradients(
    xp: Namespace,
    product: Callable[[Inputs[Array], Options], Array],
    inputs: Inputs[Array],
    options: Options,
    dy: Array,
) -> Results:
    """The backward pass, from a kernel of the forward one."""
    x, weight, scales, biases, bias, indices, residual = inputs
    layout = options.layout
    turned = Options(layout, not options.transposed, dtype_name(x))
    found = {"x": product(Inputs(dy, weight, scales, biases, None, indices), turned)}

    is_dense = layout is None
    if indices is None:
        dtype = dtype_name(weight) if is_dense else "float32"
        left, right = (x, dy) if options.transposed else (dy, x)
        found["weight"] = _summed_outer_products(product, left, right, dtype)
    else:
        found["weight"] = _by_expert(xp, *((x, dy) if options.transposed else (dy, x)), inputs)
    if layout is not None and biases is not None:
        by_group = found["weight"].reshape(*biases.shape, layout.group)
        found["scales"] = (by_group * weights.grouped_codes(xp, weight, layout)).sum(axis=-1)
        found["biases"] = by_group.sum(axis=-1)
    if bias is not None and indices is None:
        found["bias"] = dy.astype(xp.float32).sum(axis=(0, 1))
    elif bias is not None:
        found["bias"] = xp.zeros(bias.shape).at[indices].add(dy.astype(xp.float32))
    if residual is not None:
        found["residual"] = dy
    names = OP.differentiable(inputs)
    return [cast(xp, found[name], dtype_name(getattr(inputs, name))) for name in names]


def _summed_outer_products(
    product: Callable[[Inputs[Array], Options], Array], left: Array, right: Array, dtype: str
) -> Array:
    """left.T @ right, over all tokens. A kernel copies its x, so the narrower takes that place."""
    left, right = (x.reshape(-1, x.shape[2]) for x in (left, right))
    options = Options(transposed=True, dtype=dtype)
    if left.shape[1] <= right.shape[1]:
        return product(Inputs(left.T[None], right), options).reshape(left.shape[1], -1)
    return product(Inputs(right.T[None], left), options).reshape(right.shape[1], -1).T


def _by_expert(mx: Namespace, left: Array, right: Array, inputs: Inputs[Array]) -> Array:
    """The same over the tokens of each expert, as the gradient of MLX's own product."""
    rows, cotangent = (x.astype(mx.float32)[:, :, None] for x in (left, right))
    indices = mx.stop_gradient(inputs.indices)
    blank = mx.zeros((len(inputs.weight), left.shape[2], right.shape[2]))
    return mx.vjp(lambda w: mx.gather_mm(rows, w, rhs_indices=indices), [blank], [cotangent])[1][0]


def describe(B: int, T: int, dtype: str, N: int, K: int, bits: int) -> tuple[Inputs[Spec], Options]:
    x = Spec((B, T, K), dtype)
    if not bits:
        return Inputs(x, Spec((N, K), dtype)), Options()
    words, groups = Spec((N, K * bits // 32), "uint32"), Spec((N, K // 64), dtype)
    return Inputs(x, words, groups, groups), Options(Layout("affine", bits, 64))


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="linear",
    record=Inputs,
    check=check,
    results=results,
    result_layouts=("B T N",),
    definition=definition,
    falls_back=True,
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"N": 3584, "K": 1024, "bits": 4},  # Qwen3.5-0.8B
        small_sizes=[{"N": 68, "K": 192, "bits": bits} for bits in (0, 4, 8)],
    ),
)
