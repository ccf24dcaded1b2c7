"""The cross-entropy of a language model's head, a block of the vocabulary at a time.

For a token, let t be its target's logit, and r the log-sum-exp of all the other logits. Its loss
is softplus(r - t), which loses no digits when the model is sure. The gradient by the hidden state
is sigmoid(r - t) (m - w), where w is the target's row of the head, and m the mean of the other rows
under their softmax. r and m are gathered in one pass, so the logits are computed only once.
"""

import importlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from mlxkernels.core.arrays import Array, Kind, cast, dtype_name, namespace, present, with_entries
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.ops.common.sequence import sigmoid
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.ops.linear import weights
from mlxkernels.ops.linear.weights import Layout
from mlxkernels.ops.rowwise import logsumexp
from mlxkernels.runtime import dispatch, plans
from mlxkernels.runtime.call import AnyCall, Call

TITLE = "linear_cross_entropy"
_BLOCK_LOGITS = 2**23  # 32 MiB
_LEAST_WORDS = 2048  # in a block, so that its products outweigh the update of m
_ABSENT = -1e30  # added to a target's logit, to take it out from among the others

_StateT = TypeVar("_StateT")


class Head(NamedTuple):
    weight: Array
    scales: Array | None = None
    biases: Array | None = None

    def map(self, function: Callable[[Array], Array]) -> "Head":
        return Head._make(None if x is None else function(x) for x in self)


class Settings(NamedTuple):
    kind: Kind
    layout: Layout | None
    backend: object


class _Running(NamedTuple):
    rest: Array  # [1, tokens]
    mean: Array | None  # [1, tokens, width]


class Forward(NamedTuple):
    loss: Array
    target: Array
    rest: Array
    slope: Array | None  # the gradient of each token's loss by its hidden state


def forward(settings: Settings, x: Array, targets: Array, head: Head, with_slope: bool) -> Forward:
    """`x` is [1, tokens, width], and every target lies in the vocabulary."""
    xp = namespace(settings.kind)
    # In float16 the shares would underflow.
    share_dtype = "bfloat16" if dtype_name(x) == "bfloat16" else "float32"

    def step(running: _Running | None, start: Any, block: Head) -> _Running:
        source = x if running is None else _after(settings, x, present(running))
        logits = _other_logits(settings, source, targets - start, block)
        (rest,) = dispatch.run(_call(settings, logsumexp.OP, logsumexp.Inputs(logits), None))
        total = rest if running is None else xp.logaddexp(running.rest, rest)
        mean = None
        if with_slope:
            shares = cast(xp, _softmax(settings, logits, xp.exp(rest - total)), share_dtype)
            mean = _product(settings, shares, block, transposed=True)
        if running is None:
            return _Running(total, mean)
        if mean is not None:
            mean = mean + running.mean * xp.exp(running.rest - total)[..., None]
        return _Running(total, mean)

    rest, mean = _fold(settings, step, head, x.shape[1])
    rows = _as_floats(settings, head.map(lambda array: array[targets[0]]))
    target = (cast(xp, x, "float32") * rows).sum(axis=-1)
    slope = None if mean is None else sigmoid(xp, rest - target)[..., None] * (mean - rows)
    return Forward(xp.logaddexp(rest - target, 0.0), target, rest, slope)


def head_gradients(
    settings: Settings, x: Array, targets: Array, head: Head, found: Forward, dy: Array
) -> list[Array]:
    """Those of a dense weight, or of the scales and the biases. This computes the logits again."""
    xp = namespace(settings.kind)
    total = xp.logaddexp(found.rest, found.target)
    on_target = -dy * sigmoid(xp, found.rest - found.target)

    def step(buffers: list[Array] | None, start: Any, block: Head) -> list[Array]:
        source, columns = _after(settings, x, buffers or []), targets - start
        logits = _other_logits(settings, source, columns, block)
        (rest,) = dispatch.run(_call(settings, logsumexp.OP, logsumexp.Inputs(logits), None))
        signal = _softmax(settings, logits, dy * xp.exp(rest - total))
        signal = _plus_at(settings, signal, columns, on_target)
        options = linear.Options(settings.layout, dtype="float32")
        call = _call(settings, linear.OP, linear.Inputs(source, *block), options)
        _, *gradients = _backward(call, signal)
        if buffers is None:
            buffers = [xp.zeros((len(head.weight), g.shape[1]), g.dtype) for g in gradients]
        return [_with_rows(settings, *pair, start) for pair in zip(buffers, gradients, strict=True)]

    return _fold(settings, step, head, x.shape[1])


