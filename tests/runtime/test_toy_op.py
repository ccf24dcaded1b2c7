"""The architecture page's two recipes, carried out: a new op, and then a new kernel for it.

The op keeps a decaying sum and a running total, so it has two states:

    level = decay * level + x;  total += x;  y = level + total
"""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.bench import harness, variants
from mlxkernels.cli import main
from mlxkernels.core.arrays import Spec, float32
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, OFFSETS, Examples, Input, Op, Role
from mlxkernels.ops import explain
from mlxkernels.ops.common.blocks import Blockwise
from mlxkernels.ops.common.sequence import count_sequences, masked
from mlxkernels.portable import backend as portable
from mlxkernels.portable.cpu.native import BATCH, Native, batch_of, bind_call
from mlxkernels.portable.cpu.schema import Schema, integers, reals, tensors
from mlxkernels.runtime import plans, registry
from mlxkernels.runtime.call import Call
from tests.support import arrays
from tests.support.oracle import relative_rms, sequences
from tests.support.targets import NATIVE, Target


class Inputs(NamedTuple):
    """In an order that no other op has, since nothing may follow from a field's place."""

    present: object
    level: object
    decay: object
    x: object
    starts: object
    total: object


def block(engine, inputs, options):
    xp, x = engine.xp, masked(engine.xp, inputs.x, inputs.present)
    decay = masked(xp, xp.broadcast_to(inputs.decay, x.shape), inputs.present, 1.0)

    def step(states, token):
        level, total = token[0] * states[0] + token[1], states[1] + token[1]
        return (level, total), level + total

    tokens = decay.swapaxes(0, 1), x.swapaxes(0, 1)
    states, y = engine.scan(step, (inputs.level, inputs.total), tokens)
    return masked(xp, y.swapaxes(0, 1), inputs.present).astype(inputs.x.dtype), *states


def results(specs, options):
    state = float32(count_sequences(specs.x, specs.starts), specs.x.shape[2])
    return specs.x, state, state


def reference(inputs, options=None):
    x = inputs.x.astype(float)
    spans = sequences(*x.shape[:2], inputs.present, inputs.starts)
    y, level, total = np.zeros(x.shape), inputs.level.astype(float), inputs.total.astype(float)
    for n, b, span in spans:
        for t in span:
            level[n], total[n] = inputs.decay * level[n] + x[b, t], total[n] + x[b, t]
            y[b, t] = level[n] + total[n]
    return y, level, total


OP = Op(
    name="leaky_sum",
    record=Inputs,
    inputs={
        "present": MASK,
        "level": Input(Role.STATE, "C", optional=True),
        "decay": Input(Role.PARAMETER, "C"),
        "x": Input(Role.TOKENS, "B T C", ACTIVATIONS),
        "starts": OFFSETS,
        "total": Input(Role.STATE, "C", optional=True),
    },
    results=results,
    array_form=Blockwise(block, sizes=lambda engine, inputs: (1, 16)),
    definition=None,  # only a GPU kernel's check at first use needs it
    examples=Examples(
        describe=lambda B, T, dtype, C: (
            Inputs(None, float32(B, C), float32(C), Spec((B, T, C), dtype), None, float32(B, C)),
            None,
        ),
        condition=lambda noise, options, random: noise._replace(decay=np.tanh(noise.decay)),
        reference=reference,
        real_sizes={"C": 8},
        small_sizes=[{"C": 5}],
    ),
)


def to_call(x, decay, level, total, mask, cu_seqlens, states_at, backend):
    return Call(
        OP, Inputs(mask, level, decay, x, cu_seqlens, total), None, backend, None, states_at
    )


def leaky_sum(
    x, decay, level=None, total=None, mask=None, cu_seqlens=None, states_at=None, backend=None
):
    return explain.run(to_call(x, decay, level, total, mask, cu_seqlens, states_at, backend))


FIELDS = [*BATCH, *integers("C"), *tensors("level decay x total y new_level new_total")]


def native_row(fields=FIELDS):
    schema = Schema("leaky_sum", Path(__file__).with_name("leaky_sum.cpp"), fields)

    def bind(binding, signature):
        return bind_call(
            *(binding, schema, signature),
            scalars=batch_of(signature) | {"C": signature.specs.x.shape[2]},
            results=dict(zip(("y", "new_level", "new_total"), signature.results, strict=True)),
            work=signature.specs.x.size,
        )

    return portable.row_of(Native(op=OP, schemas=[schema], bind=bind))


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(registry, "OPS", [OP])
    explain.explainable(leaky_sum)
    yield
    del explain.PUBLIC["leaky_sum"]


@pytest.fixture
def add_kernel():
    table = portable.BACKEND.table
    before = len(table)
    yield lambda row: (table.append(row), plans.forget())
    del table[before:]


def make(offsets=None):
    random, rows = np.random.default_rng(0), 2 if offsets is None else len(offsets) - 1
    x = random.standard_normal((2 if offsets is None else 1, 40, 5), np.float32)
    level, total = random.standard_normal((2, rows, 5), np.float32)
    case = {"x": x, "decay": np.float32([0, 0.5, 0.9, 0.99, 1]), "level": level, "total": total}
    case["mask"] = random.random(x.shape[:2]) < 0.8
    return case if offsets is None else case | {"cu_seqlens": np.int32(offsets)}


