"""Vision models: towers as mlx-vlm converts them, and resized vocabularies."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlxkernels as mk
from tests.merging.adapters import edit_json
from tests.support.peft_models import SMALL, TIED, Vision, assert_as_trained, merge, saved, trained
from tests.support.tokenizer_files import save_tokenizer

torch = pytest.importorskip("torch")
from tests.merging import architectures, sweep  # noqa: E402

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning")]


def in_mlx_vlm(folder):
    """It reads the keys of published configs, some of which transformers has since renamed."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"].startswith("qwen"):
        tower = config["vision_config"] | {"model_type": config["model_type"]}
        rope = {"type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        rope["partial_rotary_factor"] = 1.0
        text = config["text_config"] | {"rope_theta": 1e4, "rope_parameters": rope}
        flat = text | {"model_type": "qwen2_vl"} if config["model_type"] == "qwen2_vl" else {}
        edit_json(folder / "config.json", vision_config=tower, text_config=text, **flat)
    return pytest.importorskip("mlx_vlm.utils").load_model(folder)


def weights_of(model):
    return dict(tree_flatten(model.parameters()))


def save_converted(model, source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    mx.save_safetensors(folder / "model.safetensors", weights_of(model), {"format": "mlx"})


def adapt_every_layer(folder, model_type):
    """Saves the base, an adapter on the tower and on the text model, and PEFT's merge of them."""
    torch.manual_seed(0)
    model = architectures.build(model_type, width=32, tied=False)
    architectures.save_as_published(model, folder / "published")
    kinds = torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d
    targets = [name for name, module in model.named_modules() if type(module) in kinds]
    model = trained(model, folder, {"target_modules": targets})
    architectures.save_as_published(model.merge_and_unload(), folder / "expected")


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen2_vl", "qwen3_vl", "mllama"])
def test_a_tower_as_mlx_vlm_converts_it(tmp_path, model_type):
    adapt_every_layer(tmp_path, model_type)
    save_converted(in_mlx_vlm(tmp_path / "published"), tmp_path / "published", tmp_path / "base")
    got, expected = (in_mlx_vlm(x) for x in (merge(tmp_path).folder, tmp_path / "expected"))
    assert not sweep.differences(weights_of(got), weights_of(expected))


def test_a_quantized_base_that_only_mlx_vlm_loads(tmp_path):
    adapt_every_layer(tmp_path, "idefics3")
    published, scheme = tmp_path / "published", {"group_size": 32, "bits": 8}
    model = in_mlx_vlm(published)
    nn.quantize(model.language_model, **scheme)
    save_converted(model, published, tmp_path / "base")
    edit_json(tmp_path / "base" / "config.json", quantization=scheme)
    got, expected = (in_mlx_vlm(x) for x in (merge(tmp_path).folder, tmp_path / "expected"))
    for name, x in weights_of(expected).items():
        assert mx.allclose(weights_of(got)[name], x, atol=3e-3), name


def grown_gemma_3(folder):
    """As in the published configs, the size of the vocabulary is left to its default."""
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    text = SMALL | TIED | {"head_dim": 16}
    sizes = {"text_config": text, "vision_config": tower | {"num_attention_heads": 2}}
    model = saved(folder, Vision, "gemma3", **sizes)
    path = folder / "base" / "config.json"
    text = json.loads(path.read_text())["text_config"]
    del text["vocab_size"]
    edit_json(path, text_config=text)
    model.resize_token_embeddings(51, mean_resizing=False)
    return trained(model, folder, {"target_modules": ["q_proj"]})


def test_a_grown_vocabulary_that_the_adapter_holds(tmp_path):
    model = grown_gemma_3(tmp_path)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_as_trained(tmp_path, Vision, model)


def test_a_grown_vocabulary_that_peft_left_out(tmp_path):
    grown_gemma_3(tmp_path)
    words = ["?", *map(str, range(49))]
    save_tokenizer(tmp_path / "base", words)
    save_tokenizer(tmp_path / "adapter", words, pad_token="<pad>")
    with pytest.raises(mk.MergeError, match=r"no rows for 1 .*save_embedding_layers=True"):
        merge(tmp_path)


def grown_gemma_4(folder, options):
    text = SMALL | TIED | {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 50}
    model = saved(folder, Vision, "gemma4", text_config=text)
    model.resize_token_embeddings(57, mean_resizing=False)
    model = trained(model, folder, {"target_modules": ["q_proj"]} | options)
    model.save_pretrained(folder / "adapter", save_embedding_layers=True)
    return model


def test_gemma_4_s_second_embedding_grows_too(tmp_path):
    model = grown_gemma_4(tmp_path, {"modules_to_save": ["embed_tokens_per_layer"]})
    assert_as_trained(tmp_path, Vision, model)


def test_gemma_4_s_second_embedding_must_be_in_the_adapter(tmp_path):
    grown_gemma_4(tmp_path, {})
    with pytest.raises(mk.MergeError, match=r"embed_tokens_per_layer\.weight has 50"):
        merge(tmp_path)
