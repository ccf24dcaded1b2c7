"""What `--kv-bits` means for the model that the server has loaded."""

import argparse
import importlib
import logging
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.cache.paged import has_pages, require_reads_pages, with_pages
from mlxkernels.lm.patching.flags import Default
from mlxkernels.lm.speculation.decoder import Quantizer

_FORMATS = {4: "int4", 8: "int8"}
_log = logging.getLogger("mlxkernels")


def quantizer_for(model: Any, flags: argparse.Namespace) -> Quantizer:
    """mlx-lm would find out only in the middle of a long answer that a cache does not fit."""
    bits, group, start = flags.kv_bits, flags.kv_group_size, flags.quantized_kv_start
    is_typed = not isinstance(group, Default)
    if bits is None or (start == 0 and _use_pages(model, bits, group if is_typed else None)):
        return Quantizer()
    for size in [group] if is_typed else [group, 32]:
        if (cause := _why_not_quantized(model, Quantizer(0, size, bits))) is None:
            _log.info("A KV cache takes %d bits once it holds %d tokens.", bits, start)
            return Quantizer(int(start), int(size), bits)
    if is_typed or bits not in (2, 3, 4, 5, 6, 8):
        raise ValueError(f"--kv-bits {bits} --kv-group-size {group} cannot be used: {cause}")
    _log.warning("The KV cache stays in 16 bits, since mlx-lm cannot quantize it: %s", cause)
    return Quantizer()


def _why_not_quantized(model: Any, quantizer: Quantizer) -> str | None:
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    tokens = namespace("mlx").array([[0, 0]])
    try:
        model(tokens, cache=cache)
        quantizer.apply(cache)
        model(tokens, cache=cache)
    except (TypeError, ValueError, AttributeError, IndexError, NotImplementedError) as error:
        return str(error).partition("\n")[0]
    return None


def _use_pages(model: Any, bits: int, group_size: int | None) -> bool:
    """Makes every new cache of this model a paged one, if the model allows."""
    if bits not in _FORMATS:
        return False
    stock = importlib.import_module("mlx_lm.models.cache")
    make_plain = getattr(model, "make_cache", lambda: [stock.KVCache() for _ in model.layers])
    options = {"format": _FORMATS[bits], "group_size": group_size}
    if not has_pages(probe := with_pages(make_plain(), options)):
        return False
    try:
        require_reads_pages(model, probe)
    except UnsupportedError as reason:
        _log.info("The KV cache stays mlx-lm's: %s", reason)
        return False
    vars(model)["make_cache"] = lambda: with_pages(make_plain(), options)
    _log.info("The KV cache is in %s pages, from the first token on.", options["format"])
    return True
