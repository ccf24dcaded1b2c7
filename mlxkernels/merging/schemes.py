"""Tells how MLX has quantized each module of a base."""

import importlib
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import names
from mlxkernels.merging.json_files import Json
from mlxkernels.ops.linear.weights import MODES


class Quantization(NamedTuple):
    """The keywords of `mx.quantize`."""

    group_size: int
    bits: int
    mode: str


MXFP4, _MXFP8 = Quantization(32, 4, "mxfp4"), Quantization(32, 8, "mxfp8")
_SCHEMES = [
    Quantization(group, bits, mode)
    for mode, (widths, groups) in MODES.items()
    for bits, group in itertools.product(widths, groups)
]


def of_modules(
    folder: Path, config: Json, modules: list[str]
) -> tuple[dict[str, Quantization], str | None]:
    """The scheme of each module with scales, if it is MLX's, and any reason to doubt them."""
    if not modules or (default := _default(config)) is None:
        return {}, None
    spelled = names.speller(config)

    def key(module: str) -> str:
        """mlx-lm renames modules as it loads them, stacks experts and splits fused projections."""
        name = re.sub(r"\.experts\.\d+\.", ".experts.", spelled(module))
        return name.replace(".experts.gate_up_proj", ".experts.gate_proj")

    entries = {name: x for name, x in default.items() if isinstance(x, dict)}
    loaded, doubt = _as_loaded(folder, config)
    named = loaded | entries
    by_key = {key(name): settings for name, settings in named.items()}
    found = {module: named.get(module) or by_key.get(key(module)) for module in modules}
    schemes = {module: _known(settings or default) for module, settings in found.items()}
    # The shapes of its tensors confirm any mode but the affine one.
    assumed = [name for name in modules if not found[name] and schemes[name].mode == "affine"]
    if not assumed:
        return schemes, None
    if any(_known(loaded[name]) != _known(default) for name in loaded.keys() - entries.keys()):
        doubt = "Other layers differ from its default, and the model loads without this one."
    return schemes, doubt and f"the config has no entry for {assumed[0]}. {doubt}"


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


def _as_loaded(folder: Path, config: Json) -> tuple[dict[str, Json], str | None]:
    """The schemes with which mlx-lm or mlx-vlm loads the base, or else why neither does.

    A module that the config does not name may still differ from the config's default. Its tensors
    cannot tell: 8 bits in groups of 32 have the shapes of 4 bits in groups of 64. Only the
    architecture knows the true width, so the library builds the model, without reading weights.
    """
    if "model_file" in config:
        return {}, "Only the model's own code could tell, which a merge never runs."
    failures = []
    for package in ("mlx_lm", "mlx_vlm"):
        try:
            loaded = importlib.import_module(f"{package}.utils").load_model(folder, lazy=True)
        except Exception as error:  # each architecture fails in its own way
            cause = str(error).partition("\n")[0]
            failures.append(f"{package}: {cause}")
            continue
        model = loaded[0] if package == "mlx_lm" else loaded
        return {
            name: {field: getattr(module, field) for field in Quantization._fields}
            for name, module in model.named_modules()
            if all(hasattr(module, field) for field in Quantization._fields)
        }, None
    return {}, f"A library that loads the base could tell, so install one ({'; '.join(failures)})."