def expected(x, decay, level, total, mask, cu_seqlens=None):
    return reference(Inputs(mask, level, decay, x, cu_seqlens, total))


@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 40]], ids=["rows", "packed"])
@pytest.mark.parametrize(
    "target", [Target("mlx", "ops", "mlx"), Target("jax", "xla", "jax")], ids=str
)
def test_a_new_op_has_masks_packing_and_gradients_from_its_declaration(target, offsets):
    case, random = make(offsets), np.random.default_rng(1)
    weights = [random.standard_normal(x.shape, np.float32) for x in expected(**case)]
    found, gradients = target.gradients(leaky_sum, weights, **case)
    target.assert_close(found, expected(**case))
    assert set(gradients) == {"x", "decay", "level", "total"}
    for name, gradient in gradients.items():
        direction = random.standard_normal(gradient.shape)
        up, down = (expected(**case | {name: case[name] + h * direction}) for h in (1e-6, -1e-6))
        rise = sum(np.vdot(w, a - b) for w, a, b in zip(weights, up, down, strict=True))
        assert np.vdot(gradient, direction) == pytest.approx(rise / 2e-6, rel=1e-4)


def test_it_gives_both_states_at_any_position_and_maps():
    case = make()
    given = arrays.all_to("mlx", case)
    *_, levels, totals = leaky_sum(**given, states_at=[0, 17], backend="mlx")
    early = expected(**case | {"mask": case["mask"] & (np.arange(40) < 17)})
    assert relative_rms(levels, np.stack([case["level"], early[1]], axis=1)) < 1e-5
    assert relative_rms(totals, np.stack([case["total"], early[2]], axis=1)) < 1e-5
    mapped = mx.vmap(lambda x: leaky_sum(**given | {"x": x}))(given["x"][None])
    assert relative_rms(mapped[0][0], expected(**case)[0]) < 1e-5
    with pytest.raises(ValueError, match=r"\[leaky_sum\] total has shape \(5,\); expected \[B=2"):
        leaky_sum(**case | {"total": case["decay"]})


def test_without_a_kernel_it_falls_back_unless_the_back_end_is_an_order(gpu):
    given = arrays.all_to("mlx", make())
    where = mk.explain(leaky_sum, **given)
    assert (where.backend, "metal has no forward kernel" in where.reason) == ("mlx", True)
    assert relative_rms(leaky_sum(**given)[0], expected(**make())[0]) < 1e-5
    with pytest.raises(mk.UnsupportedError, match="metal-sim has no forward kernel"):
        leaky_sum(**given, backend="metal-sim")


@pytest.mark.parametrize(
    "target",
    [NATIVE, Target("jax", "native", "jax"), Target("jax", "native", "jax", True)],
    ids=str,
)
def test_a_new_kernel_is_one_row_and_has_all_three_bindings(add_kernel, target, calls):
    add_kernel(native_row())
    case = make()
    with mx.stream(mx.cpu), jax.default_device(jax.devices("cpu")[0]):
        target.assert_close(target.run(leaky_sum, **case), expected(**case))
        given = arrays.all_to("mlx", case)
        mx.eval(mx.grad(lambda x: leaky_sum(**given | {"x": x})[0].sum())(given["x"]))
    assert [(x.variant, x.direction) for x in calls[-2:]] == [
        ("native", "forward"),
        ("ops", "backward"),
    ]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ([*BATCH, *reals("C"), *FIELDS[len(BATCH) + 1 :]], "disagree on `C`"),
        ([*FIELDS[:-2], FIELDS[-1], FIELDS[-2]], "disagree on `new_total`"),
        (FIELDS[:-1], "the schema lacks a field"),
    ],
    ids=["type", "order", "size"],
)
def test_a_schema_that_differs_from_the_struct_does_not_compile(add_kernel, fields, complaint):
    add_kernel(native_row(fields))
    with pytest.warns(mk.FallbackWarning, match=complaint):
        assert mk.explain(leaky_sum, **make()).variant == "xla"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_commands_find_both(add_kernel, monkeypatch, capsys, is_wrong):
    row = native_row()

    def doubling(signature):
        return lambda *arguments: [2 * x for x in row.bind(signature)(*arguments)]

    add_kernel(dataclasses.replace(row, bind=doubling) if is_wrong else row)
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("jax", "mlx")])
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    with mx.stream(mx.cpu):
        assert main(["check"]) == is_wrong
        verdict = "FAIL" if is_wrong else "ok"
        assert re.search(rf"{verdict} +jax/native +leaky_sum", capsys.readouterr().out)
        options = ["--tokens", "1", "--rounds", "1", "--only", "MLX arrays"]
        assert main(["bench", "leaky_sum", *options]) == is_wrong
        assert "ours, MLX arrays" in capsys.readouterr().out
        if not is_wrong:
            assert main(["doctor"]) == 0
            output = capsys.readouterr().out
            assert re.search(r"jax/native.*(\n {6}.*)+leaky_sum(?!\[prefill)", output)
