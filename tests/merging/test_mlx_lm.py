"""mlx-lm's adapters: the merged model against the base with the adapter loaded."""

import json
import re
import shutil
import sys

import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.cli import main
from mlxkernels.merging import arithmetic
from tests.merging.adapters import edit_json, logits, make_adapter, pair, quantize
from tests.support import models
from tests.support.oracle import relative_rms


def assert_merges(base, adapter, out):
    mk.merge_adapter(base, adapter, out)
    expected = logits(base, adapter)
    assert relative_rms(logits(out), expected) < 2e-5
    assert relative_rms(logits(base), expected) > 1e-2


@pytest.mark.parametrize("name", models.CONFIGS)
def test_lora_on_every_family(tmp_path, name):
    assert_merges(*pair(tmp_path, name), tmp_path / "out")


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
@pytest.mark.parametrize("tied", [False, True])
def test_each_kind_with_the_embedding(tmp_path, kind, tied):
    base = models.save("qwen3_5", tmp_path / "base", tie_word_embeddings=tied, vocab_size=256)
    keys = [
        "language_model.model.embed_tokens",
        "language_model.lm_head",
        "mlp.up_proj",
        "linear_attn.out_proj",
    ]
    assert_merges(base, make_adapter(base, tmp_path / "adapter", kind, keys=keys), tmp_path / "out")


@pytest.mark.parametrize("library", ["mlx", "jax"])
def test_on_either_library_s_device(tmp_path, monkeypatch, library):
    monkeypatch.setattr(arithmetic, "library", lambda: library)
    monkeypatch.setattr(arithmetic, "_GPU_SLAB", 2048)
    assert_merges(*pair(tmp_path, kind="dora", keys=["linear_attn.in_proj_qkv"]), tmp_path / "out")


def rewrite(base, change):
    weights = change(mx.load(str(base / "model.safetensors")))
    mx.eval(weights)
    mx.save_safetensors(str(base / "model.safetensors"), weights)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3_5", "lora"),
        ("qwen3_5", "full"),
        ("qwen3_next", "lora"),
        ("falcon_h1", "lora"),
        ("kimi_k3", "lora"),
    ],
)
def test_a_base_in_hugging_face_s_layout(tmp_path, name, kind):
    def unconverted(weights):
        result = {}
        for key, x in weights.items():
            key = (
                key.replace("language_model.model", "model.language_model")
                if name == "qwen3_5"
                else key
            )
            if "switch_mlp" in key and name == "qwen3_next":
                result |= {key.replace("switch_mlp", f"experts.{e}"): x[e] for e in range(len(x))}
            elif "qkv_proj" in key:
                result |= {
                    key.replace("qkv", p): part for p, part in zip("qkv", x.split(3), strict=True)
                }
            else:
                result[key] = x.swapaxes(1, 2) if "conv1d.weight" in key else x
        return result

    multipliers = {"ssm_multipliers": [0.3, 0.4, 0.5, 0.6, 0.7], "mlp_multipliers": [0.5, 2.0]}
    multipliers |= {
        f"{x}_multiplier": 0.8 for x in ("ssm_in", "ssm_out", "attention_in", "attention_out")
    }
    base = models.save(name, tmp_path / "base", **multipliers)
    rewrite(base, unconverted)
    assert_merges(base, make_adapter(base, tmp_path / "adapter", kind), tmp_path / "out")


@pytest.mark.parametrize(
    "scheme", [{"bits": 4}, {"bits": 6}, {"bits": 4, "mode": "mxfp4"}], ids=str
)
def test_a_quantized_base_is_dequantized(tmp_path, scheme):
    base = models.save("qwen3_next", tmp_path / "base")
    quantize(base, group_size=32, **scheme)
    adapter = make_adapter(base, tmp_path / "adapter")
    mk.merge_adapter(base, adapter, tmp_path / "out")
    assert "quantization" not in (tmp_path / "out" / "config.json").read_text()
    limit = 5e-2 if "mode" in scheme else 1e-4  # that mode is bfloat16
    assert relative_rms(logits(tmp_path / "out"), logits(base, adapter)) < limit


@pytest.mark.parametrize("bits", [8, 6], ids=["same-shapes", "other-shapes"])
def test_layers_that_differ_from_the_config_s_default_without_an_entry(tmp_path, bits):
    base = models.save("qwen3_5", tmp_path / "base")
    quantize(base, group_size=32, bits=bits)
    edit_json(base / "config.json", quantization={"group_size": 64, "bits": 4})
    adapter = make_adapter(base, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", lora_alpha=16)  # mlx-lm ignores it
    mk.merge_adapter(base, adapter, tmp_path / "out")
    assert relative_rms(logits(tmp_path / "out"), logits(base, adapter)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "mixtral"])
def test_such_layers_under_names_that_mlx_lm_changes_as_it_loads(tmp_path, name):
    def renamed(weights):
        result = {}
        for key, x in weights.items():
            key = key.replace("language_model.model", "model.language_model")
            if "switch_mlp" in key:
                key = key.replace("gate_proj", "w1").replace("down_proj", "w2")
                key = key.replace("up_proj", "w3")
                result |= {key.replace("switch_mlp", f"experts.{e}"): x[e] for e in range(len(x))}
            else:
                result[key] = x
        return result

    base = models.save(name, tmp_path / "base")
    quantize(base, group_size=32, bits=8)
    edit_json(base / "config.json", quantization={"group_size": 64, "bits": 4})
    rewrite(base, renamed)
    adapter = make_adapter(base, tmp_path / "adapter")
    mk.merge_adapter(base, adapter, tmp_path / "out")
    assert relative_rms(logits(tmp_path / "out"), logits(base, adapter)) < 1e-4


