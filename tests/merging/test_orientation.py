"""Square weights, which fit either way round, and gpt-oss in the forms that it comes in."""

import json
import shutil
import types

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_adapters, load_model

import mlxkernels as mk
from tests.merging.adapters import assert_refused, edit_json
from tests.support.oracle import relative_rms

torch, peft = map(pytest.importorskip, ("torch", "peft"))
from tests.merging import architectures, sweep  # noqa: E402
from tests.support.peft_models import trained  # noqa: E402

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = np.arange(12)[None]
DOWN = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
BOTH = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def saved(folder, model_type, width=32, tied=False):
    torch.manual_seed(0)
    model = architectures.build(model_type, width, tied)
    architectures.save_as_published(model, folder / "base")
    return model


def paths(folder):
    names = ("base", "adapter", "out")
    return types.SimpleNamespace(root=folder, **{name: folder / name for name in names})


def merge(folder, base="base", **options):
    return mk.merge_adapter(folder / base, folder / "adapter", folder / "out", **options)


def assert_equal_to_peft(folder, model):
    expected = model.merge_and_unload().state_dict()
    assert not sweep.differences(sweep.read("transformers", folder / "out"), expected)


def gpt_oss_in_mxfp4(folder):
    """Saves it as it was published. Returns transformers' model, with the same rounded experts."""
    model = saved(folder, "gpt_oss").eval()
    weights = {name: mx.array(x.numpy()) for name, x in model.state_dict().items()}
    for name, x in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            packed, scales = mx.quantize(weights.pop(name).swapaxes(1, 2), mode="mxfp4")
            weights[f"{name}_blocks"] = packed.view(mx.uint8).reshape(*scales.shape, 16)
            weights[f"{name}_scales"] = scales
            rounded = mx.dequantize(packed, scales, mode="mxfp4", dtype=mx.float32)
            x.copy_(torch.tensor(np.array(rounded)).mT)
    mx.save_safetensors(folder / "base" / "model.safetensors", weights)
    config = json.loads((folder / "base" / "config.json").read_text())
    edit_json(
        folder / "base" / "config.json",
        quantization_config={"quant_method": "mxfp4"},
        rope_scaling=config["rope_parameters"],
        rope_theta=config["rope_parameters"]["rope_theta"],
    )
    return model


def convert(folder):
    model, config = load_model(folder / "base")
    (folder / "converted").mkdir()
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(folder / "converted" / "model.safetensors", weights, {"format": "mlx"})
    (folder / "converted" / "config.json").write_text(json.dumps(config))


def error_in_mlx_lm(folder, model):
    """The distance from PEFT's logits, as a share of the change that the adapter makes."""
    with torch.no_grad():
        expected = model(torch.tensor(TOKENS)).logits.numpy()
    before, got = (np.array(load_model(folder / x)[0](mx.array(TOKENS))) for x in ("base", "out"))
    return relative_rms(got, expected) / relative_rms(before, expected)


@pytest.mark.parametrize("options", [DOWN, BOTH], ids=["down", "both"])
def test_square_experts_of_gpt_oss_in_mlx_lm_s_layout(tmp_path, options):
    model = trained(gpt_oss_in_mxfp4(tmp_path), tmp_path, options)
    convert(tmp_path)
    report = merge(tmp_path, "converted")
    assert error_in_mlx_lm(tmp_path, model) < 0.05
    assert report.libraries == ("mlx-lm",)
    assert "transformers will not load the result" in str(report)


def test_mxfp4_that_the_adapter_leaves_alone_stays_packed(tmp_path):
    model = trained(gpt_oss_in_mxfp4(tmp_path), tmp_path, {"target_modules": ["q_proj"]}, size=0.5)
    assert merge(tmp_path).libraries == ("transformers", "mlx-lm")
    assert error_in_mlx_lm(tmp_path, model) < 0.05
    before, after = (mx.load(tmp_path / x / "model.safetensors") for x in ("base", "out"))
    assert all(mx.array_equal(x, after[name]) for name, x in before.items() if "q_proj" not in name)


