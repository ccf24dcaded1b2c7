"""Prefixes on disk: who may resume from one, and what damage and a full disk cost."""

import errno
import os
import random
import shutil
import stat
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import load_prompt_cache
from mlx_lm.tuner import linear_to_lora_layers

import mlxkernels as mk
from mlxkernels.lm.cache import prefix_files
from mlxkernels.lm.speculation import drafters
from tests.support import models
from tests.support.drafts import random_head
from tests.support.running import TEXT, assert_holds

PROMPT = TEXT[:201]


def prefill(model, folder, prompt=PROMPT, **options):
    """As a new process would."""
    prefixes = mk.lm.PrefixCache(model, directory=folder, snapshots=4, **options)
    found = prefixes.prefill(prompt)
    prefixes.flush()
    return found


def files_in(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "least"), [("qwen3_5", 100), ("falcon_h1", 100), ("llama", 130), ("gemma3_text", 0)]
)
def test_a_later_process_resumes_where_its_prompt_leaves_a_stored_one(patch, tmp_path, name, least):
    model, folder = models.build(name), tmp_path / "a [new] folder"
    assert prefill(model, folder)[1] == 0
    (file,) = files_in(folder)
    assert_holds(model, load_prompt_cache(str(file))[:2], PROMPT[:-1])
    for prompt, reused in [([*PROMPT, 7], [200]), ([*PROMPT[:130], 200, 7], range(least, 131))]:
        cache, found = prefill(models.build(name), folder, prompt)
        assert found in reused
        assert_holds(model, cache, prompt[:-1])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


def with_lora(model, scale):
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": scale, "dropout": 0.0})
    model.eval()
    return model


def with_one_other_weight(model):
    model.layers[1].mlp.up_proj.weight[3, 5] += 1
    return model


@pytest.mark.parametrize(
    "other",
    [
        lambda: with_lora(models.build("llama"), 2.0),
        lambda: with_lora(with_one_other_weight(models.build("llama")), 1.0),
        lambda: with_lora(models.build("llama", rope_theta=500.0), 1.0),
        lambda: models.build("llama"),
    ],
    ids=["an adapter's scale", "one weight", "a setting", "no adapter"],
)
def test_another_model_never_resumes_from_it(patch, tmp_path, other):
    prefill(with_lora(models.build("llama"), 1.0), tmp_path)
    assert prefill(other(), tmp_path)[1] == 0
    assert prefill(with_lora(models.build("llama"), 1.0), tmp_path)[1] == 200


def test_weights_that_change_get_entries_of_their_own(patch, tmp_path):
    model = models.build("llama")
    prefixes = mk.lm.PrefixCache(model, directory=tmp_path)
    prefixes.prefill(PROMPT)
    model.layers[0].mlp.up_proj.weight *= 2
    cache, reused = prefixes.prefill([*PROMPT, 7, 7])
    assert reused == 0
    assert_holds(model, cache, [*PROMPT, 7])
    assert prefill(models.build("llama"), tmp_path, [*PROMPT, 7, 7])[1] == 200


def test_a_damaged_entry_is_a_miss(patch, tmp_path):
    model, draw = models.build("qwen3_5"), random.Random(0)
    prefill(model, tmp_path, PROMPT[:60])
    (file,) = files_in(tmp_path)
    whole, misses = file.read_bytes(), 0
    header = 8 + int.from_bytes(whole[:8], "little")
    for trial in range(30):
        damaged = bytearray(whole[: draw.randrange(len(whole))] if trial % 3 == 0 else whole)
        if trial % 3:
            damaged[draw.randrange(header if trial % 3 == 1 else len(whole))] ^= (
                1 << draw.randrange(7)
            )
        for path in files_in(tmp_path):
            path.unlink()
        file.write_bytes(damaged)
        cache, reused = prefill(model, tmp_path, PROMPT[:60])
        assert_holds(model, cache, PROMPT[:59])
        misses += reused == 0
    assert misses >= 15  # a snapshot that is not needed is not read


def test_the_least_recently_used_go_first_and_other_files_stay(patch, tmp_path):
    model, prompts = models.build("llama"), [[i, *PROMPT] for i in range(3)]
    (tmp_path / "prefix-of-mine.safetensors").write_text("not ours")
    prefill(model, tmp_path, prompts[0])
    budget = int(2.5 * max(path.stat().st_size for path in files_in(tmp_path)))
    for index, reused in [(1, 0), (0, 201), (2, 0), (0, 201), (1, 0)]:
        assert prefill(model, tmp_path, prompts[index], directory_bytes=budget)[1] == reused
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= budget
        for path in files_in(tmp_path):  # as if a second had passed
            os.utime(path, (0, path.stat().st_mtime - 1))
    assert (tmp_path / "prefix-of-mine.safetensors").read_text() == "not ours"


def test_a_full_disk_costs_one_warning(patch, tmp_path, monkeypatch, caplog):
    def write(entry, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(prefix_files.Entry, "write", write)
    prefixes = mk.lm.PrefixCache(models.build("llama"), directory=tmp_path)
    assert [prefixes.prefill(TEXT[:length])[1] for length in (50, 90)] == [0, 49]
    prefixes.flush()
    assert caplog.text.count("No space left on device") == 1
    assert not any(path.stat().st_size for path in tmp_path.iterdir())


def test_a_file_in_format_1_opens(patch, tmp_path):
    (stored,) = Path(__file__).parent.glob("prefix-*.safetensors")
    path = Path(shutil.copy(stored, tmp_path))
    description = prefix_files.describe(path)
    assert description.reach(TEXT[:50]) == 40
    for position in (40, description.reach(TEXT[:39])):
        cache = prefix_files.read(path, position)
        assert_holds(models.build("qwen3_5"), cache, TEXT[:position], tolerance=1e-4)


@pytest.mark.parametrize("drafter", [drafters.PredictionHead, drafters.SecondModel])
def test_a_drafter_resumes_with_the_prefix(patch, tmp_path, monkeypatch, drafter):
    model, seen, greedy = models.build("qwen3_5"), [], drafters._greedy_token
    draft = random_head(model) if drafter is drafters.PredictionHead else models.build("llama")

    def noting(logits, vocabulary):
        seen.append(np.array(logits[0, -1]))
        return greedy(logits, vocabulary)

    def drafters_logits(prompt, cache):
        seen.clear()
        options = {"draft": draft, "num_draft_tokens": 2, "max_tokens": 6, "prompt_cache": cache}
        list(mk.lm.speculate(mx.array(prompt), model, **options))
        return np.array(seen)

    monkeypatch.setattr(drafters, "_greedy_token", noting)
    prefill(model, tmp_path, draft=draft)
    prompt = [*PROMPT[:130], 200, 7]
    cache, reused = prefill(model, tmp_path, prompt, draft=draft)
    assert reused >= 100
    resumed, cold = drafters_logits(prompt[-1:], cache), drafters_logits(prompt, None)
    np.testing.assert_allclose(resumed[-4:], cold[-4:], atol=1e-4)
