"""Patches each block of experts whose code we know, and decides for each call who runs it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from mlxkernels.core import environment, hardware
from mlxkernels.core.arrays import Array, dtype_name, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.cache.modes import on_trial
from mlxkernels.lm.dense import standing_in
from mlxkernels.lm.experts import block, race
from mlxkernels.lm.experts.table import BLOCKS, Block
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder, Site
from mlxkernels.ops.experts import chosen
from mlxkernels.runtime.call import Explanation
from mlxkernels.runtime.plans import Plan

PATCHED = "_mlxkernels_experts"  # an attribute of a patched class, which holds its `Patched`

# For more tokens, stock reads an expert once for all that have chosen it.
_MOST_TOKENS_IN_A_ROW, _MOST_TOKENS = 8, 32
_SIMULATORS = b"metal-sim", b"cuda-sim"


class Decoding(NamedTuple):
    """For the patch's report."""

    why: str
    kernels: Mapping[str, Explanation] = {}  # by op
    fused: Sequence[Any] = ()  # as in `block.Result`


class Patched:
    """`known` holds every class that the block's parts, and their parts, may have."""

    def __init__(self, row: Block, stock: Callable[..., Array], known: frozenset[type]) -> None:
        self.row, self._stock, self._known = row, stock, known
        # Each is keyed by a block and the shape of its input. A stale entry changes no result.
        self._won: dict[Hashable, Plan] = {}
        self._lost: set[Hashable] = set()

    def run(self, layer: Any, x: Array) -> Array | None:
        """None for a call that is left to stock."""
        shape = getattr(x, "shape", ())
        if len(shape) != 3 or shape[1] > _MOST_TOKENS_IN_A_ROW:
            return None
        key = id(layer), shape
        if not 0 < shape[0] * shape[1] <= _MOST_TOKENS or key in self._lost or not _has_kernels():
            return None
        if on_trial.get() or mlx_probe().may_be_tracing() or self.why_stock(layer):
            return None
        if (result := self._ours(layer, x)) is None:
            return None
        if self._won.get(key) is not result.plans[-1]:
            if self._loses(layer, x, result):
                self._lost.add(key)
                return None
            self._won[key] = result.plans[-1]
        return result.y

    def why_stock(self, layer: Any) -> str | None:
        # Shards must all choose the same experts, which two winners of a race might not.
        if vars(layer).get("sharding_group") is not None:
            return "it is sharded"
        known = self._known
        for name, part in layer.items():
            is_known = type(part) in known and isinstance(part, dict)
            if not is_known or not known.issuperset(map(type, part.values())):
                return f"its {name} has an adapter, or has been replaced"
        return None

    def decoding(self, layer: Any) -> Decoding:
        """What runs for one token. As at a first call, kernels are built and raced."""
        if why := self.why_stock(layer):
            return Decoding(why)
        x = _sample_token(layer)
        result = self._ours(layer, x) if x is not None and _has_kernels() else None
        if x is None or result is None:
            return Decoding("no kernel takes its router here")
        if self._loses(layer, x, result):
            return Decoding("mlx-lm's own block was the fastest at first use")
        kernels = {plan.signature.op.name: plan.explain([x]) for plan in result.plans}
        why = "replaces this block" if result.fused else "replaces its router"
        return Decoding(f"the patch {why} for up to 8 tokens", kernels, result.fused)

    def _ours(self, layer: Any, x: Array) -> block.Result | None:
        try:
            parts = self.row.parts(layer, dtype_name(x))
            return block.run(self.row.form, parts, x) if "activation" in parts.experts else None
        except KeyError:
            return None  # a plain function has taken the place of a part

    def _loses(self, layer: Any, x: Array, result: block.Result) -> bool:
        is_named = bool(environment.raw_value(b"MLXKERNELS_BACKEND"))
        if result.plans[0].signature.platform != "metal" or is_named:
            return False

        def ours(x: Array) -> Array:
            again = self._ours(layer, x)
            assert again is not None
            return again.y

        stock = functools.partial(self._stock, layer)
        return race.stock_is_faster(ours, stock, x, result.plans, self.row.model)


def _sample_token(layer: Any) -> Array | None:
    """Zeros of the width and the dtype that the block's gate takes."""
    if (gate := layer.get("gate", layer.get("router"))) is None:
        return None
    mx, floats = namespace("mlx"), gate.get("scales", gate["weight"])
    width = floats.shape[1] * gate.group_size if "scales" in gate else floats.shape[1]
    token: Array = mx.zeros((1, 1, width), mx.bfloat16 if floats.dtype == mx.uint8 else floats.dtype)
    return token


def _has_kernels() -> bool:
    """On a CPU the router's kernel comes with those of the dense layers."""
    if standing_in.is_on or hardware.mlx_platform() != "cpu":
        return True
    return environment.raw_value(b"MLXKERNELS_BACKEND") in _SIMULATORS


def _checked(place: str, known: str) -> Any:
    """A function of `mlx_lm.models`, or a class whose `__call__` has one of these digests."""
    home, _, name = place.partition(".")
    module = patch_targets.module(f"models.{home}")
    if inspect.isclass(found := getattr(module, name, None)):
        digests.require_source(found, "__call__", *known.split())
    else:
        digests.require_definition(module, name, *known.split())
    return found


def _find(row: Block) -> Site:
    nn, switches = importlib.import_module("mlx.nn"), patch_targets.module("models.switch_layers")
    places = {f"{row.model}.{name}": known for name, known in row.digests.items()}
    places |= row.form.digests
    known = {x for x in map(_checked, places, places.values()) if inspect.isclass(x)}
    known |= {nn.Linear, nn.QuantizedLinear, switches.SwitchLinear, namespace("mlx").array}
    if row.form.function == chosen.RELU2:
        known.add(nn.ReLU2)
    owner = patch_targets.class_in(patch_targets.module(f"models.{row.model}"), row.name)
    stock = owner.__call__
    patched = Patched(row, stock, frozenset(known))

    @functools.wraps(stock)
    def either(self: Any, x: Array) -> Any:
        y = patched.run(self, x)
        return stock(self, x) if y is None else y

    summary = f"in decoding, {row.model}.{row.name} runs on our router and experts"
    return Site(summary, [(owner, "__call__", either), (owner, PATCHED, patched)])


FINDERS = [Finder(f"{MLX_LM}.models.{row.model}", functools.partial(_find, row)) for row in BLOCKS]