def test_mxfp4_that_the_adapter_changes(tmp_path):
    model = trained(gpt_oss_in_mxfp4(tmp_path), tmp_path, BOTH, size=0.2)
    assert merge(tmp_path, requantize=True).survived == pytest.approx(1, abs=0.1)
    assert error_in_mlx_lm(tmp_path, model) < 0.4
    assert merge(tmp_path, force=True).libraries == ("transformers",)
    assert sweep.read("mlx-lm", tmp_path / "out") is None
    got = sweep.read("transformers", tmp_path / "out")
    for name, x in model.merge_and_unload().state_dict().items():
        assert relative_rms(got[name], x) < 4e-3, name  # the experts are now bfloat16


def test_mlx_lm_s_adapter_on_gpt_oss_as_published(tmp_path):
    gpt_oss_in_mxfp4(tmp_path)
    shutil.copytree(tmp_path / "base", tmp_path / "published")
    sweep.prepare_mlx_adapter(tmp_path)
    mk.merge_adapter(tmp_path / "base", tmp_path / "mlx", tmp_path / "out")
    merged = architectures.auto_class("gpt_oss").from_pretrained(tmp_path / "out")
    before, _ = load_model(tmp_path / "base")
    adapted = load_adapters(load_model(tmp_path / "base")[0], tmp_path / "mlx")
    old, expected = (np.array(model(mx.array(TOKENS))) for model in (before, adapted))
    got = merged(torch.tensor(TOKENS)).logits.detach()
    assert relative_rms(got, expected) < 0.05 * relative_rms(old, expected)


@pytest.mark.parametrize("model_type", ["mixtral", "llama4"])
@pytest.mark.parametrize("version", ["0.18.1", None])
def test_square_experts_from_an_older_peft(tmp_path, model_type, version):
    """It added the transpose of B A. Today's does too, for a module that says it is transposed."""
    model = saved(tmp_path, model_type)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.is_transposed = True
    model = trained(model, tmp_path, BOTH | {"target_parameters": ["experts.down_proj"]})
    edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version=version)
    merge(tmp_path)
    assert_equal_to_peft(tmp_path, model)


def test_an_oblong_weight_tells_when_the_version_does_not(tmp_path):
    model = saved(tmp_path, "gpt_oss")
    for options in (DOWN, BOTH):
        adapted = trained(model, tmp_path, options)
        edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version="UNKNOWN")
        if options is DOWN:
            assert_refused(paths(tmp_path), "is square.*Set it to the version")
            adapted.unload()
    merge(tmp_path)
    assert_equal_to_peft(tmp_path, adapted)


def test_square_experts_that_the_libraries_read_differently(tmp_path):
    trained(saved(tmp_path, "qwen3_vl_moe"), tmp_path, DOWN)
    assert_refused(paths(tmp_path), "is square.*merge_and_unload")


@pytest.mark.parametrize(
    ("model_type", "module", "flag"), [("gpt2", "attn.c_proj", False), ("llama", "q_proj", True)]
)
def test_the_module_s_kind_counts_and_not_fan_in_fan_out(tmp_path, model_type, module, flag):
    model = trained(saved(tmp_path, model_type), tmp_path, {"target_modules": [module]})
    edit_json(tmp_path / "adapter" / "adapter_config.json", fan_in_fan_out=flag)
    merge(tmp_path)
    assert_equal_to_peft(tmp_path, model)
    if flag:
        edit_json(tmp_path / "base" / "config.json", auto_map={"AutoModel": "own.Model"})
        assert_refused(paths(tmp_path), "is square and the model has its own code", force=True)


def test_a_conv1d_that_was_saved_whole_into_mlx_lm_s_layout(tmp_path):
    options = {"target_modules": ["c_attn"], "modules_to_save": ["attn.c_proj"]}
    model = trained(saved(tmp_path, "gpt2", tied=True), tmp_path, options)
    edit_json(tmp_path / "base" / "config.json", n_ctx=32)
    convert(tmp_path)
    merge(tmp_path, "converted")
    assert error_in_mlx_lm(tmp_path, model) < 0.01
