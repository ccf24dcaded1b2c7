"""`mk.lm.load_mtp`, and drafting with the head."""

import importlib
import json
import re

import huggingface_hub
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxkernels as mk
from mlxkernels.lm.speculation import drafters
from mlxkernels.lm.speculation.mtp_head import MtpHead
from tests.support import models
from tests.support.drafts import as_hugging_face, assert_same, plain, random_head
from tests.support.oracle import relative_rms
from tests.support.running import TEXT

TOKENS = mx.array([TEXT[:21]])
MOE = {"num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def logits_of(head, model):
    return np.float64(head.logits(model, head(model, TOKENS[:, 1:], model.model(TOKENS[:, :-1]))))


def write(folder, layout, head):
    own = dict(tree_flatten(head.parameters()))
    if layout == "shards":
        weights = list(as_hugging_face(head).items())
        convolution = {"model.layers.0.linear_attn.conv1d.weight": mx.zeros((8, 1, 4))}
        mx.save_safetensors(folder / "model-1.safetensors", dict(weights[:5]) | convolution)
        mx.save_safetensors(folder / "model-2.safetensors", dict(weights[5:]), {"format": "pt"})
    elif layout == "own file":
        mx.save_safetensors(folder / "mtp.safetensors", as_hugging_face(head, fused=True))
    elif layout == "converted":
        prefixed = {f"language_model.mtp.{key}": x for key, x in own.items()}
        mx.save_safetensors(folder / "mtp.safetensors", prefixed, {"format": "mlx"})
    else:
        mx.save_safetensors(folder / "model.safetensors", own)


@pytest.mark.parametrize("layout", ["shards", "own file", "converted", "split by mlx-vlm"])
@pytest.mark.parametrize(
    ("name", "sizes"), [("qwen3_5", {}), ("qwen3_5", MOE), ("qwen3_next", MOE)]
)
def test_every_layout_gives_the_same_head(tmp_path, layout, name, sizes):
    model = models.build(name, **sizes)
    head = random_head(model)
    write(tmp_path, layout, head)
    assert (
        relative_rms(logits_of(mk.lm.load_mtp(tmp_path, model), model), logits_of(head, model))
        < 1e-5
    )


def with_gain(head, gain):
    for name, layer in head.named_modules():
        if "norm" in name:
            layer.weight = mx.full(layer.weight.shape, gain)
    return head


@pytest.mark.parametrize("gain", [0.6, 1.0])
@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("label", ["none", "metadata", "no prefix", "converted shard"])
def test_the_values_tell_how_a_norm_is_stored(tmp_path, label, is_original, gain):
    model = models.build("qwen3_5")
    head = with_gain(MtpHead(model), gain)
    weights = as_hugging_face(head if is_original else with_gain(head, gain + 1))
    if label == "no prefix":
        weights = {key.removeprefix("mtp."): x for key, x in weights.items()}
    if label == "converted shard":
        weights |= dict(tree_flatten(model.parameters()))
    metadata = {"format": "mlx"} if label == "metadata" else {}
    mx.save_safetensors(tmp_path / "model.safetensors", weights, metadata)
    loaded = tree_flatten(mk.lm.load_mtp(tmp_path, model).parameters())
    gains = mx.concatenate([x for key, x in loaded if "norm" in key])
    np.testing.assert_allclose(gains, gain, atol=1e-6)


def test_norms_that_could_be_stored_either_way_are_refused(tmp_path):
    model = models.build("qwen3_5")
    weights = as_hugging_face(with_gain(MtpHead(model), 1.3))
    mx.save_safetensors(tmp_path / "mtp.safetensors", weights, {"format": "mlx"})
    with pytest.raises(ValueError, match=r"average 0\.30, so they could be gains"):
        mk.lm.load_mtp(tmp_path, model)


@pytest.mark.full
@pytest.mark.parametrize("sizes", [{}, MOE], ids=["dense", "experts"])
def test_the_logits_are_those_of_mlx_vlms_drafter(tmp_path, sizes):
    package = pytest.importorskip("mlx_vlm.speculative.drafters.qwen3_5_mtp")
    configs = importlib.import_module(f"{package.__name__}.config")
    model = models.build("qwen3_5", **sizes)
    weights = as_hugging_face(random_head(model), fused=True)
    mx.save_safetensors(tmp_path / "mtp.safetensors", weights)
    rope = {"type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100000}
    text = models.config("qwen3_5", **sizes) | {"model_type": "qwen3_5_moe" if sizes else "qwen3_5"}
    text["rope_parameters"] = rope | {"partial_rotary_factor": 0.25}
    theirs = package.Model(configs.Qwen3_5MTPConfig.from_dict({"text_config": text}))
    theirs.load_weights(list(theirs.sanitize(dict(weights)).items()))
    hidden = model.model(TOKENS[:, :-1])
    expected = theirs.training_logits(TOKENS[:, 1:], hidden, mx.ones((1, 20)), model)
    assert relative_rms(logits_of(mk.lm.load_mtp(tmp_path, model), model), expected) < 1e-5


def test_the_head_is_quantized_like_its_target_unless_it_is_stored_so(tmp_path):
    model = models.build("qwen3_5", **MOE)
    head = random_head(model)
    write(tmp_path, "own file", head)
    model.set_dtype(mx.bfloat16)

    def layout(path, layer):
        bits = 8 if path.endswith(("mlp.gate", "q_proj")) else 4
        return hasattr(layer, "to_quantized") and {"group_size": 32, "bits": bits}

    nn.quantize(model, class_predicate=layout)
    loaded = mk.lm.load_mtp(tmp_path / "mtp.safetensors", model)
    mlp = loaded.layers[0].mlp
    assert [x.bits for x in (loaded.fc, mlp.gate, mlp.switch_mlp.up_proj)] == [8, 8, 4]
    assert loaded.fc.scales.dtype == loaded.norm.weight.dtype == mx.bfloat16
    write(tmp_path, "converted", loaded)
    again = mk.lm.load_mtp(tmp_path, models.build("qwen3_5", **MOE))
    assert mx.array_equal(again.layers[0].mlp.gate.weight, mlp.gate.weight)


def test_what_is_refused(tmp_path):
    model, folder = models.build("qwen3_5"), models.save("qwen3_5", tmp_path / "model")
    with pytest.raises(ValueError, match=r"holds no MTP head.*take it from the original"):
        mk.lm.load_mtp(folder, model)
    with pytest.raises(ValueError, match="is no folder, file or Hugging Face name"):
        mk.lm.load_mtp(tmp_path / "absent", model)
    write(folder, "own file", random_head(model))
    with pytest.raises(ValueError, match="does not fit this model"):
        mk.lm.load_mtp(folder, models.build("qwen3_5", hidden_size=64))
    with pytest.raises(ValueError, match="have an MTP head, not mamba"):
        mk.lm.load_mtp(folder, models.build("mamba"))
    (folder / "mtp.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"mtp\.safetensors cannot be read"):
        mk.lm.load_mtp(folder, model)


def test_of_a_model_on_the_hub_only_the_heads_shards_are_fetched(tmp_path, monkeypatch):
    model, asked = models.build("qwen3_5"), []
    write(tmp_path, "shards", random_head(model))
    listed = {"mtp.fc.weight": "model-1.safetensors", "lm_head.weight": "model-3.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))

    def download(name, revision, allow_patterns):
        asked.extend([name, revision, *allow_patterns])
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    mk.lm.load_mtp("Qwen/Some-Model", model, revision="v2")
    assert {"Qwen/Some-Model", "v2", "model-1.safetensors"} <= set(asked)
    assert "model-3.safetensors" not in asked


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_offline_a_name_that_is_not_cached_is_explained(offline_cache):
    with pytest.raises(ValueError, match=r"\[load_mtp\] some/model is no local folder, and the"):
        mk.lm.load_mtp("some/model", models.build("qwen3_5"))


@pytest.mark.parametrize("has_index", [True, False])
def test_offline_the_files_that_mlx_lm_has_cached_are_enough(offline_cache, has_index):
    """The repository also has a copy of the head in a file that mlx-lm does not download."""
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    model, commit, repo = models.build("qwen3_5"), "a" * 40, offline_cache / "models--some--model"
    head, snapshot = random_head(model), repo / "snapshots" / commit
    snapshot.mkdir(parents=True)
    mx.save_safetensors(snapshot / "model.safetensors", weights := as_hugging_face(head))
    if has_index:
        index = {"weight_map": dict.fromkeys(weights, "model.safetensors")}
        (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    names = [*(file.name for file in snapshot.iterdir()), "mtp.safetensors"]
    entry = trees.TreeCacheEntry(size=1, blob_id=commit)
    trees.write_tree_cache(str(repo), commit, dict.fromkeys(names, entry))
    loaded = mk.lm.load_mtp("some/model", model, revision=commit)
    assert relative_rms(logits_of(loaded, model), logits_of(head, model)) < 1e-5


@pytest.mark.parametrize("window", [16, 1])
def test_each_draft_is_what_the_head_gives_on_the_whole_text(monkeypatch, window):
    """So its cache and its hidden states stay in step through rejections and replays."""
    model, proposed, propose = models.build("qwen3_5"), [], drafters.PredictionHead.propose
    head, said = random_head(model), TEXT[:300]

    def noting(self, count, vocabulary):
        proposed.append((list(said), propose(self, count, vocabulary)))
        return expected[0][len(said) - 300 :][:1] + proposed[-1][1][1:]

    monkeypatch.setattr(drafters.PredictionHead, "propose", noting)
    with mk.patch(rollback_window=window):
        expected, options = plain(model, said, 14), {"num_draft_tokens": 3, "max_tokens": 14}
        for token, _, _ in mk.lm.speculate(
            said, model, draft=head, prefill_step_size=70, **options
        ):
            said.append(token)
        assert said[300:] == expected[0]
        for tokens, drafts in proposed:
            x = mx.array([tokens])
            hidden = head(model, x[:, 1:], model.model(x[:, :-1]))
            assert drafts[0] == head.logits(model, hidden)[0, -1].argmax()
    assert len(proposed) > 4


@pytest.mark.full
def test_a_head_that_is_trained_with_its_model_has_most_drafts_accepted(patch):
    model = models.build("qwen3_5", hidden_size=64, intermediate_size=192)
    rate = mlx.optimizers.cosine_decay(1e-2, 900)
    both, random = nn.Sequential(model, MtpHead(model)), np.random.default_rng(0)
    head, optimizer, text = both.layers[1], mlx.optimizers.Adam(rate), np.array(TEXT[:20000])

    def loss(x):
        hidden = model.model(x[:, :-2])
        own, ahead = head.logits(model, hidden), head.logits(model, head(model, x[:, 1:-1], hidden))
        entropy = nn.losses.cross_entropy
        return entropy(own, x[:, 1:-1]).mean() + entropy(ahead, x[:, 2:]).mean()

    both.train()
    for _ in range(900):
        rows = mx.array(text[random.integers(0, len(text) - 66, (8, 1)) + np.arange(66)])
        optimizer.update(both, nn.value_and_grad(both, loss)(rows)[1])
        mx.eval(both.parameters())
    both.eval()
    shares = {}
    for drafts in (1, 2, None):  # it was trained to guess one token, and not from its own guess
        with mk.patch() as counting:
            for start in range(21000, 29000, 1000):
                prompt, options = TEXT[start : start + 30], {"num_draft_tokens": drafts}
                steps = list(mk.lm.speculate(prompt, model, draft=head, max_tokens=30, **options))
                assert_same(steps, plain(model, prompt, 30), atol=1e-3)
            shares[drafts] = re.findall(r"accepted \((\d+)%\)", str(counting))
    print(shares)
    assert int(shares[1][0]) > 50
