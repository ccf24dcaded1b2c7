"""Which kernel takes a call: first a back end, and then a row of its table."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from mlxkernels.core import environment
from mlxkernels.core.arrays import TITLES
from mlxkernels.core.checks import Checker
from mlxkernels.core.errors import UnsupportedError, warn_once
from mlxkernels.core.kernel import MLX_OWN, STOCK, AnyKernel, AnySignature, Backend, Upstream
from mlxkernels.core.op import AnyOp
from mlxkernels.runtime import autotune, first_use, parts, registry, tuning
from mlxkernels.runtime.call import AnyCall, Explanation, Request

_FALLBACK = "mlx"  # it can run any op, under any of MLX's transformations


class Preferences(NamedTuple):
    """What the caller or the environment asks for."""

    title: str
    backend: Request | None
    variant: Request | None
    upstream: Upstream | None
    stops: tuple[int, ...] = ()


class Choice(NamedTuple):
    backend: Backend
    kernel: AnyKernel
    reason: str
    was_named: bool = False  # the back end is the one that was asked for

    @property
    def explanation(self) -> Explanation:
        return Explanation(self.backend.name, self.kernel.variant, self.reason)


def preferences_of(call: AnyCall) -> Preferences:
    title = call.title or call.op.name
    variant = call.variant or _variant_preference(call.op)
    backend = backend_request(Checker(title), call.backend)
    return Preferences(title, backend, variant, call.upstream, call.stops)


def backend_request(check: Checker, backend: object) -> Request | None:
    """The request in an op's `backend` argument, or else in the environment."""
    names = registry.BACKEND_NAMES
    if backend is None:
        setting = environment.choice({name: name for name in names}, "MLXKERNELS_BACKEND")
        return None if setting is None else Request(*setting, is_required=False)
    if not isinstance(backend, str) or backend not in names:
        expected = ", ".join(map(repr, names))
        raise check.value_error(f"backend is {backend!r}; expected None or one of {expected}.")
    return Request(backend, f"backend={backend!r}", is_required=True)


def _variant_preference(op: AnyOp) -> Request | None:
    setting = environment.choice(op.variant_names, *op.variant_variables)
    return None if setting is None else Request(*setting, is_required=False)


def first_backend(kind: str, platform: str) -> str:
    """The name of the back end that the automatic choice tries first."""
    return "metal" if (kind, platform) == ("mlx", "metal") else "jax"


def choose(signature: AnySignature, preferences: Preferences) -> Choice:
    op = signature.op
    if signature.direction == "backward":
        if reason := op.no_gradient(signature.specs, signature.options):
            raise UnsupportedError(f"[{op.name}] {reason}")
        if preferences.backend and not _has_rows(preferences.backend.name, signature):
            # Naming a back end never forbids a gradient.
            preferences = preferences._replace(
                backend=Request(_FALLBACK, "a backward pass", is_required=True)
            )
    if op.falls_back and preferences.backend and not _has_rows(preferences.backend.name, signature):
        preferences = preferences._replace(backend=preferences.backend._replace(name=_FALLBACK))
    if preferences.backend is not None:
        try:
            return _within(
                preferences.backend.name, signature, preferences, preferences.backend.source
            )
        except UnsupportedError as error:
            give_up(preferences, error)
    return _automatically(signature, preferences._replace(backend=None))


def give_up(preferences: Preferences, cause: UnsupportedError) -> None:
    """Raises if an argument named the back end that cannot run, and warns if a variable did."""
    assert preferences.backend is not None
    message = f"[{preferences.title}] {preferences.backend.source} cannot run this call: {cause}."
    if preferences.backend.is_required:
        raise UnsupportedError(message) from None
    warn_once(f"{message} Choosing automatically.")


def _has_rows(name: str, signature: AnySignature) -> bool:
    try:
        rows = registry.backend(name).rows(signature.op, signature.direction)
        return bool(rows) or signature.op.parts is not None
    except UnsupportedError:
        return False


def _automatically(signature: AnySignature, preferences: Preferences) -> Choice:
    why = f"{TITLES[signature.kind]} arrays"
    if signature.kind == "mlx":
        why, fallback = f"{why} on {signature.platform}", registry.backend(_FALLBACK)
        for kernel in fallback.rows(signature.op, signature.direction):
            if kernel.goes_first and kernel.supports(signature) is None:
                return Choice(fallback, kernel, f"{why}; {kernel.summary}")
    first = first_backend(signature.kind, signature.platform)
    try:
        return _within(first, signature, preferences, why)
    except UnsupportedError as error:
        why = str(error)
    if first == "metal" and preferences.variant is not None and preferences.variant.is_required:
        raise UnsupportedError(f"[{preferences.title}] Metal cannot run this call: {why}.")
    try:
        return _within(_FALLBACK, signature, preferences, why)
    except UnsupportedError as error:
        message = f"[{preferences.title}] No back end can run: {why}, and {error}."
        raise UnsupportedError(message) from None


