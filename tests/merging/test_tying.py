"""Tied weights outside the plain Llama: vision models, Mamba, T5, BART, Whisper and BERT."""

import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

import mlxkernels as mk
from tests.merging.adapters import edit_json
from tests.support.oracle import relative_rms
from tests.support.peft_models import (
    ASKS_FOR_TYING,
    SMALL,
    TIED,
    TOKENS,
    Auto,
    Translator,
    Vision,
    adapted,
    assert_as_trained,
    merge,
    saved,
    trained,
)

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
TRANSLATORS = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
}


def translator(folder, layout):
    """A base that stores the shared embedding in one of the ways that published ones do."""
    family, _, variant = layout.partition(" ")
    saved(folder, Translator, family, vocab_size=50, **TRANSLATORS[family])
    path, prefix = folder / "base" / "model.safetensors", "model." if family == "bart" else ""
    weights = safetensors.load_file(path)
    shared = weights[f"{prefix}shared.weight"]
    if "copies" in variant:
        for name in (f"{prefix}encoder.embed_tokens", f"{prefix}decoder.embed_tokens", "lm_head"):
            weights[f"{name}.weight"] = shared.clone()
    if "own head" in variant:
        weights["lm_head.weight"] = torch.randn_like(shared)
        edit_json(folder / "base" / "config.json", tie_word_embeddings=False)
    if "decoder" in variant:
        weights["model.decoder.embed_tokens.weight"] = weights.pop("model.shared.weight")
    safetensors.save_file(weights, path, {"format": "pt"})
    return Translator.from_pretrained(folder / "base")


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_a_vision_model_is_tied_by_its_outer_config(tmp_path, option, module):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes = {"text_config": dict(SMALL), "vision_config": tower | {"num_attention_heads": 2}}
    model = saved(tmp_path, Vision, "mistral3", **sizes)
    options = {"target_modules": ["q_proj"], option: [module]}
    assert_as_trained(tmp_path, Vision, trained(model, tmp_path, options))


def test_mlx_lm_does_not_load_an_untied_gemma_4(tmp_path):
    text = SMALL | TIED | {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 50}
    model = saved(tmp_path, Vision, "gemma4", text_config=text)
    edit_json(tmp_path / "base" / "config.json", vocab_size=50)
    trained(model, tmp_path, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]})
    report = merge(tmp_path)
    with pytest.raises(ValueError, match="lm_head"):
        load_model(report.folder)
    assert report.libraries == ("transformers",)


def test_mlx_lm_loads_an_untied_model_whose_text_config_does_not_mention_tying(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    sizes = {"text_config": SMALL | {"rope_parameters": rope}, "vision_config": tower}
    model = saved(tmp_path, Vision, "qwen2_5_vl", **sizes | TIED)
    path = tmp_path / "base" / "config.json"
    text = json.loads(path.read_text())["text_config"]
    text.pop("tie_word_embeddings", None)
    edit_json(path, text_config=text)
    model = trained(model, tmp_path, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]})
    head = load_model(merge(tmp_path).folder)[0].language_model.lm_head.weight
    assert relative_rms(head, model.merge_and_unload().lm_head.weight.detach()) < 1e-6


@pytest.mark.parametrize("modules", [["embeddings"], ["embeddings", "lm_head"]], ids=str)
def test_peft_grants_a_request_for_tying_only_by_certain_names(tmp_path, modules):
    options = {"target_modules": ["in_proj"], "modules_to_save": modules}
    model = adapted(tmp_path, "mamba", TIED, options | {"ensure_weight_tying": True})
    assert_as_trained(tmp_path, Auto, model)


def test_an_untied_head_gets_its_architecture_s_name(tmp_path):
    auto = transformers.AutoModelForSpeechSeq2Seq
    sizes = TRANSLATORS["bart"] | {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"vocab_size": 50, "pad_token_id": 0, "num_mel_bins": 4, "max_source_positions": 5}
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
    model = trained(saved(tmp_path, auto, "whisper", **sizes), tmp_path, options)
    sound = torch.randn(1, 4, 10)
    assert_as_trained(tmp_path, auto, model, input_features=sound, decoder_input_ids=TOKENS)


@pytest.mark.parametrize("module", ["word_embeddings", "cls.predictions.decoder"])
@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_a_head_whose_name_or_bias_is_unknown_is_not_untied(tmp_path, option, module):
    model = saved(tmp_path, transformers.AutoModelForMaskedLM, "bert", **SMALL | TIED)
    trained(model, tmp_path, {"target_modules": ["query"], option: [module]})
    with pytest.raises(mk.MergeError, match="cannot write an untied head"):
        merge(tmp_path)


@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_a_classifier_gains_no_head(tmp_path, option):
    auto = transformers.AutoModelForSequenceClassification
    options = {"target_modules": ["query"], option: ["word_embeddings"]}
    model = trained(saved(tmp_path, auto, "bert", **SMALL | TIED), tmp_path, options)
    assert_as_trained(tmp_path, auto, model)
    assert "lm_head.weight" not in safetensors.load_file(tmp_path / "out" / "model.safetensors")


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        *((name, size) for name in TRANSLATORS for size in (44, 57)),
        ("t5 with copies and its own head", 57),
        ("bart under the decoder's name", 57),
    ],
)
def test_a_translator_with_a_resized_vocabulary(tmp_path, layout, size):
    model = translator(tmp_path, layout)
    model.resize_token_embeddings(size, mean_resizing=False)
    model = trained(model, tmp_path, {"target_modules": ["q", "q_proj"]})
    assert_as_trained(tmp_path, Translator, model, decoder_input_ids=TOKENS)


