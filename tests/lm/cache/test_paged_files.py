"""Saving and loading a paged cache with mlx-lm's own functions."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

import mlxkernels as mk
from mlxkernels.lm.cache import paged_files
from tests.support import models
from tests.support.running import TEXT, feed

pytestmark = pytest.mark.usefixtures("patch")


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "a cache.safetensors")


@pytest.mark.parametrize("name", ["qwen3_5", "falcon_h1"])
@pytest.mark.parametrize("format", ["int4", "fp8", "bfloat16"])
def test_a_loaded_cache_goes_on_exactly_as_the_saved_one(file, name, format):
    model = models.build(name)
    cache = mk.lm.paged_cache(model, format=format, page_size=8)
    feed(model, cache, TEXT[:30], TEXT[40:70])
    mk.lm.rollback(cache, [1, 9])
    save_prompt_cache(file, cache, {"note": "mine"})
    loaded, metadata = load_prompt_cache(file, return_metadata=True)
    assert metadata == {"note": "mine"}
    more = TEXT[80:91], TEXT[90:101]
    np.testing.assert_array_equal(feed(model, loaded, *more), feed(model, cache, *more))


def test_an_empty_cache(file):
    model = models.build("llama")
    save_prompt_cache(file, mk.lm.paged_cache(model, format="int8"))
    feed(model, loaded := load_prompt_cache(file), TEXT[:5])
    assert "format='int8', lengths=[5]" in repr(loaded[0]._cache)


def saved(file):
    model = models.build("qwen3_5")
    cache = mk.lm.paged_cache(model, format="int8", page_size=8)
    feed(model, cache, TEXT[:30])
    save_prompt_cache(file, cache)


def test_a_flipped_bit_or_a_short_file_is_refused(file, tmp_path):
    saved(file)
    whole = bytearray((tmp_path / "a cache.safetensors").read_bytes())
    start = 8 + int.from_bytes(whole[:8], "little")
    for place in np.linspace(start, len(whole) - 1, 40, dtype=int):
        damaged = whole.copy()
        damaged[place] ^= 0x10
        (tmp_path / "a cache.safetensors").write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            load_prompt_cache(file)
    (tmp_path / "a cache.safetensors").write_bytes(whole[:-100])
    with pytest.raises(RuntimeError, match=r"incomplete|corrupt"):
        mx.eval([layer.state for layer in load_prompt_cache(file)])


def test_a_newer_format_is_refused(file, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(paged_files, "FORMAT", 3)
        save_prompt_cache(
            file, [*mk.lm.paged_cache(models.build("llama")), mk.nn.Attention(32, 2).make_cache()]
        )
    with pytest.raises(ValueError, match="in format 3, and this mlxkernels reads up to 2"):
        load_prompt_cache(file)


def known_keys():
    """Two rows of five keys, with an outlier in one channel. Their values are the negatives."""
    keys = np.sin(np.arange(320.0)).reshape(2, 5, 1, 32)
    keys[..., 3] += 200
    return np.float32(keys)


def test_a_file_in_format_1_opens():
    (layer,) = load_prompt_cache(str(Path(__file__).with_name("pages_in_format_1.safetensors")))
    keys, values = layer._cache.dequantize()
    assert layer.lengths == [5, 5]
    np.testing.assert_allclose(keys, known_keys(), atol=0.02)
    np.testing.assert_allclose(values, -known_keys(), atol=1.0)
