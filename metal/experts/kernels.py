"""The rows of the router's kernel, and of the chosen experts' two."""

from functools import partial

from mlxkernels.core.arrays import Array, Spec
from mlxkernels.core.kernel import AnyKernel, Kernel, Run, Trial
from mlxkernels.core.op import Results
from mlxkernels.metal.experts import launches
from mlxkernels.metal.gpu import Gpu, bind_launch
from mlxkernels.metal.launch import LEAST_DEVICE_SIZE, MAX_COUNT, SIMD_WIDTH
from mlxkernels.ops.experts import chosen, router

_MAX_EXPERTS = 512  # 16 for each lane
_MAX_TOKENS = 4096  # each reads its experts anew, so a prompt is better served by sorting them
_MAX_WIDTH = 2**24  # of a token, and of all its hidden values
_TRIAL_WIDTH = 128  # the largest group


def _few_tokens(x: Spec, width: int) -> Spec:
    """With as many tokens as this, every small input stays small, and no other becomes so."""
    return Spec((1, min(x.shape[0] * x.shape[1], LEAST_DEVICE_SIZE), width), x.dtype)


def _router_refusal(signature: router.Signature) -> str | None:
    (B, T, E), options = signature.specs.x.shape, signature.options
    if E > _MAX_EXPERTS or max(options.top_k, options.groups) > SIMD_WIDTH or B * T > MAX_COUNT:
        return (
            f"the Metal kernel chooses up to {SIMD_WIDTH} of {_MAX_EXPERTS} experts in up to "
            f"{SIMD_WIDTH} groups, for up to {MAX_COUNT} tokens"
        )
    return None


def _router_trial(signature: router.Signature) -> Trial:
    x, bias = signature.specs
    return Trial(router.Inputs(_few_tokens(x, x.shape[2]), bias), signature.options)


def _experts_refusal(signature: chosen.Signature) -> str | None:
    specs, sizes = signature.specs, chosen.sizes_of(signature.specs)
    if signature.options.layout[:2] not in chosen.FAST_CODES:
        return "the Metal kernels take affine weights of 4 or 8 bits, and mxfp4"
    floats = {x.dtype for x in specs._replace(weights=specs.x) if x and "float" in x.dtype}
    if len(floats) > 1:
        return "the Metal kernels need scales and biases in the dtype of x"
    widest = max(sizes.width, sizes.top_k * sizes.hidden + sizes.shared)
    if specs.x.shape[0] * specs.x.shape[1] > _MAX_TOKENS or widest > _MAX_WIDTH:
        return f"the Metal kernels take up to {_MAX_TOKENS} tokens, and widths up to {_MAX_WIDTH}"
    return None


def _bind_experts(gpu: Gpu, signature: chosen.Signature) -> Run[chosen.Inputs[Array]]:
    up = gpu.bind(signature, launches.up(signature.specs, signature.options))
    down = gpu.bind(signature, launches.down(signature.specs, signature.options))

    def run(inputs: chosen.Inputs[Array], cotangents: Results = ()) -> Results:
        return down(inputs, values=up(inputs)[0])

    return run


def _experts_trial(signature: chosen.Signature) -> Trial:
    like, options, sizes = signature.specs, signature.options, chosen.sizes_of(signature.specs)
    width = _TRIAL_WIDTH
    sizes = chosen.Sizes(3, sizes.top_k, width, width, width if sizes.shared else 0)
    specs = chosen.specs_for(_few_tokens(like.x, width), sizes, options, like.up_bias is not None)
    pairs = zip(specs, like, strict=True)
    alike = [x and given and Spec(x.shape, given.dtype) for x, given in pairs]
    return Trial(chosen.OP.record(*alike), options)


def rows(gpu: Gpu) -> list[AnyKernel]:
    route = Kernel(
        op=router.OP,
        variant="rounds",
        summary="the Metal kernel",
        supports=_router_refusal,
        bind=partial(bind_launch, launches.route, gpu),
        trial=_router_trial,
    )
    experts = Kernel(
        op=chosen.OP,
        variant="rows",
        summary="two Metal kernels",
        supports=_experts_refusal,
        bind=partial(_bind_experts, gpu),
        trial=_experts_trial,
    )
    return [route, experts]
