"""Saves a tokenizer of a few words."""

import pytest


def save_tokenizer(folder, words=("?", "hello", "<old>", "<new>"), **options):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    numbers = {word: number for number, word in enumerate(words)}
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=raw, **options).save_pretrained(folder)
    return lambda folder: transformers.AutoTokenizer.from_pretrained(folder)