@pytest.mark.parametrize("module", ["shared", "lm_head"])
@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_a_translator_that_stores_every_copy_is_parted(tmp_path, option, module):
    options = {"target_modules": ["q_proj"], option: [module]}
    model = trained(translator(tmp_path, "bart with copies"), tmp_path, options)
    assert_as_trained(tmp_path, Translator, model, decoder_input_ids=TOKENS)


@pytest.mark.parametrize(
    ("layout", "options", "cause"),
    [
        ("t5", {"modules_to_save": ["shared"]}, "cannot untie them"),
        ("t5", {"modules_to_save": ["lm_head"]}, "cannot untie them"),
        ("t5", {"modules_to_save": ["shared"]} | ASKS_FOR_TYING, "cannot untie them"),
        ("t5", {"target_modules": ["embed_tokens"]} | ASKS_FOR_TYING, "cannot untie them"),
        ("t5", {"target_modules": ["lm_head"]}, "cannot untie them"),
        ("bart", {"target_modules": ["embed_tokens"]}, "cannot untie them"),
        ("t5 with its own head", {"modules_to_save": ["shared"]}, "cannot untie them"),
        ("t5 with its own head", {"trainable_token_indices": [4, 5]}, "changed both"),
        ("bart under the decoder's name", {"modules_to_save": ["lm_head"]}, "cannot untie them"),
    ],
)
def test_what_a_translator_s_one_weight_cannot_hold(tmp_path, layout, options, cause):
    trained(translator(tmp_path, layout), tmp_path, {"target_modules": ["q", "q_proj"]} | options)
    with pytest.raises(mk.MergeError, match=cause):
        merge(tmp_path)


def test_an_encoder_s_adapter_on_a_checkpoint_with_a_head(tmp_path):
    saved(tmp_path, transformers.AutoModelForPreTraining, "bert", **SMALL | TIED)
    model = transformers.AutoModel.from_pretrained(tmp_path / "base")
    model = trained(model, tmp_path, {"target_modules": ["query"]})
    assert_as_trained(tmp_path, transformers.AutoModel, model)


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_the_ends_of_a_tied_falcon_h1_keep_their_own_multipliers(tmp_path, option, module):
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
    sizes |= {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.5, "head_dim": 16}
    options = {"target_modules": ["q_proj"], option: [module]}
    adapted(tmp_path, "falcon_h1", sizes | TIED, options)
    # Hugging Face's layout has no multipliers folded in, so mlx-lm's own loading is the oracle.
    original = mk.merge_adapter(tmp_path / "base", tmp_path / "adapter", tmp_path / "original")
    weights = dict(tree_flatten(load_model(tmp_path / "base")[0].parameters()))
    for path in (tmp_path / "base").glob("model*"):
        path.unlink()
    mx.save_safetensors(tmp_path / "base" / "model.safetensors", weights, {"format": "mlx"})
    got, expected = (
        load_model(x.folder)[0](mx.array(TOKENS.numpy())) for x in (merge(tmp_path), original)
    )
    assert relative_rms(got, expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "is_declared", "options"),
    [
        ("llama", True, {"trainable_token_indices": [4, 5]}),
        ("gemma3_text", False, {"trainable_token_indices": [4, 5]}),
        ("gemma3_text", False, {"target_modules": ["lm_head"]}),
    ],
)
def test_a_tied_model_that_stores_a_head(tmp_path, family, is_declared, options):
    """The Llama's head differs although its config ties it, and the Gemma's is a tied copy."""
    embedding = saved(tmp_path, Auto, family, **SMALL | TIED).get_input_embeddings().weight.data
    path = tmp_path / "base" / "model.safetensors"
    head = torch.randn_like(embedding) if is_declared else embedding.clone()
    safetensors.save_file(safetensors.load_file(path) | {"lm_head.weight": head}, path)
    config = json.loads(path.with_name("config.json").read_text())
    if not is_declared:
        del config["tie_word_embeddings"]
    path.with_name("config.json").write_text(json.dumps(config))
    options = {"target_modules": ["q_proj"]} | options
    assert_as_trained(tmp_path, Auto, trained(Auto.from_pretrained(path.parent), tmp_path, options))


def test_an_untied_result_that_no_library_would_load(tmp_path):
    adapted(tmp_path, "gemma2", TIED | {"head_dim": 16}, {"target_modules": ["lm_head"]})
    base, quantized = tmp_path / "base", tmp_path / "quantized"
    model, config = load_model(base)
    model, config = quantize_model(model, config, group_size=32, bits=8)
    save_model(quantized, model)
    save_config(config, quantized / "config.json")
    with pytest.raises(mk.MergeError, match=r"no library would load.*without --requantize"):
        mk.merge_adapter(quantized, tmp_path / "adapter", tmp_path / "out", requantize=True)
