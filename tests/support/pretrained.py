"""SmolLM2-135M-Instruct on real text. `python -m tests.support.pretrained` prints perplexities."""

import pydoc_data.topics

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm import load
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache

import mlxkernels as mk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("bfloat16", "float16", "fp8", "int8", "int4")


def model_and_tokens():
    """In float32, so that the cache is the only source of rounding."""
    model, tokenizer = load(NAME)
    model.set_dtype(mx.float32)
    return model, tokenizer.encode(" ".join(pydoc_data.topics.topics["types"].split())[:30_000])


def perplexities(windows, length):
    model, tokens = model_and_tokens()

    def perplexity(make_cache):
        losses = []
        for start in range(0, windows * length, length):
            x = mx.array([tokens[start : start + length + 1]])
            losses.append(
                nn.losses.cross_entropy(model(x[:, :-1], cache=make_cache()), x[:, 1:])
                .mean()
                .item()
            )
        return np.exp(np.mean(losses))

    with mk.patch():  # stock mlx-lm is far slower on a CPU
        yield "mlx-lm, float32", perplexity(lambda: make_prompt_cache(model))
        yield "mlx-lm, 4 bits", perplexity(lambda: [QuantizedKVCache(64, 4) for _ in model.layers])
        for name in FORMATS:
            yield name, perplexity(lambda name=name: mk.lm.paged_cache(model, format=name))


if __name__ == "__main__":
    for name, value in perplexities(windows=8, length=512):
        print(f"{name}: {value:.3f}", flush=True)
