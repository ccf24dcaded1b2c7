"""Tells how MLX has quantized each module of a base."""

import importlib
import re
from pathlib import Path
from typing import NamedTuple

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import names
from mlxkernels.merging.json_files import Json


class Quantization(NamedTuple):
    """The keywords of `mx.quantize`."""

    group_size: int
    bits: int
    mode: str


MXFP4, _MXFP8 = Quantization(32, 4, "mxfp4"), Quantization(32, 8, "mxfp8")
_WIDTHS = 1, 2, 3, 4, 5, 6, 8
_SCHEMES = [MXFP4, _MXFP8, Quantization(16, 4, "nvfp4")]
_SCHEMES += [Quantization(n, bits, "affine") for n in (32, 64, 128) for bits in _WIDTHS]


def of_modules(folder: Path, config: Json, modules: list[str]) -> dict[str, Quantization]:
    """`modules` are those that have scales. The result is empty if the scheme is not MLX's."""
    if not modules or (default := _default(config)) is None:
        return {}
    spelled = names.speller(config)

    def key(module: str) -> str:
        """mlx-lm renames modules as it loads them, stacks experts and splits fused projections."""
        name = re.sub(r"\.experts\.\d+\.", ".experts.", spelled(module))
        return name.replace(".experts.gate_up_proj", ".experts.gate_proj")

    entries = {name: x for name, x in default.items() if isinstance(x, dict)}
    named = _as_mlx_lm_reads(folder, config) | entries
    by_key = {key(name): settings for name, settings in named.items()}
    found = {module: named.get(module) or by_key.get(key(module)) for module in modules}
    return {module: _known(settings or default) for module, settings in found.items()}


def _default(config: Json) -> Json | None:
    if isinstance(given := config.get("quantization"), dict):
        return given
    older = config.get("quantization_config")
    method = older.get("quant_method") if isinstance(older, dict) else None
    return next((x._asdict() for x in (MXFP4, _MXFP8) if x.mode == method), None)


def _known(settings: Json) -> Quantization:
    mode = settings.get("mode", "affine")
    given = Quantization(settings.get("group_size", 0), settings.get("bits", 0), mode)
    if given not in _SCHEMES:
        raise MergeError(f"the base's config.json has {given}, which MLX does not know.")
    return _SCHEMES[_SCHEMES.index(given)]  # with integers, where the config may have 4.0


def _as_mlx_lm_reads(folder: Path, config: Json) -> dict[str, Json]:
    """A module that the config does not name may still differ from the config's default.

    Its tensors cannot tell: 8 bits in groups of 32 have the shapes of 4 bits in groups of 64.
    Only the architecture knows the true width, so mlx-lm builds the model, without reading weights.
    """
    if "model_file" in config:  # that is code of the model's own, which a merge never runs
        return {}
    try:
        model, _ = importlib.import_module("mlx_lm.utils").load_model(folder, lazy=True)
    except Exception:  # mlx-lm is absent or does not load this base, so the config decides
        return {}
    return {
        name: {field: getattr(module, field) for field in Quantization._fields}
        for name, module in model.named_modules()
        if all(hasattr(module, field) for field in Quantization._fields)
    }
