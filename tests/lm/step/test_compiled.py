"""The step on Metal: compiled, with joined products and fused norms, and raced against Python."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, trim_prompt_cache
from mlx_lm.tuner import linear_to_lora_layers

import mlxkernels as mk
from mlxkernels.core.tracing import compiled_apart
from mlxkernels.lm.step import compiled, contents, joins, race, recordings
from tests.support import mixtures, models, steps
from tests.support.oracle import relative_rms

pytestmark = pytest.mark.usefixtures("compiling")
slow = pytest.mark.libraries  # on a CPU, `mx.compile` runs the C++ compiler
_FUSED_OPS = {
    "qwen3_5": {"delta_layer", "add_norm", "norm_rope"},
    "qwen3_5_moe": {"delta_layer", "add_norm", "norm_rope", "router", "experts"},
    "nemotron_h": {"mamba2_layer", "add_norm", "router", "experts"},
}


@pytest.fixture
def untraced():
    """The step's function then runs at every token, on real arrays, as the simulator needs."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=slow if name in ("llama", "qwen3_5", "mamba2", "gpt2") else pytest.mark.full
        )
        for name in [*models.FAMILIES, "llama", "gpt2", "gemma3_text"]
    ],
)
def test_a_model_is_compiled(name):
    model = models.build(name)
    steps.check(model, lambda: steps.decode(model, steps.prefilled(model), 24), 12)


@slow
@pytest.mark.parametrize("tokens", [1, 3])
def test_so_is_a_padded_batch(tokens):
    model = models.build("qwen3_5")

    def run():
        caches = [steps.prefilled(model, steps.PROMPT * count) for count in (1, 3, 2)]
        return steps.decode(model, steps.merged(caches), 12, rows=3, tokens=tokens)

    steps.check(model, run, 6)


@slow
def test_generation_goes_on_through_a_cache_that_grows():
    model, prompt = models.build("qwen3_5"), mx.array((steps.PROMPT * 25)[:244])

    def run():
        return np.stack([np.array(x) for _, x in generate_step(prompt, model, max_tokens=24)])

    steps.check(model, run, 16)


@slow
def test_compiled_drafts_can_be_taken_back():
    model, fed = models.build("qwen3_5"), np.random.default_rng(1).integers(0, 256, (24, 4))
    kept = [1 + step % 4 for step in range(len(fed))]
    cache = steps.prefilled(model)
    expected = [steps.logits(model, fed[i : i + 1, :n], cache) for i, n in enumerate(kept)]
    with mk.patch():
        cache = steps.prefilled(model)
        for row, count, wanted in zip(fed, kept, expected, strict=True):
            assert relative_rms(steps.logits(model, row[None], cache)[:, :count], wanted) < 1e-4
            trim_prompt_cache(cache, 4 - count)
        assert steps.replays(model) >= 18


@slow
def test_another_thread_may_take_the_next_token():
    model = models.build("llama")

    def run():
        cache, found = steps.prefilled(model), []
        for _ in range(2):
            found.append(steps.decode(model, cache, 5))
            mx.eval([layer.state for layer in cache])
            thread = threading.Thread(target=lambda: found.append(steps.decode(model, cache, 5)))
            thread.start()
            thread.join()
        assert len(found) == 4
        return np.concatenate(found, axis=1)

    steps.check(model, run, 6)


def test_a_quantized_cache_stays_in_python_and_the_report_says_so(untraced):
    model = models.build("llama")

    def run():
        cache = [x.to_quantized(32, 8) if type(x) is KVCache else x for x in steps.prefilled(model)]
        return steps.decode(model, cache, 6)

    expected = run()
    with mk.patch() as patch:
        assert relative_rms(run(), expected) < 2e-3
        assert "except when its cache is quantized" in patch.report(model)


def products_of_a_token(model, cache):
    names = compiled.primitives_of([model(mx.array([[1]], mx.int64), cache=cache)])
    return names.count("Matmul") + names.count("QuantizedMatmul")


def wide_llama():
    model = models.build("llama", hidden_size=512, intermediate_size=1024, attention_bias=True)
    nn.quantize(model, group_size=32)
    mx.eval(model.parameters())
    return model


