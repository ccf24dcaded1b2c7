"""Speculation with no code: `mk.patch(draft=...)`, and `mlxkernels lm --draft`."""

import copy
import inspect
import random
import re

import mlx.core as mx
import pytest
from mlx_lm import load, stream_generate
from mlx_lm.cli_ui import ChatUI
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

import mlxkernels as mk
from mlxkernels.cli import main
from mlxkernels.lm.speculation import drafters, sampling
from tests.support import models
from tests.support.drafts import (
    assert_same,
    know_the_answer,
    plain,
    random_head,
    save_with_head,
)
from tests.support.running import TEXT, assert_holds, feed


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


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "llama", "qwen3_5"])
def test_max_kv_size_limits_any_model_with_or_without_a_draft_model(folder, name, drafts):
    model, tokenizer = models.build(name), load(folder)[1]
    limited = [
        RotatingKVCache(12, keep=4) if type(layer) is KVCache else layer
        for layer in make_prompt_cache(model)
    ]
    with mk.patch():
        options = {"max_kv_size": 12, "draft_model": model if drafts else None}
        steps = list(stream_generate(model, tokenizer, TEXT[:8], 12, **options))
        expected = plain(model, TEXT[:8], 12, prompt_cache=limited)
    assert_same([(x.token, x.logprobs, None) for x in steps], expected)


@pytest.mark.parametrize("drafts", [False, True])
def test_kv_bits_leaves_a_sliding_window_as_it_is(folder, patch, drafts):
    model, tokenizer = models.build("gemma3_text"), load(folder)[1]
    window, keys = make_prompt_cache(model)
    feed(model, [window, keys], TEXT[:7])
    expected = plain(model, TEXT[7:8], 8, prompt_cache=[window, keys.to_quantized(32, 4)])
    options = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0}
    options["draft_model"] = model if drafts else None
    steps = list(stream_generate(model, tokenizer, TEXT[:8], 8, **options))
    assert_same([(x.token, x.logprobs, None) for x in steps], expected)
    assert any(x.from_draft for x in steps) == drafts


def test_kv_bits_reaches_keys_beside_a_recurrent_state(folder, patch):
    model, tokenizer = models.build("falcon_h1", head_dim=32), load(folder)[1]
    cache = make_prompt_cache(model)
    options = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0, "prompt_cache": cache}
    assert len(list(stream_generate(model, tokenizer, TEXT[:8], 3, **options))) == 3
    assert [layer[1].bits for layer in cache] == [4] * len(cache)


@pytest.mark.parametrize("draft", ["lookup", "head", "model"])
def test_a_prompt_with_embeddings_speculates_too(folder, monkeypatch, draft):
    (model, tokenizer), prompt = load(folder), TEXT[:9]
    options = {"input_embeddings": mx.random.normal((9, 32)), "prefill_step_size": 5}
    drafter = {
        "lookup": drafters.Lookup,
        "head": drafters.PredictionHead,
        "model": drafters.SecondModel,
    }
    with mk.patch(draft={"lookup": draft, "head": random_head(model), "model": model}[draft]):
        expected, steps = plain(model, prompt, 8, **options), []
        know_the_answer(
            monkeypatch,
            drafter[draft],
            lambda: expected[0][len(steps) :],
            random.Random(0),
            wrong=0,
        )
        for x in stream_generate(model, tokenizer, prompt, 8, num_draft_tokens=2, **options):
            steps.append((x.token, x.logprobs, x.from_draft))
    assert_same(steps, expected)
    assert any(from_draft for _, _, from_draft in steps)


@pytest.mark.parametrize(
    ("flags", "is_fixed"),
    [([], False), (["--num-draft-tokens", "3"], True), (["--num-d=3"], True)],
)
def test_a_typed_number_of_drafts_does_not_adapt(folder, monkeypatch, flags, is_fixed):
    counts = []

    def propose(self, count, vocabulary):
        counts.append(count)
        return [0] * count

    monkeypatch.setattr(drafters.Lookup, "kinds", lambda self, most: [0] * most)
    monkeypatch.setattr(drafters.Lookup, "propose", propose)
    assert main(["lm", "generate", "--model", folder, "--draft", "lookup", "-m", "9", *flags]) == 0
    assert (counts[:5] == [3] * 5) == is_fixed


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
        (["generate", "--draft", "lookup", "--draft-m=x"], "not both"),
        (["generate", "--prompt-cache-dir", "x"], "--prompt-cache-dir is for server"),
        (["server", "--prompt-cache-dir-bytes", "2GB"], "needs --prompt-cache-dir"),
        (["server", "--prompt-cache-dir", __file__], "--prompt-cache-dir cannot be used"),
        (["generate", "--num-draft", "2"], "needs --draft or --draft-model"),
        (["generate", "--max-kv-size", "9", "--kv-bits=4"], "cannot quantize such a cache"),
        (["generate", "--snapshots", "2"], "--snapshots is for server"),
        (["generate", "--draft", "mtp"], "holds no MTP head"),
    ],
)
def test_mistakes(tmp_path, capsys, words, message):
    assert main(["lm", *words, "--model", str(models.save("qwen3_5", tmp_path / "model"))]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.libraries
def test_the_benchmark_fails_if_speculation_changes_the_tokens(folder, monkeypatch, capsys):
    def unlikeliest(self, logits):
        return sampling.Draw(logits.argmin(-1), logits[0])

    monkeypatch.setattr(sampling.Sampling, "draw", unlikeliest)
    options = ["--model", folder, "--rounds", "1", "--size", "answer=2"]
    assert main(["bench", "speculation", *options]) == 1
    assert "NO" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--tokens", "9"], ["--dtype=float32"], ["--only", "plain"]])
def test_the_benchmark_refuses_a_flag_that_it_has_no_use_for(tmp_path, capsys, flags):
    assert main(["bench", "speculation", "--model", str(tmp_path), *flags]) == 2
    assert "has no effect on speculation" in capsys.readouterr().err


def test_draft_is_still_short_for_draft_model(folder, capsys):
    assert main(["lm", "generate", "--model", folder, "--draft", folder, "-m", "8"]) == 0
    assert "(100%)" in capsys.readouterr().err
