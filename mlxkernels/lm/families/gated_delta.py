"""Where mlx-lm and mlx-vlm run the gated delta rule.

The layers that we know are replaced whole. Any other computes its gates, and then calls one of the
recurrences that are replaced here.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import Role
from mlxkernels.lm.cache.modes import on_trial
from mlxkernels.lm.families import upstream
from mlxkernels.lm.patching import mlx_vlm_private, patch_targets, trial
from mlxkernels.lm.patching.patch_targets import Finder, Site
from mlxkernels.ops.gated_delta import declaration as rule
from mlxkernels.runtime import dispatch, plans
from mlxkernels.runtime.call import Call

_OPTIONS = rule.Options()
_PARAMETERS = ("q", "k", "v", "g", "beta", "state", "mask")
# mlx-vlm's drafters ask for the states after each of so many first tokens.
_STEPS = "state_steps"

Stock: TypeAlias = Callable[..., Any]


def _recurrence(
    library: upstream.Library, names: tuple[str, ...], stock: Stock, *args: Any, **kwargs: Any
) -> Any:
    """`names` are the parameters of the stock function."""
    given = dict(zip(names, args, strict=False)) | kwargs
    steps = given.get(_STEPS)
    # Its Metal kernel writes the states in one launch, and is kept for that.
    keeps_steps = steps == 0 or (steps is not None and _is_metal(stock))
    if on_trial.get() or keeps_steps or (steps is None and "with_states" in stock.__name__):
        return stock(*args, **kwargs)
    inputs = rule.OP.record(*map(given.get, _PARAMETERS))
    stops = None if steps is None else list(range(1, steps + 1))
    call = Call(rule.OP, inputs, _OPTIONS, states_at=stops, upstream=library)
    try:
        plans.find(call)
    except (TypeError, ValueError):
        return stock(*args, **kwargs)  # it may broadcast such arrays, or has its own message
    y, *states = dispatch.run(call)
    return y.astype(given["q"].dtype), *states


def _is_metal(stock: Stock) -> bool:
    return stock.__name__ == "gated_delta_kernel"


def _require_same_rule(title: str, stock: Stock, with_steps: bool) -> None:
    """A new state layout or gate convention would keep the signature, so compare results."""
    mx = namespace("mlx")
    with trial.trying(title) as random:

        def draw(T: int, B: int = 1) -> list[Array]:
            q, k = (0.15 * trial.noise(random, B, T, 2, 32) for _ in range(2))
            v, state = trial.noise(random, B, T, 4, 8), trial.noise(random, B, 4, 8, 32)
            g, beta = (mx.sigmoid(trial.noise(random, B, T, 4) + shift) for shift in (2, 0))
            return [q, k, v, g, beta, state]

        inputs = rule.OP.record(*draw(3, 2), None)
        expected = list(rule.definition(mx, inputs, _OPTIONS))
        if with_steps:
            first = rule.OP.map(inputs, lambda x: x[:, :1], Role.TOKENS)
            expected.append(rule.definition(mx, first, _OPTIONS)[1][:, None])
        trial.require_same(stock(*inputs[:6], **{_STEPS: 1} if with_steps else {}), expected)
        if not _is_metal(stock):
            trial.require_same_in_depth(
                stock,
                lambda arrays: stock(*arrays, **{_STEPS: 1} if with_steps else {})[:2],
                lambda arrays: rule.definition(mx, rule.OP.record(*arrays, None), _OPTIONS),
                draw,
            )


def _find(library: upstream.Library, functions: Mapping[str, tuple[str, ...]]) -> Site:
    """Each function stands with the parameters that follow its mask."""
    module, changes = patch_targets.module(library.delta_module, library.package), []
    for name, more in functions.items():
        patch_targets.require_parameters(module, name, names := (*_PARAMETERS, *more))
        stock = getattr(module, name)
        if not _is_metal(stock) or upstream.has_metal():
            _require_same_rule(f"{module.__name__}.{name}", stock, _STEPS in more)
        ours = functools.partial(_recurrence, library, names)
        changes += patch_targets.in_place(module, name, ours)
    summary = f"{module.__name__}: its recurrences run on mlxkernels.gated_delta_update"
    return Site(summary, changes)


def _finder(library: upstream.Library, **functions: tuple[str, ...]) -> Finder:
    module = f"{library.package}.{library.delta_module}"
    return Finder(module, functools.partial(_find, library, functions))


FINDERS = [
    _finder(upstream.Library.LM, gated_delta_ops=(), gated_delta_kernel=()),
    _finder(upstream.Library.VLM, gated_delta_ops=(_STEPS,), gated_delta_kernel=(_STEPS,)),
    _finder(
        upstream.Library.VLM_QWEN,
        gated_delta_ops=(),
        gated_delta_kernel=(),
        gated_delta_chunked=("C",),
        **{mlx_vlm_private.GATED_DELTA_WITH_STATES: (_STEPS,)},
    ),
]