def test_joined_products_leave_the_parameters_and_the_memory_as_they_were(untraced, tmp_path):
    model = wide_llama()
    before = {name: (x, np.array(x)) for name, x in tree_flatten(model.parameters())}
    cache = steps.prefilled(model)
    expected = steps.decode(model, cache, 8)
    mx.synchronize()
    held, stock_products = mx.get_active_memory(), products_of_a_token(model, cache)
    with mk.patch():
        cache = steps.prefilled(model)
        assert relative_rms(steps.decode(model, cache, 8), expected) < 1e-5
        mx.synchronize()
        assert mx.get_active_memory() < 1.01 * held
        assert products_of_a_token(model, cache) == stock_products - 2 * (2 + 1)
        model.save_weights(str(tmp_path / "joined.safetensors"))
    saved = mx.load(str(tmp_path / "joined.safetensors"))
    assert [name for name, _ in tree_flatten(model.parameters())] == list(before)
    for name, x in tree_flatten(model.parameters()):
        assert x is before[name][0]
        assert np.array_equal(x, before[name][1])
        assert np.array_equal(saved[name], before[name][1])


def test_a_model_and_the_one_inside_it_share_their_joins(untraced):
    model = wide_llama()
    with mk.patch():
        cache = steps.prefilled(model)
        steps.decode(model, cache, 6)
        mx.synchronize()
        held = mx.get_active_memory()
        steps.decode(model.model, cache, 6)
        mx.synchronize()
        assert steps.replays(model.model)
        assert mx.get_active_memory() < 1.01 * held


def test_caches_of_two_capacities_may_take_turns(untraced):
    model = models.build("llama")

    def run():
        caches = [steps.prefilled(model, steps.PROMPT * count) for count in (1, 30)]
        return np.concatenate([steps.decode(model, cache, 1) for cache in caches * 10])

    steps.check(model, run, 12)


def test_a_step_in_python_reads_no_value(untraced):
    """That would wait for the GPU."""
    model = models.build("llama")
    with mk.patch():
        cache = steps.merged([steps.prefilled(model) for _ in range(2)])
        mx.eval(cache[0].offset)
        recordings.of(model).race.winner = race.Way.IN_PYTHON
        for _ in range(2):
            model(mx.array([[1], [2]]), cache=cache)
        assert compiled.primitives_of([cache[0].offset]).count("Add") == 2


@pytest.mark.parametrize(("tokens", "groups"), [(1, [4, 2, 3, 2]), (5, [2, 3, 2])])
def test_a_recurrent_layer_joins_its_products_for_one_token_alone(patch, tokens, groups):
    model = models.build("qwen3_5")
    with joins.found() as found:
        model(mx.zeros((1, tokens), mx.int32))
    assert list(map(len, found)) == groups


def test_a_thread_never_finds_the_graph_of_a_function_that_has_died():
    x, found = mx.array([1, 2, 3]), []
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for count in [1, 2, 3] * 10:
            function = compiled_apart(lambda x, count=count: x[:count])
            for thread in (first, second):
                found.append(thread.submit(lambda f: f(x).size, function).result() == count)
            del function
    assert all(found)


def test_joined_layers_can_be_trained_with_lora(untraced):
    def gradients():
        model = wide_llama()
        steps.decode(model, steps.prefilled(model), 6)
        model.freeze()
        linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
        _, found = nn.value_and_grad(model, lambda: model(mx.array([[1, 2, 3]])).square().sum())()
        return np.concatenate([np.array(x).ravel() for _, x in tree_flatten(found)])

    expected = gradients()
    with mk.patch():
        assert relative_rms(gradients(), expected) < 1e-4


def test_only_layers_that_read_the_same_values_in_one_layout_are_joined(patch, monkeypatch):
    a, b, c, later, twice = (nn.Linear(32, 8, bias=False) for _ in range(5))
    biased, x = nn.Linear(32, 8), mx.ones((1, 1, 32))

    def groups():
        with joins.found() as found:
            a(x), b(x), biased(x), twice(x), twice(-x), c(x)
            x[0] = 2
            later(x)
        return [list(map(id, group)) for group in found]

    assert groups() == [[id(a), id(b), id(c)]]
    monkeypatch.setattr(joins, "MOST_BYTES", 2 * a.weight.nbytes)
    assert groups() == []