def _fold(
    settings: Settings,
    step: Callable[[_StateT | None, Any, Head], _StateT],
    head: Head,
    tokens: int,
) -> _StateT:
    """Calls `step` with its last result, a block's first word, and that block of the head.

    The first block is the short one, so that all those in JAX's loop are alike.
    """
    words, size = len(head.weight), max(_BLOCK_LOGITS // tokens, _LEAST_WORDS)
    first = (words - 1) % size + 1
    state = step(None, 0, head.map(operator.itemgetter(slice(first))))
    if settings.kind != "jax" or first == words:
        for start in range(first, words, size):
            state = step(state, start, head.map(operator.itemgetter(slice(start, start + size))))
        return state
    lax = importlib.import_module("jax.lax")

    def body(index: Any, earlier: _StateT) -> _StateT:
        start = first + index * size
        return step(earlier, start, head.map(lambda x: lax.dynamic_slice_in_dim(x, start, size)))

    last: _StateT = lax.fori_loop(0, (words - first) // size, body, state)
    return last


def _after(settings: Settings, x: Array, earlier: Sequence[Array]) -> Array:
    """Keeps MLX from computing a block's logits before it has finished with the last one's."""
    if settings.kind != "mlx" or not earlier:
        return x
    waiting: Array = namespace("mlx").depends([x], list(earlier))[0]
    return waiting


def _call(settings: Settings, op: AnyOp, inputs: Any, options: Hashable) -> AnyCall:
    return Call(op, inputs, options, settings.backend, title=TITLE)


def _backward(call: AnyCall, cotangent: Array) -> Results:
    plan = plans.find(call._replace(direction="backward", traced=True))
    return plan.run(plan.prepare(call.inputs) if plan.prepare else call.inputs, [cotangent])


def _product(settings: Settings, x: Array, block: Head, transposed: bool) -> Array:
    options = linear.Options(settings.layout, transposed, "float32", rough=True)
    (y,) = dispatch.run(_call(settings, linear.OP, linear.Inputs(x, *block), options))
    return y


def _other_logits(settings: Settings, x: Array, columns: Array, block: Head) -> Array:
    """A block's logits without the targets'."""
    return _plus_at(settings, _product(settings, x, block, transposed=False), columns, _ABSENT)


def _plus_at(settings: Settings, rows: Array, columns: Array, amounts: Any) -> Array:
    """Adds to each token's column, if the block has that.

    Nothing else reads `rows`, so MLX changes it in place. A copy would cost a tenth of the time.
    """
    xp, (_, tokens, words) = namespace(settings.kind), rows.shape
    added = xp.where((columns >= 0) & (columns < words), amounts, 0.0).reshape(tokens)
    rows = rows.reshape(tokens, words)
    index = xp.arange(tokens), xp.clip(columns[0], 0, words - 1)
    if settings.kind == "numpy":
        return with_entries(rows, index, rows[index] + added)[None]
    changed: Array = rows.at[index].add(added).reshape(1, tokens, words)
    return changed


def _softmax(settings: Settings, logits: Array, factors: Array) -> Array:
    """Each token's softmax times its factor, which is the gradient of the log-sum-exp."""
    return _backward(_call(settings, logsumexp.OP, logsumexp.Inputs(logits), None), factors)[0]


def _with_rows(settings: Settings, whole: Array, rows: Array, start: Any) -> Array:
    if settings.kind != "jax":
        return with_entries(whole, slice(start, start + len(rows)), rows)
    updated: Array = importlib.import_module("jax.lax").dynamic_update_slice(
        whole, rows, (start, 0)
    )
    return updated


def _as_floats(settings: Settings, rows: Head) -> Array:
    xp = namespace(settings.kind)
    if settings.layout is None or rows.scales is None:
        return cast(xp, rows.weight, "float32")
    return weights.dequantized(xp, rows.weight, rows.scales, rows.biases, settings.layout)
