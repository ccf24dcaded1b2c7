"""The recurrent layer of each model family, and the code of mlx-lm that the patch replaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxkernels.lm import gated_delta, layers, patch_targets, ssd
from mlxkernels.rollback import caches

Finder = Callable[[], patch_targets.Site]

_RECURRENCES: dict[Finder | None, str] = {
    gated_delta.find: "gated_delta_update",
    ssd.find: "ssd",
    None: "selective_scan",
}


@dataclass(frozen=True, eq=False)
class Family:
    models: tuple[str, ...]  # the first names the module
    layer: str
    replacement: Callable[..., Any]  # of its `__call__`
    methods: Mapping[str, str]  # the digest of each whose work the replacement does
    needs: Finder | None = None
    # The same for code elsewhere, by its path in `mlx_lm.models`.
    helpers: Mapping[str, str] = field(default_factory=dict)

    def __call__(self) -> patch_targets.Site:
        module = patch_targets.module(f"models.{self.models[0]}")
        layer = patch_targets.class_in(module, self.layer)
        for name, digest in self.methods.items():
            patch_targets.require_source(layer, name, digest)
        for path, digest in self.helpers.items():
            home, *classes, name = path.split(".")
            found = patch_targets.module(f"models.{home}")
            holder = patch_targets.class_in(found, *classes) if classes else found
            patch_targets.require_source(holder, name, digest)
        changes = [(layer, "__call__", self.replacement)]
        for model in vars(module).values():
            is_own = isinstance(model, type) and model.__module__ == module.__name__
            if is_own and "make_cache" in vars(model):
                changes.append((model, "make_cache", caches.adopting(vars(model)["make_cache"])))
        ops = f"causal_conv1d and {_RECURRENCES[self.needs]}"
        summary = f"{self.models[0]}.{self.layer} runs on mlxkernels.{ops}, fused on Metal"
        return patch_targets.Site(summary, changes, self.models)


_DELTA = {
    "gated_delta.gated_delta_update": "597e40c0",
    "gated_delta.normalize_qk": "42e14e64",
    "gated_delta.compute_g": "a8588074",
    "gated_delta.compute_lower_bound_g": "9a1b9244",
    "activations.precise_swiglu": "cad694b4",
}
_QWEN = _DELTA | {"qwen3_next.Qwen3NextRMSNormGated.__call__": "cd0d7a65"}
_KIMI = _DELTA | {"kimi_linear.ShortConv1d.__call__": "5621c05b"}

FAMILIES = (
    Family(
        ("qwen3_next",),
        "Qwen3NextGatedDeltaNet",
        layers.qwen3_next,
        {"__call__": "4907037a", "fix_query_key_value_ordering": "9bb00185"},
        gated_delta.find,
        _QWEN,
    ),
    Family(
        ("qwen3_5",),
        "GatedDeltaNet",
        layers.qwen3_5,
        {"__call__": "a9b60a79"},
        gated_delta.find,
        _QWEN,
    ),
    Family(
        ("olmo_hybrid",),
        "GatedDeltaNet",
        layers.olmo_hybrid,
        {"__call__": "78c5b0aa", "_apply_conv1d": "f9102737"},
        gated_delta.find,
        _DELTA | {"olmo_hybrid.RMSNormGated.__call__": "8cbc2071"},
    ),
    Family(
        ("bailing_moe_v3",),
        "BailingKDA",
        layers.bailing,
        {"__call__": "e31d4931", "_causal_conv": "8429df8d"},
        gated_delta.find,
        _DELTA,
    ),
    Family(
        ("kimi_linear",),
        "KimiDeltaAttention",
        layers.kimi_linear,
        {"__call__": "80bc1ba1"},
        gated_delta.find,
        _KIMI,
    ),
    Family(
        ("kimi_k3",),
        "KimiK3DeltaAttention",
        layers.kimi_k3,
        {"__call__": "dfd796ed"},
        gated_delta.find,
        _DELTA | {"kimi_k3.ShortConv1d.__call__": "5621c05b"},
    ),
    Family(
        ("mamba", "falcon_mamba"),
        "MambaBlock",
        layers.mamba,
        {"__call__": "381ec4e7", "_process_sequence": "8e344d9e", "ssm_step": "32cdd95d"},
    ),
    Family(
        ("jamba",),
        "JambaMambaMixer",
        layers.jamba,
        {"__call__": "f1be2642", "_process_sequence": "6478dd60", "ssm_step": "c16adf6f"},
    ),
    Family(
        ("mamba2",),
        "Mamba2Block",
        layers.mamba2,
        {"__call__": "ab8df077", "_conv": "c1d0970f", "_ssm": "af7eb7e3"},
        ssd.find,
        {"mamba2.MambaRMSNormGated.__call__": "b967d966"},
    ),
    Family(
        ("falcon_h1",),
        "FalconH1Mixer",
        layers.falcon_h1,
        {"__call__": "8c931cad", "_conv": "c1d0970f", "_ssm": "af7eb7e3"},
        ssd.find,
        {"falcon_h1.FalconH1RMSNormGated.__call__": "8f71828d"},
    ),
    Family(
        ("granitemoehybrid",),
        "GraniteMoeHybridMamba2Mixer",
        layers.mamba2,
        {"__call__": "76433ad9", "_conv": "c1d0970f", "_ssm": "4871140a"},
        ssd.find,
        {"granitemoehybrid.GraniteMoeHybridRMSNormGated.__call__": "b967d966"},
    ),
    Family(
        ("nemotron_h",),
        "NemotronHMamba2Mixer",
        layers.nemotron_h,
        {"__call__": "76433ad9", "_conv": "c1d0970f", "_ssm": "8279253e"},
        ssd.find,
        {"nemotron_h.MambaRMSNormGated.__call__": "0bdcf47a"},
    ),
    Family(
        ("plamo2",),
        "Mamba",
        layers.plamo2,
        {"__call__": "e18f7bc1", "_conv": "819e4053", "_ssm": "7a5e0b83"},
        ssd.find,
    ),
)
