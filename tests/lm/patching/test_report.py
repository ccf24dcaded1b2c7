"""`patch.report` and the line that a command prints, against the kernels that really run."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear

import mlxkernels as mk
from mlxkernels.cli import main
from tests.support import models


def verdicts(text):
    """Each kind of layer, and whose it is."""
    lines = [line for line in text.splitlines() if not line.startswith((" ", "Its step: "))]
    heads = [line.partition(", since ")[0] for line in lines]
    return dict(head.split(": ") for head in heads)


def kernels_that_run(model, calls, ops):
    calls.clear()
    cache = make_prompt_cache(model)
    for T in (100, 1):
        model(mx.zeros((1, T), mx.int32), cache=cache)
    return {f"{call.op} on {call.backend}/{call.variant}" for call in calls if call.op in ops}


def test_it_names_the_kernels_that_run_on_a_cpu(patch, calls):
    model = models.build("qwen3_5")
    nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith("up_proj"))
    text = patch.report(model)
    assert verdicts(text) == {
        "GatedDeltaNet x 1": "ours",
        "Qwen3NextAttention x 1": "ours",
        "Linear x 14": "ours",
        "QuantizedLinear (4 bits) x 2": "ours",
        "RMSNorm x 7": "ours",
    }
    kernels = kernels_that_run(model, calls, ["gated_delta_update", "delta_layer", "attention"])
    assert len(kernels) == 3
    assert text.endswith("Its step: recorded")
    assert all(kernel in text for kernel in kernels)


def test_it_names_the_kernels_that_run_on_metal(gpu, calls):
    model = models.build("mamba2")
    with mk.patch() as patch:
        text = patch.report(model)
        kernels = kernels_that_run(model, calls, ["mamba2_layer"])
    assert kernels
    assert all(kernel in text for kernel in kernels)
    assert "Linear x 5: stock, since MLX has good kernels for it on a GPU" in text


def test_it_says_why_a_layer_is_stock():
    model = models.build("kimi_linear")
    with mk.patch() as patch:
        assert "MultiLinear x 2: stock, since the patch has no kernel" in patch.report(model)
    with mk.patch(dense=False) as patch:
        assert "Linear x 15: stock, since the patch has dense=False" in patch.report(model)
    assert set(verdicts(patch.report(model)).values()) == {"stock"}
    assert "KimiDeltaAttention x 1: stock, since no patch is live" in patch.report(model)


def test_it_takes_any_module_and_nothing_else(patch):
    text = patch.report(nn.Sequential(mk.nn.Mamba(32), nn.LayerNorm(32)))
    assert verdicts(text) == {"Mamba x 1": "ours", "Linear x 4": "ours", "LayerNorm x 1": "ours"}
    assert "selective_scan on jax/native" in text
    layers = nn.Sequential(mk.nn.KimiDeltaAttention(32, 1, head_dim=32), mk.nn.Attention(32, 2))
    layers.layers[0].o_proj = LoRALinear.from_base(layers.layers[0].o_proj)
    text = patch.report(layers)
    assert verdicts(text).items() > {("KimiDeltaAttention x 1", "ours"), ("Attention x 1", "ours")}
    assert "in decoding, delta_layer_apart on jax/native" in text
    with pytest.raises(TypeError, match=r"model is a tuple; expected an mlx\.nn\.Module"):
        patch.report((models.build("mamba"), "a tokenizer"))


def test_the_commands_say_what_runs(tmp_path, capsys):
    folder = str(models.save("lfm2", tmp_path / "model"))
    assert main(["lm", "generate", "--model", folder, "--prompt", "Hello", "-m", "2"]) == 0
    printed = capsys.readouterr()
    assert "mlxkernels" not in printed.out
    (line,) = printed.err.splitlines()
    assert line.startswith("[mlxkernels] ours (C++): ShortConv x 1, Attention x 1, ")


@pytest.mark.libraries
def test_doctor_explains_a_model_that_does_not_load(tmp_path, capsys):
    assert main(["doctor", "--model", str(tmp_path)]) == 2
    assert f"mlx-lm does not load {tmp_path}" in capsys.readouterr().err