@pytest.mark.parametrize("cause", ["no library", "an unknown architecture", "its own code"])
def test_such_layers_are_not_guessed(tmp_path, monkeypatch, cause):
    base = models.save("qwen3_5", tmp_path / "base")
    quantize(base, group_size=32, bits=8)
    keys = ["mlp.up_proj"]
    entries = {
        f"language_model.model.layers.{i}.{keys[0]}": {"group_size": 32, "bits": 8} for i in (0, 1)
    }
    edit_json(base / "config.json", quantization={"group_size": 64, "bits": 4} | entries)
    adapter = make_adapter(base, tmp_path / "adapter", keys=keys)
    config, out = (base / "config.json").read_text(), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mlx_vlm.utils", None)
        if cause == "no library":
            patch.setitem(sys.modules, "mlx_lm.utils", None)
        elif cause == "its own code":
            edit_json(base / "config.json", model_file="model.py")
        else:
            edit_json(base / "config.json", model_type="unheard_of")
        with pytest.raises(mk.MergeError, match=r"quantization is uncertain.*--requantize"):
            mk.merge_adapter(base, adapter, out)
        mk.merge_adapter(base, adapter, out, requantize=True)
    for folder in (base, out):
        (folder / "config.json").write_text(config)
    expected = logits(base, adapter)
    assert relative_rms(logits(out), expected) < 0.1 * relative_rms(logits(base), expected)


def test_a_quantized_file_beside_the_shards_is_kept(tmp_path):
    base = models.save("qwen3_5", tmp_path / "base")
    quantize(base, group_size=32, bits=4)
    names = "mtp.fc.weight", "mtp.fc.scales", "mtp.fc.biases"
    head = dict(zip(names, mx.quantize(mx.random.normal((32, 64))), strict=True))
    mx.save_safetensors(base / "mtp.safetensors", head)
    out = mk.merge_adapter(base, make_adapter(base, tmp_path / "adapter"), tmp_path / "out").folder
    assert (out / "mtp.safetensors").read_bytes() == (base / "mtp.safetensors").read_bytes()


def test_a_base_that_names_only_its_method(tmp_path):
    base = models.save("qwen3_5", tmp_path / "base")
    quantize(base, group_size=32, bits=4, mode="mxfp4")
    older = {"quantization": None, "quantization_config": {"quant_method": "mxfp4"}}
    edit_json(base / "config.json", **older)
    adapter = make_adapter(base, tmp_path / "adapter")
    mk.merge_adapter(base, adapter, tmp_path / "out")
    assert relative_rms(logits(tmp_path / "out"), logits(base, adapter)) < 5e-2


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gemma3_text", "lm_head"),
        ("gemma3_text", "model.embed_tokens"),
        ("nemotron_h", "backbone.embeddings"),
    ],
)
def test_a_stored_head_unties_some_families_whatever_the_config_says(tmp_path, name, module):
    base = models.save(name, tmp_path / "base", tie_word_embeddings=True)
    if name == "gemma3_text":
        rewrite(base, lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"]})
    assert_merges(base, make_adapter(base, tmp_path / "adapter", keys=[module]), tmp_path / "out")


@pytest.mark.parametrize("stores_a_head", [False, True])
def test_an_adapter_on_the_head_of_an_untied_copy_of_the_base(tmp_path, stores_a_head):
    base = models.save("qwen3_next", tmp_path / "base", tie_word_embeddings=True)
    untied = shutil.copytree(base, tmp_path / "untied")
    edit_json(untied / "config.json", tie_word_embeddings=False)
    for folder in [untied, base] if stores_a_head else [untied]:
        rewrite(folder, lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"]})
    adapter = make_adapter(untied, tmp_path / "adapter", keys=["lm_head", "model.embed_tokens"])
    mk.merge_adapter(base, adapter, tmp_path / "out")
    assert relative_rms(logits(tmp_path / "out"), logits(untied, adapter)) < 2e-5


@pytest.mark.parametrize(("size", "least", "most"), [(0.01, 0.0, 0.6), (0.2, 0.95, 1.05)])
def test_requantizing_reports_what_survived(tmp_path, capsys, size, least, most):
    base = models.save("qwen3_5", tmp_path / "base")
    quantize(base, group_size=32, bits=4)
    adapter = make_adapter(base, tmp_path / "adapter", size=size, scale=0.5, keys=["mlp.up_proj"])
    out = tmp_path / "out"
    assert main(["merge", str(base), str(adapter), str(out), "--requantize"]) == 0
    reported = int(re.search(r"(\d+)% of the update survived", capsys.readouterr().out)[1]) / 100

    old, new = (mx.load(str(folder / "model.safetensors")) for folder in (base, out))
    factors, exact, stored = mx.load(str(adapter / "adapters.safetensors")), [], []
    for module in {key.rpartition(".")[0] for key in factors}:
        exact.append(0.5 * (factors[f"{module}.lora_a"] @ factors[f"{module}.lora_b"]).T)
        before, after = (
            mx.dequantize(*(w[f"{module}.{x}"] for x in ("weight", "scales", "biases")), 32, 4)
            for w in (old, new)
        )
        stored.append(after - before)
    assert reported == pytest.approx(np.vdot(stored, exact) / np.vdot(exact, exact), abs=0.01)
    assert least < reported < most
    assert all(mx.array_equal(x, new[key]) for key, x in old.items() if "up_proj" not in key)
    assert json.loads((out / "config.json").read_text())["quantization"]["bits"] == 4
    assert np.isfinite(logits(out)).all()
