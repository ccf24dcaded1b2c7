"""What the patch changes on a CPU alone, against stock MLX and mlx-lm."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import activations, switch_layers
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache
from mlx_lm.tuner import linear_to_lora_layers
from mlx_lm.tuner.trainer import default_loss

import mlxkernels as mk
from mlxkernels.lm.dense import gemma
from mlxkernels.lm.patching import digests
from mlxkernels.runtime import plans
from tests.support import models
from tests.support.cases import full
from tests.support.oracle import relative_rms
from tests.support.running import TEXT, feed, ops_in

pytestmark = pytest.mark.skipif(
    mx.metal.is_available() or mx.default_device() != mx.cpu,
    reason="on a GPU or a Mac, the patch leaves these parts to MLX",
)

WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
DENSE = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True} | WINDOWS,
    "qwen3_moe": {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    | {"num_experts": 4, "num_experts_per_tok": 2},
    "starcoder2": {},  # it has LayerNorm and GELU
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2} | WINDOWS,  # it has sinks
}


def build(name, quantized=False):
    if name in models.CONFIGS:
        model = models.build(name)
    else:
        mx.random.seed(0)
        module = importlib.import_module(f"mlx_lm.models.{name}")
        config = models.BASE | {"model_type": name, "num_key_value_heads": 1} | DENSE[name]
        model = module.Model(module.ModelArgs.from_dict(config))
    for part in model.modules():
        for key in {"bias", "sinks"} & part.keys():
            part[key] = 0.3 * mx.random.normal(part[key].shape)
    if quantized:
        nn.quantize(model, group_size=32)
    model.eval()
    return model


@pytest.mark.parametrize("name", [*DENSE, "mamba2", "qwen3_5"])
@pytest.mark.parametrize("quantized", [False, True], ids=["dense", "4-bit"])
def test_prefill_and_decoding_give_stocks_logits(calls, name, quantized):
    model = build(name, quantized)
    (expected,) = feed(model, None, TEXT[:60])
    with mk.patch():
        cache = make_prompt_cache(model)
        spans = [(0, 40), (40, 44), *((t, t + 1) for t in range(44, 60))]
        got = [feed(model, cache, TEXT[start:stop])[0] for start, stop in spans]
    assert relative_rms(np.concatenate(got), expected) < 1e-5
    attends = {"attention", "rope"} if name != "mamba2" else {"mamba2_layer"}
    assert ops_in(calls) >= {"embedding", "linear", "gated_norm", *attends}


@pytest.mark.parametrize("name", [full("gemma"), full("gemma2"), "gemma3_text"])
def test_gemmas_mlp_gates_in_one_kernel(name):
    mlp = importlib.import_module(f"mlx_lm.models.{name}").MLP(16, 40)
    x = 4 * mx.random.normal((2, 3, 16))
    expected = mlp(x)
    with mk.patch(), plans.watched() as found:
        assert relative_rms(mlp(x), expected) < 1e-5
    (gate,) = (plan.signature for plan, *_ in found if plan.signature.op.name == "gated_norm")
    assert gate.specs.z is not None


def test_gemma_2_gives_stocks_logits_where_no_kernel_runs(calls, monkeypatch):
    model = build("gemma2")
    (expected,) = feed(model, None, TEXT[:9])
    monkeypatch.setattr(gemma, "natively", lambda *call: None)
    monkeypatch.setattr(gemma, "gated_norm", lambda *call: None)
    with mk.patch():
        assert relative_rms(feed(model, None, TEXT[:9])[0], expected) < 1e-5
    assert "attention" not in ops_in(calls)


def test_experts_run_in_bfloat16_which_stock_refuses():
    layer, x = switch_layers.SwitchGLU(64, 32, 6, bias=True), mx.random.normal((2, 20, 64))
    indices = mx.random.randint(0, 6, (2, 20, 2))
    expected = layer(x, indices)
    mx.eval(expected)
    layer.set_dtype(mx.bfloat16)
    with mk.patch():
        got = layer(x.astype(mx.bfloat16), indices)
    assert relative_rms(got.astype(mx.float32), expected) < 2e-2


@pytest.mark.parametrize("name", ["llama", full("qwen3_5"), full("gemma2")])
def test_a_padded_batch_answers_as_stock_does(calls, monkeypatch, name):
    # Stock's Gemma 2 takes a padded batch only if each query head has its own keys.
    monkeypatch.setitem(DENSE["gemma2"], "num_key_value_heads", 2)
    model = build(name)

    def answers():
        generator = BatchGenerator(model, max_tokens=12, prefill_step_size=16)
        generator.insert([list(TEXT[:5]), list(TEXT[50:87])])
        found = []
        while responses := generator.next_generated():
            found += [np.array(response.logprobs) for response in responses]
        generator.close()
        return np.stack(found)

    expected = answers()
    with mk.patch():
        assert relative_rms(answers(), expected) < 1e-5
    assert "attention" in ops_in(calls)


def gradients_of(model, ends):
    batch, lengths = mx.array([TEXT[:31], TEXT[40:71]]), mx.array([[0, ends[0]], [4, ends[1]]])
    (loss, _), found = nn.value_and_grad(model, default_loss)(model, batch, lengths)
    return {"loss": np.array(loss)} | {name: np.array(x) for name, x in tree_flatten(found)}


@pytest.mark.parametrize(
    "name", ["llama", "qwen3_moe", *map(full, ["gpt_oss", "qwen3_5", "starcoder2", "gemma2"])]
)
@pytest.mark.parametrize("trained", ["everything", "lora", "scales"])
def test_training_gets_stocks_gradients(calls, name, trained):
    model = build(name, quantized=trained != "everything")
    if trained != "everything":
        model.freeze()
    if trained == "scales":  # as in mlx-lm's distillation
        for layer in model.layers:
            layer.unfreeze(keys=["scales", "biases"])
    if trained == "lora":
        linear_to_lora_layers(model, 2, {"rank": 4, "scale": 3.0, "dropout": 0.0})
        for part in (part for part in model.modules() if "lora_b" in part):
            part.lora_b = 0.1 * mx.random.normal(part.lora_b.shape)
    model.train()
    expected = gradients_of(model, (30, 20))  # stock takes the token at the end for a target too
    with mk.patch():
        found = gradients_of(model, (31, 21))
    assert len(expected) > 10
    size = max(np.linalg.norm(x) for key, x in expected.items() if key != "loss")
    for key, wanted in expected.items():
        assert np.linalg.norm(found[key] - wanted) <= 1e-4 * np.linalg.norm(wanted) + 1e-6 * size, (
            key
        )
    assert {"linear", "logsumexp"} <= {call.op for call in calls if call.direction == "backward"}


def test_a_frozen_weight_costs_no_gradient(tmp_path):
    layer = nn.QuantizedLinear(64, 64, bias=True)
    with mk.patch():
        gradient = mx.grad(lambda x: layer(x).sum())(mx.ones((1, 3, 64)))
    mx.export_to_dot(str(tmp_path / "graph"), gradient)
    assert (tmp_path / "graph").read_text().count('"linear') == 1


def test_other_transformations_give_stocks_results():
    first = nn.Linear(32, 32, bias=False)  # with a bias, MLX's own layer cannot be shapeless
    block = nn.Sequential(first, nn.RMSNorm(32), nn.QuantizedLinear(32, 8, group_size=32))
    dense, x = nn.Sequential(*block.layers[:2]), mx.random.normal((2, 3, 32))
    mx.eval(block.parameters())

    def results():
        shapeless = mx.compile(lambda x: block(x), shapeless=True)
        slope = mx.grad(lambda x: (dense(x) * x).sum())
        return [
            shapeless(x),
            shapeless(x[:, :2]),
            mx.compile(lambda x: block(x))(x),
            mx.vmap(dense)(x),
            mx.jvp(dense, [x], [x**2])[1][0],
            mx.grad(lambda x: slope(x).square().sum())(x),
        ]

    expected = results()
    with mk.patch():
        for got, wanted in zip(results(), expected, strict=True):
            assert relative_rms(got, wanted) < 1e-5


@pytest.mark.parametrize("dtype", [mx.int32, mx.int64])
@pytest.mark.parametrize("shape", [(2,), (1, 2), (1, 1, 2)])
def test_a_token_that_does_not_exist_gives_nan(calls, dtype, shape):
    layer = nn.Embedding(10, 4)
    with mk.patch():
        rows = layer(mx.array([3, 10], dtype).reshape(shape))
    assert rows.shape == (*shape, 4)
    np.testing.assert_array_equal(rows.reshape(2, 4), [layer.weight[3], [np.nan] * 4])


def test_gemma_2_gives_each_row_of_a_padded_batch_its_own_logits(calls):
    model = models.build("gemma2", num_attention_heads=4)
    expected = feed(model, None, TEXT[:5])[0]
    with mk.patch():
        cache = [BatchKVCache([4, 0]) for _ in model.layers]
        found = feed(model, cache, [0] * 4 + TEXT[:5], TEXT[20:29])
    assert relative_rms(found[0, 4:], expected) < 1e-5


def test_what_no_kernel_takes_is_left_to_mlx(calls):
    layer, x = nn.Linear(4, 3), mx.arange(4)
    expected = layer(x), layer(x.astype(mx.float64)), mx.logsumexp(mx.ones((2, 2000)), axis=0)
    with mk.patch():
        got = layer(x), layer(x.astype(mx.float64)), mx.logsumexp(mx.ones((2, 2000)), axis=0)
        with pytest.raises(ValueError, match=r"\[addmm\]"):
            layer(mx.ones((2, 5)))
    assert all(mx.array_equal(*pair) for pair in zip(got, expected, strict=True))
    assert not calls


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_the_sampler_keeps_stocks_tokens_and_draws_from_their_distribution(calls, dtype):
    mx.random.seed(0)
    row = nn.log_softmax(3 * mx.random.normal((1, 2000))).astype(dtype)
    by_mass, by_count = sample_utils.apply_top_p(row, 0.9), sample_utils.apply_top_k(row, 5)
    with mk.patch():
        assert mx.array_equal(sample_utils.apply_top_p(row, 0.9), by_mass)
        assert sample_utils.make_sampler()(row).tolist() == [mx.argmax(row).item()]
        tokens = sample_utils.make_sampler(1.7, top_k=5)(mx.broadcast_to(row, (4000, 2000)))
    odds = np.exp(np.array(by_count[0].astype(mx.float32)) / 1.7)
    expected, counts = 4000 * odds / odds.sum(), np.bincount(np.array(tokens), minlength=2000)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()
    assert ops_in(calls) == {"keep_top", "pick"}


def places():
    return nn.Linear.__call__, mx.fast.rope, mx.logsumexp, activations.swiglu


def test_the_latest_patch_decides_and_undoing_restores_mlx(calls):
    stock, layer, x = places(), nn.Linear(4, 3), mx.ones((1, 1, 4))

    def is_ours():
        calls.clear()
        layer(x)
        return bool(calls)

    with mk.patch(dense=False):
        assert places() == stock
        with mk.patch() as patch:
            imported_meanwhile = activations.swiglu
            assert is_ours()
            assert "dense linear layers run on mlxkernels.linear" in repr(patch)
            with mk.patch(dense=False):
                assert not is_ours()
            assert is_ours()
        assert places() == stock
    calls.clear()
    assert imported_meanwhile(x, x).tolist() == activations.swiglu(x, x).tolist()
    assert not calls


def test_nothing_of_this_is_touched_on_a_gpu(gpu):
    stock = places()
    with mk.patch():
        assert places() == stock


def test_an_edited_layer_is_left_alone_and_the_others_are_not(monkeypatch, calls):
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: 2 * x @ self.weight.T)
    found = digests._definitions
    monkeypatch.setattr(
        digests, "_definitions", lambda owner: {} if "sample" in owner.__name__ else found(owner)
    )
    with pytest.warns(mk.FallbackWarning, match="has been edited") as warned:
        patch = mk.patch()
    with patch:
        layer = nn.Linear(4, 3)
        assert mx.allclose(layer(mx.ones(4)), 2 * layer.weight.sum(axis=1), atol=1e-6)
        nn.RMSNorm(4)(mx.ones(4))
    assert len(warned) == 2  # that layer and the sampler
    assert ops_in(calls) == {"gated_norm"}


def test_learned_frequencies_get_their_gradient():
    (x, weights), periods = mx.random.normal((2, 1, 2, 5, 32)), mx.arange(1.0, 17.0)
    options = {"traditional": False, "base": None, "scale": 1.0, "offset": 0}
    slope = mx.grad(lambda freqs: (mx.fast.rope(x, 32, freqs=freqs, **options) * weights).sum())
    expected = slope(periods)
    with mk.patch():
        assert relative_rms(slope(periods), expected) < 1e-5


def test_training_the_codes_of_a_weight_is_refused_as_in_stock():
    layer = nn.QuantizedLinear(64, 8)
    layer.unfreeze()
    with mk.patch(), pytest.raises(RuntimeError, match="no gradient wrt the quantized weights"):
        nn.value_and_grad(layer, lambda: layer(mx.ones((1, 2, 64))).sum())()


def test_prompts_of_many_lengths_push_out_no_plan_for_decoding(patch):
    rope = nn.RoPE(8)
    with plans.watched() as found:
        for T in [1, *range(9, 40), 1]:
            rope(mx.zeros((1, 16, T, 8)))
    assert found[0][0] is found[-1][0]
