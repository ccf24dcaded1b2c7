"""What `--kv-bits` means for the model that the server has loaded."""

import argparse
import importlib
import logging
from typing import Any

from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.cache.options import quantizable
from mlxkernels.lm.cache.paged import has_pages, require_reads_pages, with_pages
from mlxkernels.lm.patching.flags import Default
from mlxkernels.lm.speculation.decoder import Quantizer

_FORMATS = {4: "int4", 8: "int8"}
_log = logging.getLogger("mlxkernels")


def quantizer_for(model: Any, flags: argparse.Namespace) -> Quantizer:
    bits, group, start = flags.kv_bits, flags.kv_group_size, flags.quantized_kv_start
    typed_group = None if isinstance(group, Default) else group
    if bits is None or (start == 0 and _use_pages(model, bits, typed_group)):
        return Quantizer()
    try:
        quantizer = Quantizer.fitting(model, int(start), typed_group, bits)
    except ValueError as error:
        if typed_group is not None or bits not in (2, 3, 4, 5, 6, 8):
            raise
        _log.warning("The KV cache stays in 16 bits: %s", error)
        return Quantizer()
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    if list(quantizable(cache)):
        _log.info("A KV cache takes %d bits once it holds %d tokens.", bits, start)
    else:
        _log.warning("This model has no KV cache that mlx-lm can quantize.")
    return quantizer


def _use_pages(model: Any, bits: int, group_size: int | None) -> bool:
    """Makes every new cache of this model a paged one, if the model allows."""
    if bits not in _FORMATS:
        return False
    stock = importlib.import_module("mlx_lm.models.cache")
    make_plain = getattr(model, "make_cache", lambda: [stock.KVCache() for _ in model.layers])
    options: dict[str, Any] = {"format": _FORMATS[bits]}
    if group_size is not None:
        options["group_size"] = group_size

    def make_cache() -> list[Any]:
        return with_pages(make_plain(), options, {"group_size": None})

    try:
        if not has_pages(probe := make_cache()):
            return False
        require_reads_pages(model, probe)
    except (UnsupportedError, ValueError) as reason:
        _log.info("The KV cache stays mlx-lm's: %s", reason)
        return False
    vars(model)["make_cache"] = make_cache
    _log.info("The KV cache is in %s pages, from the first token on.", options["format"])
    return True
