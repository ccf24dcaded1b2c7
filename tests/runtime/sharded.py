"""Runs every JAX op over a 2 x 2 mesh of batch and heads, alone or as one of two processes."""

import functools
import re

import jax
import numpy as np

import mlxkernels as mk
from tests.support import attention_cases
from tests.support.cases import CONV, DELTA, SCAN, SSD
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as attention_oracle

BY_TOKEN, BY_HEAD, BY_ROW = jax.P("batch", None, "heads"), jax.P("heads"), jax.P("batch")
STATE = jax.P("batch", "heads")
PARAMETERS = dict.fromkeys(["A", "D", "dt_bias", "weight", "bias"], BY_HEAD) | {"mask": BY_ROW}


def calls():
    """An op, its case, its oracle, the specs that differ from BY_TOKEN, and its second result's."""
    yield DELTA.function, DELTA.make(Hk=2, Hv=4), DELTA.oracle, {"initial_state": STATE}, STATE
    shared = {"initial_state": STATE, "B": BY_ROW, "C": BY_ROW}
    yield SCAN.function, SCAN.make(C="variable"), SCAN.oracle, shared, STATE
    yield SSD.function, SSD.make(), SSD.oracle, {"initial_state": STATE}, STATE
    yield CONV.function, CONV.make(C=36) | {"initial_state": None}, CONV.oracle, {}, BY_TOKEN
    with_lse = functools.partial(mk.attention, return_lse=True)
    yield with_lse, attention_cases.make(causal=True), attention_oracle.attention, {}, STATE


def check(op, case, oracle, specs, second):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "heads"))
    data = {name: x for name, x in case.items() if isinstance(x, np.ndarray)}
    specs = {name: (PARAMETERS | specs).get(name, BY_TOKEN) for name in data}
    *expected, pull_back = oracle(**case)
    weights = tuple(np.random.default_rng(0).standard_normal(x.shape, np.float32) for x in expected)

    def placed(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    @jax.jit
    def program(data, weights):
        sharded = jax.shard_map(
            lambda data: op(**case | data),
            mesh=mesh,
            in_specs=(specs,),
            out_specs=(BY_TOKEN, second),
        )
        results, pull_back = jax.vjp(sharded, data)
        return results, {name: x for name, x in pull_back(weights)[0].items() if name != "mask"}

    arguments = jax.tree.map(placed, (data, weights), (specs, (BY_TOKEN, second)))
    compiled = program.lower(*arguments).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    results, gradients = compiled(*arguments)
    wanted = pull_back(*weights)
    for got, want in [
        *zip(results, expected, strict=True),
        *((x, wanted[name]) for name, x in gradients.items()),
    ]:
        for shard in got.addressable_shards:
            assert shard.data.size < got.size
            assert relative_rms(shard.data, want[shard.index]) < 1e-4


def main():
    for call in calls():
        check(*call)
    print(f"{jax.process_count()} processes, {len(jax.local_devices())} local devices")


def check_explicit(op, case, oracle, specs, second):
    """The arrays' own types say how they are sharded, and the results' types must follow."""
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (jax.sharding.AxisType.Explicit,) * 2)
    data = {
        name: jax.device_put(x, jax.NamedSharding(mesh, (PARAMETERS | specs).get(name, BY_TOKEN)))
        for name, x in case.items()
        if isinstance(x, np.ndarray)
    }
    *expected, pull_back = oracle(**case)
    first = next(iter(data))

    def function(data):
        return op(**case | data)

    with jax.set_mesh(mesh):
        runs = [function(data), jax.jit(function)(data)]
        gradient = jax.jit(jax.grad(lambda x: function(data | {first: x})[0].sum()))(data[first])
    for results in [*runs, function(data)]:
        for got, want, spec in zip(results, expected, (BY_TOKEN, second), strict=True):
            assert got.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), got.ndim)
            assert relative_rms(got, want) < 1e-5
    wanted = pull_back(np.ones(expected[0].shape), np.zeros(expected[1].shape))[first]
    assert relative_rms(gradient, wanted) < 1e-4


def explicit():
    for call in calls():
        check_explicit(*call)
    print("sharded alike")
