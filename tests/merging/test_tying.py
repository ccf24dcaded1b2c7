"""Tied weights outside the plain language model: vision models, T5, BART and BERT."""

import pytest
from mlx_lm.utils import load_model

import mlxkernels as mk
from tests.merging.adapters import edit_json
from tests.merging.test_peft import SMALL, TIED, adapted, trained
from tests.oracle import relative_rms

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
Vision, Translator = transformers.AutoModelForImageTextToText, transformers.AutoModelForSeq2SeqLM
TOKENS = torch.arange(3, 9)[None]
TRANSLATORS = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
}


def saved(folder, auto, model_type, **sizes):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    model.save_pretrained(folder / "base")
    return auto.from_pretrained(folder / "base")


def merge(folder):
    return mk.merge_adapter(folder / "base", folder / "adapter", folder / "out")


def assert_as_trained(folder, auto, model, **inputs):
    merged = auto.from_pretrained(merge(folder).folder)
    with torch.no_grad():
        got, expected = (m(input_ids=TOKENS, **inputs)[0] for m in (merged, model))
    assert relative_rms(got, expected) < 1e-5


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_vision_model_is_tied_by_its_outer_config(tmp_path, module):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes = {"text_config": dict(SMALL), "vision_config": tower | {"num_attention_heads": 2}}
    model = saved(tmp_path, Vision, "mistral3", **sizes)
    options = {"target_modules": ["q_proj"], "modules_to_save": [module]}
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


@pytest.mark.parametrize("size", [44, 57])
@pytest.mark.parametrize("name", TRANSLATORS)
def test_a_translator_with_a_resized_vocabulary(tmp_path, name, size):
    model = saved(tmp_path, Translator, name, vocab_size=50, **TRANSLATORS[name])
    model.resize_token_embeddings(size, mean_resizing=False)
    model = trained(model, tmp_path, {"target_modules": ["q", "q_proj"]})
    assert_as_trained(tmp_path, Translator, model, decoder_input_ids=TOKENS)


@pytest.mark.parametrize("module", ["shared", "lm_head"])
def test_a_translator_cannot_be_untied(tmp_path, module):
    model = saved(tmp_path, Translator, "t5", vocab_size=50, **TRANSLATORS["t5"])
    trained(model, tmp_path, {"target_modules": ["q"], "modules_to_save": [module]})
    with pytest.raises(mk.MergeError, match="cannot untie them"):
        merge(tmp_path)


def test_an_encoder_s_adapter_on_a_checkpoint_with_a_head(tmp_path):
    saved(tmp_path, transformers.AutoModelForPreTraining, "bert", **SMALL | TIED)
    model = transformers.AutoModel.from_pretrained(tmp_path / "base")
    model = trained(model, tmp_path, {"target_modules": ["query"]})
    assert_as_trained(tmp_path, transformers.AutoModel, model)


def test_two_sets_of_norms_for_one_weight_are_refused(tmp_path):
    options = {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}
    adapted(tmp_path, "llama", TIED, options)
    with pytest.raises(mk.MergeError, match="two sets of norms"):
        merge(tmp_path)
