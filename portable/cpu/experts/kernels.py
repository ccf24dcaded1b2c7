"""The schemas of the C++ kernels of the router and the experts, and how a call fills them."""

from pathlib import Path
from typing import Any

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import Run
from mlxkernels.ops.experts import chosen, router
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.linear.kernels import quantized_schemas
from mlxkernels.portable.cpu.native import Native, bind_call
from mlxkernels.portable.cpu.schema import Schema, integers, reals, tensors

_WORK = 64  # scoring and ranking an expert cost about so many multiply-adds

ROUTER = Schema(
    "router",
    Path(__file__).parent / "router.cpp",
    [
        *integers("B T E top_k scoring normalises last_wins groups kept_groups threads"),
        *reals("scale"),
        *tensors("x bias indices weights"),
    ],
)
# By mode and bits.
EXPERTS = quantized_schemas(
    "experts",
    Path(__file__).parent / "chosen.cpp",
    [
        *integers("B T experts top_k width hidden shared group function eight_bits threads"),
        *reals("limit slope"),
        *tensors(" ".join([*chosen.Inputs._fields, "y"])),
    ],
    chosen.FAST_CODES,
)


def _bind_router(binding: Binding, signature: router.Signature) -> Run[router.Inputs[Array]]:
    x, options = signature.specs.x, signature.options
    scalars = dict(zip("BTE", x.shape, strict=True)) | options._asdict()
    scalars |= {"scoring": router.SCORINGS.index(options.scoring), "threads": environment.threads()}
    del scalars["dtype"]  # the kernel reads it from its result
    results = dict(zip(("indices", "weights"), signature.results, strict=True))
    return bind_call(
        binding, ROUTER, signature, scalars=scalars, results=results, work=_WORK * x.size
    )


def _experts_refusal(signature: chosen.Signature) -> str | None:
    if signature.options.layout[:2] not in EXPERTS:
        return "the C++ kernel takes affine weights of 4 or 8 bits, and mxfp4"
    return None


def _bind_experts(binding: Binding, signature: chosen.Signature) -> Run[chosen.Inputs[Array]]:
    x, options, sizes = signature.specs.x, signature.options, chosen.sizes_of(signature.specs)
    scalars = sizes._asdict() | {
        "B": x.shape[0],
        "T": x.shape[1],
        "group": options.layout.group,
        "function": chosen.FUNCTIONS.index(options.function),
        "eight_bits": options.eight_bits,
        "threads": environment.threads(),
        "limit": options.limit,
        "slope": options.slope,
    }
    work = x.size * (sizes.top_k * sizes.hidden + sizes.shared) // 4
    schema = EXPERTS[options.layout[:2]]
    return bind_call(binding, schema, signature, scalars=scalars, results={"y": x}, work=work)


KERNELS: list[Native[Any, Any, Any]] = [
    Native(op=router.OP, schemas=[ROUTER], bind=_bind_router),
    Native(
        op=chosen.OP,
        schemas=list(EXPERTS.values()),
        needs=lambda signature: [EXPERTS[signature.options.layout[:2]]],
        bind=_bind_experts,
        supports=_experts_refusal,
    ),
]