def test_the_joins_die_with_their_model(untraced):
    with mk.patch():
        gc.collect()
        mx.synchronize()
        empty, model = mx.get_active_memory(), wide_llama()
        steps.decode(model, steps.prefilled(model), 6)
        remains = weakref.ref(recordings.of(model))
        del model
        gc.collect()
        mx.synchronize()
        assert remains() is None
        assert mx.get_active_memory() - empty < 2**14


def test_an_equal_object_is_not_taken_for_the_same_one():
    model, settings, others = nn.Module(), {"scale": 1}, [[], ["a"]]
    objects = [settings, *others]
    taken = contents.contents(model, objects, None)
    assert contents.has_contents(model, objects, None, taken)
    settings["scale"] = 1.0
    assert not contents.has_contents(model, objects, None, taken)
    taken = contents.contents(model, objects, None)
    others[0].append(others[1].pop())
    assert not contents.has_contents(model, objects, None, taken)
    taken = contents.contents(model, objects, None)
    settings["renamed"] = settings.pop("scale")
    assert not contents.has_contents(model, objects, None, taken)


@pytest.mark.parametrize("fastest", race.Way)
def test_the_fastest_way_is_kept(fastest, untraced, monkeypatch):
    """The clock is made up. A step takes one second, or half of that in the fastest way."""
    model, clock, way_of = models.build("llama"), [0.0], race.Race.way_of

    def timed(self, key):
        way = way_of(self, key)
        clock[0] += 0.5 if way is fastest else 1
        return way

    monkeypatch.setenv("MLXKERNELS_AUTOTUNE", "1")
    monkeypatch.setattr(race, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(race.Race, "way_of", timed)
    expected = steps.decode(model, steps.prefilled(model), 40)
    with mk.patch() as patch:
        cache = steps.prefilled(model)
        assert relative_rms(steps.decode(model, cache, 40), expected) < 1e-4
        assert recordings.of(model).race.winner is fastest
        replays = steps.replays(model)
        steps.decode(model, cache, 1)
        assert steps.replays(model) - replays == (fastest is not race.Way.IN_PYTHON)
        words = "faster without" if fastest is race.Way.IN_PYTHON else f"when {fastest.value}"
        assert words in patch.report(model)


def test_a_race_leaves_a_kind_of_step_that_does_not_come_again(monkeypatch):
    monkeypatch.setenv("MLXKERNELS_AUTOTUNE", "1")
    monkeypatch.setattr(race, "perf_counter", lambda: 0.0)
    running = race.Race()
    for key in ["first", *["later"] * 60]:
        running.way_of(key)
    assert running.winner is race.Way.FUSED


@pytest.mark.all_kernels
@pytest.mark.parametrize(
    ("rows", "tokens"), [(1, 1), (1, 5), (2, 1)], ids=["one", "five", "padded"]
)
@pytest.mark.parametrize("name", _FUSED_OPS)
def test_a_fused_step_gives_stocks_logits_in_the_simulator(
    name, rows, tokens, untraced, calls, monkeypatch
):
    """The scores of the mixtures' routers have ties."""
    model = mixtures.build(name) if name in mixtures.CONFIGS else models.build(name)
    caches = [steps.prefilled(model, steps.PROMPT * (1 + row)) for row in range(rows)]

    def run():
        cache = steps.merged(caches) if rows > 1 else copy.deepcopy(caches[0])
        earlier = steps.decode(model, cache, 5, rows, tokens)
        calls.clear()
        return np.concatenate([earlier, steps.decode(model, cache, 1, rows, tokens)], axis=1)

    monkeypatch.setenv("MLXKERNELS_BACKEND", "metal-sim")
    steps.check(model, run, 2)
    assert {x.op for x in calls if x.backend == "metal-sim"} == _FUSED_OPS[name]
