"""The recurrent layer of each model family, and what the patch replaces in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlxkernels import algorithms
from mlxkernels.core.op import AnyOp
from mlxkernels.lm import gated_delta, layers, patch_targets, ssd
from mlxkernels.rollback import caches, recording

Finder = Callable[[], patch_targets.Site]

# The op that follows a layer's convolution, by the finder that puts it in place.
_RECURRENCES: dict[Finder | None, AnyOp] = {
    gated_delta.find: algorithms.gated_delta.OP,
    ssd.find: algorithms.ssd.OP,
    None: algorithms.selective_scan.OP,
}


@dataclass(frozen=True)
class Family:
    models: tuple[str, ...]  # the first names the module
    layer: str
    method: str  # "Class.method" if it is not the layer's own
    replacement: Callable[..., Any]
    digests: tuple[str, ...]  # of `method`, and then of `inlined`
    needs: Finder | None = None
    inlined: tuple[str, ...] = ()  # further methods whose work the replacement does
    # The same for functions elsewhere: a module of models, a path in it, and the digest.
    helpers: tuple[tuple[str, str, str], ...] = ()

    def __call__(self) -> patch_targets.Site:
        module = patch_targets.module(f"models.{self.models[0]}")
        owner_name, _, method = self.method.rpartition(".")
        layer, owner = (
            patch_targets.class_in(module, name) for name in (self.layer, owner_name or self.layer)
        )
        for name, digest in zip((method, *self.inlined), self.digests, strict=True):
            patch_targets.require_source(owner, name, digest)
        for home, path, digest in self.helpers:
            holder_name, _, name = path.rpartition(".")
            found = patch_targets.module(f"models.{home}")
            holder = patch_targets.class_in(found, holder_name) if holder_name else found
            patch_targets.require_source(holder, name, digest)
        ops = algorithms.causal_conv1d.OP, _RECURRENCES[self.needs]
        changes = {(layer, "__call__"): patch_targets.function_in(layer, "__call__")}
        changes[owner, method] = self.replacement
        if hasattr(layer, "_decode_core"):
            changes[layer, "__call__"] = layers.without_compiled_step(changes[layer, "__call__"])
        changes[layer, "__call__"] = recording.layer_call(changes[layer, "__call__"], ops)
        for model in vars(module).values():
            if (
                isinstance(model, type)
                and model.__module__ == module.__name__
                and "make_cache" in vars(model)
            ):
                changes[model, "make_cache"] = caches.adopting(vars(model)["make_cache"])
        own = "causal_conv1d" if self.needs else "causal_conv1d and selective_scan"
        summary = f"{self.models[0]}.{self.layer} runs on mlxkernels.{own}"
        return patch_targets.Site(
            summary, [(*key, value) for key, value in changes.items()], self.models
        )


_DELTA, _SCAN = gated_delta.find, ("_process_sequence", "ssm_step")
_DELTA_HELPERS = (
    ("gated_delta", "gated_delta_update", "597e40c0"),
    ("gated_delta", "normalize_qk", "42e14e64"),
)

FAMILIES = (
    Family(
        ("qwen3_next",),
        "Qwen3NextGatedDeltaNet",
        "__call__",
        layers.qwen3_next,
        ("4907037a",),
        _DELTA,
        helpers=_DELTA_HELPERS,
    ),
    Family(
        ("qwen3_5",),
        "GatedDeltaNet",
        "__call__",
        layers.qwen3_5,
        ("a9b60a79",),
        _DELTA,
        helpers=_DELTA_HELPERS,
    ),
    Family(
        ("olmo_hybrid",), "GatedDeltaNet", "_apply_conv1d", layers.olmo_conv, ("f9102737",), _DELTA
    ),
    Family(
        ("bailing_moe_v3",),
        "BailingKDA",
        "_causal_conv",
        layers.bailing_conv,
        ("8429df8d",),
        _DELTA,
    ),
    Family(
        ("kimi_linear",),
        "KimiDeltaAttention",
        "__call__",
        layers.kimi_linear,
        ("80bc1ba1",),
        _DELTA,
        helpers=(*_DELTA_HELPERS, ("kimi_linear", "ShortConv1d.__call__", "5621c05b")),
    ),
    Family(
        ("kimi_k3",),
        "KimiK3DeltaAttention",
        "ShortConv1d.__call__",
        layers.kimi_conv,
        ("5621c05b",),
        _DELTA,
    ),
    Family(
        ("mamba", "falcon_mamba"),
        "MambaBlock",
        "__call__",
        layers.mamba,
        ("381ec4e7", "8e344d9e", "32cdd95d"),
        inlined=_SCAN,
    ),
    Family(
        ("jamba",),
        "JambaMambaMixer",
        "__call__",
        layers.jamba,
        ("f1be2642", "6478dd60", "c16adf6f"),
        inlined=_SCAN,
    ),
    Family(
        ("mamba2",),
        "Mamba2Block",
        "__call__",
        layers.mamba2,
        ("ab8df077", "c1d0970f", "af7eb7e3"),
        ssd.find,
        inlined=("_conv", "_ssm"),
        helpers=(("mamba2", "MambaRMSNormGated.__call__", "b967d966"),),
    ),
    *(
        Family((model,), layer, "_conv", layers.ssd_conv, (digest,), ssd.find)
        for model, layer, digest in [
            ("falcon_h1", "FalconH1Mixer", "c1d0970f"),
            ("granitemoehybrid", "GraniteMoeHybridMamba2Mixer", "c1d0970f"),
            ("nemotron_h", "NemotronHMamba2Mixer", "c1d0970f"),
            ("plamo2", "Mamba", "819e4053"),
        ]
    ),
)
