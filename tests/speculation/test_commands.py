"""Speculation with no code: `mk.patch(draft=...)`, and `mlxkernels lm --draft`."""

import copy
import inspect
import re

import mlx.core as mx
import pytest
from mlx_lm import load, stream_generate
from mlx_lm.cli_ui import ChatUI
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

import mlxkernels as mk
from mlxkernels.cli import main
from tests import models
from tests.rollback.running import TEXT, assert_holds
from tests.speculation.drafts import random_head
from tests.speculation.test_mtp import as_hugging_face


def save_with_head(folder):
    models.save("qwen3_5", folder)
    weights = as_hugging_face(random_head(models.build("qwen3_5")))
    mx.save_safetensors(folder / "mtp.safetensors", weights)
    return str(folder)


@pytest.fixture
def folder(tmp_path):
    return save_with_head(tmp_path / "a model")


def test_the_patch_makes_stream_generate_speculate_and_tells_the_share(folder):
    model, tokenizer = load(folder)
    expected = [x.token for x in stream_generate(model, tokenizer, "Hello", 20)]
    with mk.patch(draft=model) as patch:
        responses = list(stream_generate(model, tokenizer, "Hello", 20, num_draft_tokens=4))
        assert "16 of 16 drafts were accepted (100%)" in str(patch)
    assert [x.token for x in responses] == expected
    assert sum(x.from_draft for x in responses) == 16
    assert not any(x.from_draft for x in stream_generate(model, tokenizer, "Hello", 20))


@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        ("qwen2", 8, {"max_kv_size": 16}),
        ("qwen3_5", 700, {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0}),
    ],
)
def test_options_of_plain_decoding_keep_their_meaning(folder, name, length, options):
    model, tokenizer = models.build(name), load(folder)[1]

    def answer(draft):
        with mk.patch(draft=draft):
            steps = stream_generate(
                model, tokenizer, TEXT[:length], 30, num_draft_tokens=4, **options
            )
            return [x.token for x in steps]

    assert answer(model) == answer(None)


def test_at_the_last_response_the_cache_holds_what_was_said(folder):
    model, tokenizer = load(folder)
    said = TEXT[:9] + [x.token for x in stream_generate(model, tokenizer, TEXT[:9], 3)]
    tokenizer.eos_token_ids = {said[-1]}
    with mk.patch(draft=model):
        cache = make_prompt_cache(model)
        steps = stream_generate(model, tokenizer, TEXT[:9], prompt_cache=cache, num_draft_tokens=6)
        assert next(x for x in steps if x.finish_reason).from_draft
        assert_holds(model, copy.deepcopy(cache), said)


def test_a_stream_may_start_after_its_patch_has_ended(folder):
    model, tokenizer = load(folder)
    with mk.patch(draft="lookup"):
        steps = stream_generate(model, tokenizer, "Hello", 4)
    assert [x.token for x in steps] == [
        x.token for x in stream_generate(model, tokenizer, "Hello", 4)
    ]


def test_the_functions_keep_their_signatures_and_come_back_whole():
    def looks():
        return [
            (x.__code__, inspect.signature(x)) for x in (stream_generate, speculative_generate_step)
        ]

    before = looks()
    with mk.patch():
        assert [signature for _, signature in looks()] == [signature for _, signature in before]
    assert looks() == before
    assert not vars(stream_generate)


def test_mtp_needs_to_know_where_the_model_came_from(folder):
    model, tokenizer = load(folder)
    with mk.patch(draft="mtp"), pytest.raises(ValueError, match=r"pass draft=mk\.lm\.load_mtp"):
        next(stream_generate(model, tokenizer, "Hello"))
    with pytest.raises(ValueError, match="draft is 'ngram'; expected None"):
        mk.patch(draft="ngram")


@pytest.mark.parametrize("draft", ["lookup", "mtp"])
def test_generate_with_the_flag_before_or_after_the_subcommand(folder, capsys, draft):
    options, outputs = ["--model", folder, "-p", "--draft this", "-m", "40", "--verbose", "F"], []
    for words in (["generate"], ["--draft", draft, "generate"], ["generate", f"--draft={draft}"]):
        assert main(["lm", *words, *options]) == 0
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out == outputs[2].out != "\n"
    reports = [re.search(r"\[mlxkernels\] \d+ of \d+ drafts were accepted", x.err) for x in outputs]
    assert list(map(bool, reports)) == [False, True, True]


@pytest.mark.parametrize("draft", ["lookup", "mtp"])
def test_a_chat_of_several_turns(folder, monkeypatch, draft):
    with open(f"{folder}/chat_template.jinja", "w") as template:
        template.write("{% for m in messages %}<{{ m.content }}>{% endfor %}")

    def chat(*flags):
        questions, pieces = iter(["Hi", "Hi again", "And?", "q"]), []
        monkeypatch.setattr(ChatUI, "prompt", lambda self: next(questions))
        monkeypatch.setattr(ChatUI, "stream_token", lambda self, text: pieces.append(text))
        assert main(["lm", "chat", "--model", folder, "--max-tokens", "25", *flags]) == 0
        return pieces

    assert chat("--draft", draft) == chat()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "--draft", "lokup"], "expected lookup or mtp"),
        (["--draft", "mtp", "lora"], "--draft is for generate"),
        (["generate", "--draft", "mtp", "--draft-model", "x"], "not both"),
        (["generate", "--draft", "mtp"], "holds no MTP head"),
    ],
)
def test_mistakes(tmp_path, capsys, words, message):
    assert main(["lm", *words, "--model", str(models.save("qwen3_5", tmp_path / "model"))]) == 2
    assert message in capsys.readouterr().err


def test_draft_is_still_short_for_draft_model(folder, capsys):
    assert main(["lm", "generate", "--model", folder, "--draft", folder, "-m", "8"]) == 0
    assert "(100%)" in capsys.readouterr().err