def _within(name: str, signature: AnySignature, preferences: Preferences, why: str) -> Choice:
    """The best row of one back end. If there is none, `UnsupportedError` holds the bare reason."""
    backend = registry.backend(name)
    if signature.kind not in backend.takes and signature.traced:
        raise UnsupportedError("MLX cannot read arrays inside a JAX transformation")
    if reason := backend.unavailable(signature):
        raise UnsupportedError(reason)
    rows = _rows(backend, signature, preferences)
    if not rows:
        raise UnsupportedError(f"{name} has no {signature.direction} kernel for this op")
    kernel, reason = _named_row(rows, signature, preferences) or _best_row(
        backend, rows, signature, preferences
    )
    return Choice(backend, kernel, f"{why}; {reason}", was_named=preferences.backend is not None)


def _rows(backend: Backend, signature: AnySignature, preferences: Preferences) -> list[AnyKernel]:
    """In the order of falling back: its kernels, upstream's, MLX's, the parts, the array form."""
    op, direction = signature.op, signature.direction
    rows = backend.own_rows(op, direction, signature.platform)
    if backend.name == "metal" and preferences.backend is None:
        if preferences.upstream is not None and direction == "forward":
            rows += preferences.upstream(op)
        for row in registry.backend(_FALLBACK).beside_metal:
            if (row.op, row.direction) == (op, direction) and not row.supports(signature):
                rows.insert(0 if row.goes_first else len(rows), row)
    if op.parts is not None:
        rows.append(parts.row(op, direction))
    return [*rows, *backend.for_any_op(op, direction)]


def _refusal(kernel: AnyKernel, signature: AnySignature, preferences: Preferences) -> str | None:
    if kernel.reads_arrays and signature.kind == "mlx" and preferences.backend is None:
        if signature.traced:
            return f"{kernel.summary} would evaluate its inputs inside a transformation"
        if signature.platform == "cuda":
            return f"{kernel.summary} would copy its inputs through the host"
        if not signature.op.states:
            return f"the call is not worth a copy of its inputs to {kernel.summary}"
    return kernel.supports(signature) or first_use.fault(kernel, signature)


def _named_row(
    rows: Sequence[AnyKernel], signature: AnySignature, preferences: Preferences
) -> tuple[AnyKernel, str] | None:
    """The variant that was asked for. On a back end that has no such variant it selects nothing."""
    if (request := preferences.variant) is None:
        return None
    for kernel in rows:
        if request.name == kernel.variant or request.name in kernel.stands_for:
            if (reason := _refusal(kernel, signature, preferences)) is None:
                return kernel, request.source
            if request.is_required and kernel.platform is None:
                named = f"{request.source} names the {kernel.variant} kernel"
                raise UnsupportedError(f"{named}, but {reason}")
            warn_once(f"[{preferences.title}] Ignoring {request.source}: {reason}.")
    return None


def _best_row(
    backend: Backend, rows: Sequence[AnyKernel], signature: AnySignature, preferences: Preferences
) -> tuple[AnyKernel, str]:
    """The row that was timed fastest, or else the first that the table prefers and that fits."""
    if timed := tuning.winner(backend.tuned_as, signature):
        for name in timed.variants:
            for kernel in rows:
                if kernel.variant == name and not _refusal(kernel, signature, preferences):
                    found = f"`mlxkernels tune` found it fastest at T={timed.tokens}"
                    return kernel, f"{kernel.summary}; {found}"
    start, reasons = 0, list[str]()
    while start < len(rows) - 1 and (reason := rows[start].passed_over(signature)):
        start += 1
        reasons.append(reason)
    may_race = backend.name == "metal" and not preferences.variant
    if may_race and (fastest := _fastest([*rows[start:], *rows[:start]], signature, preferences)):
        return fastest, f"{fastest.summary}; it was the fastest at first use"
    refusals: list[str] = []
    for kernel in rows[start:]:
        if (reason := _refusal(kernel, signature, preferences)) is None:
            return kernel, "; ".join(dict.fromkeys([kernel.summary, *reasons, *refusals]))
        refusals.append(reason)
    raise UnsupportedError("; ".join(dict.fromkeys(refusals)))


def _fastest(
    rows: Sequence[AnyKernel], signature: AnySignature, preferences: Preferences
) -> AnyKernel | None:
    """Upstream's and MLX's rows come early, so that a race that runs out of time has timed one."""
    candidates = [row for row in rows if row.is_raced(signature) and not row.supports(signature)]
    candidates[1:] = sorted(candidates[1:], key=lambda row: row.variant not in (STOCK, MLX_OWN))
    timed = dataclasses.replace(signature, stops=preferences.stops)
    return autotune.winner(candidates, timed, lambda row: not _refusal(row, signature, preferences))
