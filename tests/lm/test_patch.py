"""`mk.patch()` on mlx-lm's own models."""

import copy
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta as stock
from mlx_lm.models import jamba, olmo_hybrid, ssm
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

import mlxkernels as mk
from mlxkernels.runtime import registry
from tests import models
from tests.oracle import relative_rms

TOKENS = mx.array([list(b"A recurrent state cannot be cut back like a cache of keys.")])


def functions():
    return stock.gated_delta_ops, stock.gated_delta_kernel


def logits(model):
    """A prefill, a second piece of prompt, and then single tokens."""
    cache = make_prompt_cache(model)
    pieces = mx.split(TOKENS, [40, 55, 56, 57], axis=1)
    return np.concatenate([np.array(model(piece, cache=cache)) for piece in pieces], axis=1)


@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_model_built_before_gives_stock_logits(name, calls):
    model = models.build(name)
    expected = logits(model)
    assert not calls
    with mk.patch() as patch:
        assert name in patch.models
        assert relative_rms(logits(model), expected) < 1e-5
    # Rollback keeps a prompt's last 16 tokens apart, so the 40 are read in two calls.
    recurrent = [call for call in calls if registry.op(call.op).states]
    assert {call.tokens for call in recurrent} >= {24, 16, 15, 1}
    assert len({call.op for call in recurrent if call.tokens > 8}) == 2
    assert recurrent[0].op == "causal_conv1d"
    calls.clear()
    assert relative_rms(logits(model), expected) < 1e-5
    assert not calls


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "jamba", "plamo2"])
@pytest.mark.parametrize("backend", ["mlx", "metal-sim"])
def test_a_model_built_after_runs_on_any_backend(name, backend, calls, monkeypatch):
    expected = logits(models.build(name))
    monkeypatch.setenv("MLXKERNELS_BACKEND", backend)
    with mk.patch():
        assert relative_rms(logits(models.build(name)), expected) < 1e-5
    assert {call.backend for call in calls} == {backend}


@pytest.mark.parametrize("name", ["qwen3_5", "mamba", "mamba2"])
def test_a_bfloat16_model(name):
    model = models.build(name)
    model.set_dtype(mx.bfloat16)
    stock = model(TOKENS)
    with mk.patch():
        got = model(TOKENS)
    assert got.dtype == mx.bfloat16
    model.set_dtype(mx.float32)
    ours, theirs = (relative_rms(x.astype(mx.float32), model(TOKENS)) for x in (got, stock))
    assert ours < 1.1 * theirs < 3e-2


def test_decoding_follows_new_weights():
    model = models.build("mamba")
    with mk.patch():
        cache = make_prompt_cache(model)
        model(TOKENS[:, :1], cache=cache)
        model.layers[0].mixer.A_log = model.layers[0].mixer.A_log + 5
        other = copy.deepcopy(cache)
        got = model(TOKENS[:, 1:2], cache=cache)
    assert relative_rms(got, model(TOKENS[:, 1:2], cache=other)) < 1e-5


def test_a_mask_reaches_the_kernel():
    layer = models.build("qwen3_5").layers[0].linear_attn
    x = mx.random.normal((1, 12, 32))
    with mk.patch():
        padded = layer(x, mask=mx.arange(12)[None] >= 4)
    assert not padded[:, :4].any()
    assert relative_rms(padded[:, 4:], layer(x[:, 4:])) < 1e-5


def test_patches_nest_and_undo_in_any_order():
    originals = functions()
    first, second = mk.patch(), mk.patch()
    assert "gated_delta_ops and gated_delta_kernel" in str(first)
    first.undo()
    first.undo()
    assert functions() != originals
    assert (first.models, "undone" in str(first)) == ((), True)
    second.undo()
    assert functions() == originals


def transposing(q, k, v, g, beta, state=None, mask=None, original=stock.gated_delta_ops):
    return original(q, k, v, g, beta, state.swapaxes(-1, -2), mask)


def logarithmic(original):
    return lambda q, k, v, g, beta, state=None, mask=None: original(q, k, v, mx.exp(g), beta, state)


@pytest.mark.parametrize(
    ("module", "name", "value", "cause"),
    [
        (stock, "gated_delta_kernel", None, "has no function gated_delta_kernel"),
        (stock, "gated_delta_ops", transposing, r"takes \(.*mask, original\)"),
        (stock, "gated_delta_ops", logarithmic(stock.gated_delta_ops), "computes something else"),
        (stock, "gated_delta_update", lambda *a: mx.fast.gated_delta_update(*a), "no longer calls"),
        (olmo_hybrid, "gated_delta_update", lambda: None, "olmo_hybrid no longer uses"),
    ],
)
def test_changed_call_sites_are_left_alone(monkeypatch, module, name, value, cause):
    monkeypatch.setattr(module, name, value)
    before = functions()
    with pytest.warns(mk.FallbackWarning, match=f"is left alone: .*{cause}"):
        patch = mk.patch()
    with patch:
        assert functions() == before
        assert "left alone" in str(patch)
        assert "qwen3_5" not in patch.models
        assert "mamba" in patch.models


@pytest.mark.parametrize(
    ("owner", "name", "model"),
    [
        (jamba.JambaMambaMixer, "ssm_step", "jamba"),
        (ssm, "compute_dt", "mamba2"),
        (olmo_hybrid.GatedDeltaNet, "_apply_conv1d", "olmo_hybrid"),
    ],
)
def test_an_edited_method_is_left_alone(monkeypatch, owner, name, model):
    monkeypatch.setattr(owner, name, transposing)
    with pytest.warns(mk.FallbackWarning, match=f"{name} has been edited"):
        patch = mk.patch()
    with patch:
        assert getattr(owner, name) is transposing
        assert model not in patch.models
        assert "mamba" in patch.models


def test_undo_leaves_no_trace():
    def everything():
        modules = [module for name, module in sys.modules.items() if name.startswith("mlx_lm")]
        classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
        return [
            {name: (id(x), getattr(x, "__code__", None)) for name, x in vars(owner).items()}
            for owner in modules + classes
        ]

    mk.patch().undo()  # imports the models
    before = everything()
    with mk.patch():
        assert everything() != before
    assert everything() == before


@pytest.mark.parametrize("name", ["Mamba", "FalconMamba", "Mamba2"])
def test_logits_equal_those_of_transformers_on_the_same_files(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 32, "state_size": 8, "num_hidden_layers": 2}
    if name == "Mamba2":
        sizes |= {"num_heads": 4, "head_dim": 16, "n_groups": 1, "time_step_limit": (0.0, 100.0)}
    torch.manual_seed(0)
    theirs = getattr(transformers, f"{name}ForCausalLM")(
        getattr(transformers, f"{name}Config")(**sizes)
    )
    with torch.no_grad():
        for layer in theirs.backbone.layers:
            layer.mixer.A_log -= 2
            layer.mixer.D *= 0.01
            layer.mixer.conv1d.bias.normal_()
        expected = theirs.eval()(torch.tensor(TOKENS.tolist())).logits.numpy()
    theirs.save_pretrained(tmp_path)
    # mlx-lm wants these two spelled out.
    missing = {"intermediate_size": 64, "tie_word_embeddings": theirs.config.tie_word_embeddings}
    with mk.patch():
        model, _ = load_model(tmp_path, model_config=missing)
        assert relative_rms(logits(model), expected) < 1e-5


def test_without_mlx_lm(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(ImportError, match="The `lm` extra installs it"):
        mk.patch()
