"""The recurrent layer of each model family, and what the patch replaces in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlxkernels.lm import caches, gated_delta, layers, recording, sites, ssd

Finder = Callable[[], sites.Site]


@dataclass(frozen=True)
class Family:
    models: tuple[str, ...]  # the first names the module
    layer: str
    method: str  # "Class.method" if it is not the layer's own
    replacement: Callable[..., Any]
    digests: tuple[str, ...]  # of `method`, and then of `inlined`
    needs: Finder | None = None
    inlined: tuple[str, ...] = ()  # further methods whose work the replacement does

    def __call__(self) -> sites.Site:
        module = sites.module(f"models.{self.models[0]}")
        holder, _, method = self.method.rpartition(".")
        layer, owner = (sites.class_in(module, name) for name in (self.layer, holder or self.layer))
        for name, digest in zip((method, *self.inlined), self.digests, strict=True):
            sites.require_source(owner, name, digest)
        changes = {(layer, "__call__"): sites.function_in(layer, "__call__")}
        changes[owner, method] = self.replacement
        if hasattr(layer, "_decode_core"):
            changes[layer, "__call__"] = layers.without_compiled_step(changes[layer, "__call__"])
        changes[layer, "__call__"] = recording.layer_call(changes[layer, "__call__"])
        for model in vars(module).values():
            if (
                isinstance(model, type)
                and model.__module__ == module.__name__
                and "make_cache" in vars(model)
            ):
                changes[model, "make_cache"] = caches.adopting(vars(model)["make_cache"])
        ops = "causal_conv1d" if self.needs else "causal_conv1d and selective_scan"
        summary = f"{self.models[0]}.{self.layer} runs on mlxkernels.{ops}"
        return sites.Site(summary, [(*key, value) for key, value in changes.items()], self.models)


_DELTA, _SCAN = gated_delta.find, ("_process_sequence", "ssm_step")

FAMILIES = (
    Family(
        ("qwen3_next",),
        "Qwen3NextGatedDeltaNet",
        "__call__",
        layers.qwen3_next,
        ("4907037a",),
        _DELTA,
    ),
    Family(("qwen3_5",), "GatedDeltaNet", "__call__", layers.qwen3_5, ("a9b60a79",), _DELTA),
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
    *(
        Family((model,), layer, "ShortConv1d.__call__", layers.kimi_conv, ("5621c05b",), _DELTA)
        for model, layer in [
            ("kimi_linear", "KimiDeltaAttention"),
            ("kimi_k3", "KimiK3DeltaAttention"),
        ]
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
    *(
        Family((model,), layer, "_conv", layers.ssd_conv, (digest,), ssd.find)
        for model, layer, digest in [
            ("mamba2", "Mamba2Block", "c1d0970f"),
            ("falcon_h1", "FalconH1Mixer", "c1d0970f"),
            ("granitemoehybrid", "GraniteMoeHybridMamba2Mixer", "c1d0970f"),
            ("nemotron_h", "NemotronHMamba2Mixer", "c1d0970f"),
            ("plamo2", "Mamba", "819e4053"),
        ]
    ),
)
