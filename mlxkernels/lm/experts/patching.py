"""Patches each block of experts whose code we know, and decides for each call who runs it."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

from mlxkernels.core import environment, hardware
from mlxkernels.core.arrays import Array, dtype_name, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.cache.modes import on_trial
from mlxkernels.lm.dense import standing_in
from mlxkernels.lm.experts import block, race
from mlxkernels.lm.experts.members import Members, members_of
from mlxkernels.lm.experts.table import BLOCKS, Block, Parts
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder, Site
from mlxkernels.ops.experts import chosen
from mlxkernels.runtime.call import Explanation

PATCHED = "_mlxkernels_experts"  # an attribute of a patched class, which holds its `Patched`

# For more tokens, stock reads an expert once for all that have chosen it. Our Metal kernels do not.
_MOST_TOKENS_IN_A_ROW, _MOST_TOKENS = 8, 32
_REPLACED = "a part of it has an adapter, or has been replaced"
_SIMULATORS = b"metal-sim", b"cuda-sim"


class Decoding(NamedTuple):
    """For the patch's report."""

    why: str
    kernels: Mapping[str, Explanation] = {}  # by op
    fused: Sequence[Any] = ()  # the parts whose work the kernels have taken over


class _Decision(NamedTuple):
    """It holds while the block has these very members, and the call these settings."""

    members: Members
    settings: Hashable
    outcome: block.Planned | str  # or why the call is left to stock


class Patched:
    """`known` holds every class that a block's members may have."""

    def __init__(self, row: Block, stock: Callable[..., Array], known: frozenset[type]) -> None:
        self._row, self._stock, self._known = row, stock, known
        # Both are keyed by a block and the shape of its input. All long inputs share one entry.
        self._decisions: dict[Hashable, _Decision] = {}
        self._lost: set[Hashable] = set()  # stock is always right, so this needs no further check

    def run(self, layer: Any, x: Array) -> Array | None:
        """None for a call that is left to stock."""
        shape: tuple[int, ...] = getattr(x, "shape", ())
        if len(shape) != 3 or 0 in shape or (id(layer), shape) in self._lost:
            return None
        if _is_long(shape) and not _is_on_the_cpu_kernels():
            return None
        if on_trial.get() or mlx_probe().may_be_tracing():
            return None
        parts, members, outcome = self._decided(layer, x)
        return None if isinstance(outcome, str) else outcome.run(parts, members, x)

    def decoding(self, layer: Any) -> Decoding:
        """What runs for one token. As at a first call, kernels are built and raced."""
        if why := self._why_stock(layer):
            return Decoding(why)
        x = _sample_token(layer)
        parts, _, outcome = self._decided(layer, x)
        if isinstance(outcome, str):
            return Decoding(outcome)
        kernels = {plan.signature.op.name: plan.explain([x]) for plan in outcome.plans}
        if outcome.experts is None:
            return Decoding("the patch replaces its router", kernels)
        fused = [parts.experts, parts.shared] if outcome.has_shared else [parts.experts]
        return Decoding("the patch replaces this block", kernels, fused)

    def _decided(self, layer: Any, x: Array) -> tuple[Any, list[Any], block.Planned | str]:
        """The block's parts, its members, and how they run this call."""
        key, dtype = (id(layer), None if _is_long(x.shape) else x.shape), dtype_name(x)
        try:
            parts = self._row.parts(layer, dtype)
        except (AttributeError, KeyError):
            return None, [], _REPLACED
        own = dtype, parts.routing, parts.clamp, parts.shared is None, parts.latent is None
        surroundings = hardware.mlx_platform(), standing_in.is_on, _is_sharded(layer)
        variables = map(environment.raw_value, chosen.OP.variables)
        settings = x.shape, layer.training, own, surroundings, *variables
        known = self._decisions.get(key)
        if known and known.settings == settings and (members := known.members.if_unchanged()):
            return parts, members, known.outcome
        members = members_of(layer)
        outcome = self._why_stock(layer) or self._decide(layer, parts, members, x)
        with contextlib.suppress(TypeError):  # a list among the members cannot be watched
            watched = Members(layer, partial(self._decisions.pop, key))
            self._decisions[key] = _Decision(watched, settings, outcome)
        return parts, members, outcome

    def _why_stock(self, layer: Any) -> str | None:
        # Shards must all choose the same experts, which two winners of a race might not.
        if _is_sharded(layer):
            return "it is sharded"
        members = members_of(layer)
        if not self._known.issuperset(map(type, members)):
            return _REPLACED
        # A plain function that takes the place of a module is no member, but an attribute.
        modules = [layer, *(x for x in members if isinstance(x, dict))]
        return _REPLACED if any(callable(x) for m in modules for x in vars(m).values()) else None

    def _decide(
        self, layer: Any, parts: Parts, members: list[Any], x: Array
    ) -> block.Planned | str:
        planned = block.plan(self._row.form, parts, members, x) if _has_kernels() else None
        if planned is None:
            return "no kernel takes its router here"
        if hardware.mlx_platform() != "metal" or environment.raw_value(b"MLXKERNELS_BACKEND"):
            return planned
        ours, stock = partial(planned.run, parts, members), partial(self._stock, layer)
        if not race.stock_is_faster(ours, stock, x, planned.plans, self._row.model):
            return planned
        self._lost.add((id(layer), x.shape))
        return "mlx-lm's own block was the fastest at first use"


def _is_long(shape: tuple[int, ...]) -> bool:
    return shape[1] > _MOST_TOKENS_IN_A_ROW or shape[0] * shape[1] > _MOST_TOKENS


def _is_on_the_cpu_kernels() -> bool:
    is_elsewhere = environment.raw_value(b"MLXKERNELS_BACKEND") in standing_in.OTHER_BACKENDS
    return standing_in.is_on and not is_elsewhere and hardware.mlx_platform() == "cpu"


def _is_sharded(layer: Any) -> bool:
    return vars(layer).get("sharding_group") is not None


def _sample_token(layer: Any) -> Array:
    """Zeros of the width and the dtype that the block's gate takes."""
    gate = layer["gate" if "gate" in layer else "router"]
    mx, floats = namespace("mlx"), gate.get("scales", gate["weight"])
    width = floats.shape[1] * gate.group_size if "scales" in gate else floats.shape[1]
    token: Array = mx.zeros(
        (1, 1, width), mx.bfloat16 if floats.dtype == mx.uint8 else floats.dtype
    )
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

    @wraps(stock)
    def either(self: Any, x: Array) -> Any:
        y = patched.run(self, x)
        return stock(self, x) if y is None else y

    summary = f"{row.model}.{row.name} runs on our router and experts"
    return Site(summary, [(owner, "__call__", either), (owner, PATCHED, patched)])


FINDERS = [Finder(f"{MLX_LM}.models.{row.model}", partial(_find, row)) for row in BLOCKS]
