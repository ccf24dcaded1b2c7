"""Says which layers of a model run on our kernels. It builds a graph for each kind."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, dtype_name, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.core.hardware import is_on_a_slow_cpu
from mlxkernels.core.op import IN_PARTS
from mlxkernels.lm.experts import patching as experts
from mlxkernels.lm.families import tiny_layer
from mlxkernels.lm.families.family import WHY_STOCK, Family, is_read, part_at
from mlxkernels.lm.families.table import FAMILIES
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.patching.patch_targets import Finder
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import Explanation

_PROMPT = 256  # tokens
_OURS, _PARTLY, _STOCK, _UNKNOWN = _STATUSES = "ours", "partly ours", "stock", "not known"
# The names that libraries give to layers that mix tokens.
_ATTENTION = re.compile(r"(Attention|Attn|MLA)(Block)?$")
_RECURRENT = re.compile(r"(Mixer|Mixing|DeltaNet|KDA|RecurrentBlock)$")


class State(NamedTuple):
    """What the patch knows about the reasons."""

    is_live: bool
    problems: Mapping[Finder, str]
    why_not_dense: str | None


class Use(NamedTuple):
    phase: str  # "prefill", "decoding", or nothing if they are alike
    op: str
    explanation: Explanation


class Finding(NamedTuple):
    kind: str
    layers: int
    status: str
    why: str
    uses: Sequence[Use] = ()


class _Layer(NamedTuple):
    module: Any
    parent: Any


def findings(model: Any, state: State) -> list[Finding]:
    """Our layers come first, and of those the ones that mix tokens."""
    if not isinstance(model, importlib.import_module("mlx.nn").Module):
        message = f"model is a {type(model).__name__}; expected an mlx.nn.Module."
        raise Checker("Patch.report").type_error(message)
    has_own_head = _has_own_head(model)
    kinds: dict[tuple[type, bool, str], list[_Layer]] = {}
    for layer in _layers(_Layer(model, model)):
        if not (has_own_head and hasattr(layer.module, "as_linear")):  # it only looks rows up
            key = type(layer.module), _is_whole(layer.module), _kind(layer.module)
            kinds.setdefault(key, []).append(layer)
    found = [
        Finding(kind, len(layers), *_classify(layers[0], state))
        for (*_, kind), layers in sorted(kinds.items(), key=lambda x: not _mixes(x[1][0].module))
    ]
    return sorted(found, key=lambda finding: _STATUSES.index(finding.status))


def _has_own_head(model: Any) -> bool:
    """A vision tower may have a `head` too, so that name counts only beside an embedding."""
    return any(
        "lm_head" in module
        or ("head" in module and any(hasattr(part, "as_linear") for part in module.modules()))
        for module in model.modules()
    )


def as_table(found: Sequence[Finding]) -> str:
    lines = []
    for finding in found:
        lines.append(f"{finding.kind} x {finding.layers}: {finding.status}, since {finding.why}")
        ops: dict[tuple[str, Explanation], list[str]] = {}
        for use in finding.uses:
            ops.setdefault((use.phase, use.explanation), []).append(use.op)
        for (phase, explanation), names in ops.items():
            when = f"in {phase}, " if phase else ""
            lines.append(f"    {when}{', '.join(names)} on {explanation}")
    return "\n".join(lines) or "The model has no layers."


def as_line(found: Sequence[Finding]) -> str:
    groups: dict[str, list[str]] = {}
    for finding in found:
        kernels = ", ".join(dict.fromkeys(_kernel(use.explanation) for use in finding.uses))
        status = f"{finding.status} ({kernels})" if kernels else finding.status
        groups.setdefault(status, []).append(f"{finding.kind} x {finding.layers}")
    return "; ".join(f"{status}: {', '.join(kinds)}" for status, kinds in groups.items())


def _kernel(explanation: Explanation) -> str:
    is_native = explanation.variant == "native"
    return "C++" if is_native else f"{explanation.backend}/{explanation.variant}"


def _layers(layer: _Layer, absorbed: Sequence[int] = ()) -> Iterator[_Layer]:
    """Those that mix tokens, patched blocks of experts, and layers of weights alone.

    `absorbed` has the ids of the parts whose work an enclosing layer of ours does.
    """
    module, children = layer.module, _children(layer.module)
    is_block = hasattr(type(module), experts.PATCHED)
    is_listed = _mixes(module) or is_block or (not children and "weight" in module)
    if is_listed and id(module) not in absorbed:
        yield layer
    if _is_whole(module) and (family := _family_of(module)) is not None:
        absorbed = [id(part_at(module, path)) for path in family.reads]
    fused = list(map(id, _decoding_of(module).fused)) if is_block else []
    for name, child in children:
        if not (_is_whole(module) and is_read(name, child)) and id(child) not in fused:
            yield from _layers(_Layer(child, module), absorbed)


def _children(module: Any) -> list[tuple[str, Any]]:
    is_module = importlib.import_module("mlx.nn").Module.is_module
    flatten = importlib.import_module("mlx.utils").tree_flatten
    return list(flatten(module.children(), is_leaf=is_module))


def _kind(module: Any) -> str:
    name = type(module).__name__
    if "scales" not in module:
        return name
    mode, bits = getattr(module, "mode", "affine"), getattr(module, "bits", "?")
    return f"{name} ({bits} bits)" if mode == "affine" else f"{name} ({mode})"


def _family_of(module: Any) -> Family | None:
    classes = {(owner.__module__, owner.__name__) for owner in type(module).__mro__}
    return next((x for x in FAMILIES if (x.module, x.layer) in classes), None)


def _is_in_nn(module: Any) -> bool:
    is_ours = any(owner.__module__.startswith("mlxkernels.nn") for owner in type(module).__mro__)
    return is_ours and hasattr(module, "make_cache")


def _is_whole(module: Any) -> bool:
    """Whether all that lies between its projections is ours."""
    why_stock = getattr(type(module), WHY_STOCK, None)
    if why_stock:
        return not why_stock(module)
    mix = getattr(type(module), "mix", None)
    is_the_users = mix is not None and not str(mix.__module__).startswith("mlxkernels.")
    return _is_in_nn(module) and not is_the_users


def _mixes(module: Any) -> bool:
    if _family_of(module) is not None or _is_in_nn(module) or "A_log" in module:
        return True
    return any(pattern.search(type(module).__name__) for pattern in (_ATTENTION, _RECURRENT))


def _classify(layer: _Layer, state: State) -> tuple[str, str, Sequence[Use]]:
    module = layer.module
    if not state.is_live and not _is_in_nn(module):
        return _STOCK, "no patch is live", ()
    if hasattr(type(module), experts.PATCHED):
        return _classify_block(module)
    if not _mixes(module):
        return _classify_dense(module, state)
    uses = _mixer_uses(layer)
    if uses and not _is_in_nn(module):  # MLX keeps any attention that has no C++ kernel
        uses = [x for x in uses if x.op != "attention" or x.explanation.variant == "native"]
    if _is_whole(module):
        why = "it is one of mk.nn's" if _is_in_nn(module) else "the patch replaces this layer"
        return _OURS, why, uses or ()
    if (family := _family_of(module)) is not None:
        why = state.problems.get(family.finder, "its class is not the one that was patched")
        if why_stock := getattr(type(module), WHY_STOCK, None):
            why = why_stock(module)
        return _UNKNOWN if uses is None else _PARTLY if uses else _STOCK, why, uses or ()
    ops = {use.op for use in uses or ()}
    if ops - {"attention"}:
        return _PARTLY, "its own code runs around ops of ours", uses or ()
    if ops:
        return _OURS, "on a CPU the patch replaces MLX's attention", uses or ()
    attends = _ATTENTION.search(type(module).__name__) and "A_log" not in module
    if attends and state.why_not_dense:
        return _STOCK, f"{state.why_not_dense}; mlx-lm's quantized caches use our attention", ()
    if uses is None:
        return _UNKNOWN, "it takes inputs of its own, and could not be tried", ()
    library = type(module).__module__.partition(".")[0]
    broken = [why for key, why in state.problems.items() if key.module.startswith(library)]
    return _STOCK, "; ".join(["it makes no call that the patch takes", *broken]), ()


def _decoding_of(block: Any) -> experts.Decoding:
    patched: experts.Patched = getattr(type(block), experts.PATCHED)
    return patched.decoding(block)


def _classify_block(module: Any) -> tuple[str, str, Sequence[Use]]:
    decoding = _decoding_of(module)
    uses = [Use("decoding", op, explanation) for op, explanation in decoding.kernels.items()]
    return _OURS if decoding.fused else _PARTLY if uses else _STOCK, decoding.why, uses


def _classify_dense(module: Any, state: State) -> tuple[str, str, Sequence[Use]]:
    needs_no_patch = type(module).__module__.startswith("mlxkernels.") and is_on_a_slow_cpu()
    if state.why_not_dense and not needs_no_patch:
        return _STOCK, state.why_not_dense, ()
    uses = _watched("", lambda: _call_dense(module)) or []
    if uses and all(use.explanation.variant == "native" for use in uses):
        return _OURS, "MLX is slow on this CPU", uses
    if uses:
        return _STOCK, f"no C++ kernel takes it ({uses[-1].explanation.reason})", ()
    edits = [why for why in state.problems.values() if why.startswith(f"{type(module).__name__}.")]
    return _STOCK, edits[0] if edits else "the patch has no kernel for it", ()


def _call_dense(module: Any) -> None:
    mx, weight = namespace("mlx"), module["weight"]
    is_quantized = "scales" in module
    width = weight.shape[-1] * 32 // module.bits if is_quantized else weight.shape[-1]
    dtype = module["scales"].dtype if is_quantized else weight.dtype
    x = mx.zeros((1, 1, width), dtype if mx.issubdtype(dtype, mx.floating) else mx.bfloat16)
    if hasattr(module, "num_experts"):
        module(x, mx.zeros(1, mx.uint32))
    elif weight.ndim == 3:  # a convolution
        module(mx.zeros((1, weight.shape[1], weight.shape[0]), dtype))
    else:
        getattr(module, "as_linear", module)(x)


def _mixer_uses(layer: _Layer) -> list[Use] | None:
    """The ops that mix tokens, in a prefill and in decoding. None if the layer cannot be called."""
    module, mx = layer.module, namespace("mlx")
    if (like := _sample_token(layer)) is None:
        return None

    def run(T: int, cache: Any) -> None:
        x = mx.zeros((1, T, like.size), like.dtype)
        tiny_layer.call(type(module).__call__, module, x, None, cache)

    def decode() -> None:
        cache = _new_cache(module)
        for _ in range(2):
            run(1, cache)

    prefill = _watched("prefill", lambda: run(_PROMPT, None))
    decoding = _watched("decoding", decode)
    if prefill is None and decoding is None:
        return None
    uses = [use for use in (*(prefill or ()), *(decoding or ())) if _is_a_mixing_op(use)]
    return list({(use.phase, use.op): use for use in uses}.values())


def _is_a_mixing_op(use: Use) -> bool:
    return use.op not in ("linear", "gated_norm", "rope", "kv_quantize")


def _sample_token(layer: _Layer) -> Array | None:
    """An array with the size and the dtype of one token, from its last projection or a norm."""
    if _is_in_nn(layer.module):
        mx, flatten = namespace("mlx"), importlib.import_module("mlx.utils").tree_flatten
        dtypes = [x.dtype for _, x in flatten(layer.module.parameters()) if x.ndim > 1]
        floats = [dtype for dtype in dtypes if mx.issubdtype(dtype, mx.floating)]
        token: Array = mx.zeros(layer.module._dims, [*floats, mx.float32][0])
        return token
    if (projection := layer.module.get("out_proj", layer.module.get("o_proj"))) is not None:
        projection = projection.get("linear", projection)  # under an adapter
        floats = projection.get("scales", projection.get("weight"))
        if floats is not None and "float" in dtype_name(floats):
            column: Array = floats[:, 0]
            return column
    norms = [child for name, child in _children(layer.parent) if "norm" in name or "ln" in name]
    return next((norm["weight"] for norm in norms if "weight" in norm), None)


def _new_cache(module: Any) -> Any:
    if _is_in_nn(module):
        return module.make_cache()
    if (family := _family_of(module)) is not None:
        return family.new_cache()
    library = type(module).__module__.partition(".")[0]
    stock = patch_targets.module("models.cache", library)
    return stock.ArraysCache(4) if "A_log" in module else stock.KVCache()


def _watched(phase: str, build: Callable[[], object]) -> list[Use] | None:
    """The kernels in a graph. None if other people's code does not take our guess of its inputs."""
    try:
        with plans.watched() as found:
            build()
    except Exception:
        return None
    uses = [Use(phase, plan.signature.op.name, plan.explain(inputs)) for plan, inputs in found]
    return [use for use in uses if use.explanation.variant != IN_PARTS]
