"""The constants that mlx-lm folds into some models' weights when it converts them."""

import re
from typing import NamedTuple

import numpy as np

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging.checkpoint import Checkpoint

_SHIFTED_IN_QWEN = re.compile(r"^norm$|^layers\..*((input|attention)_layernorm|\.[qk]_norm)$")


class Conversion(NamedTuple):
    """A weight is either scaled or shifted, never both."""

    factor: HostArray | float = 1.0  # for all rows, or for each
    shift: float = 0.0

    def __call__(self, x: HostArray) -> HostArray:
        is_plain = self.shift == 0 and np.all(self.factor == 1)
        return x if is_plain else x.astype(np.float32) * self.factor + self.shift

    def inverse(self) -> "Conversion":
        return Conversion(1 / self.factor, -self.shift)


def to_mlx_lm(base: Checkpoint, spelled: str) -> Conversion:
    model_type = str(base.config.get("model_type"))
    if model_type.startswith(("qwen3_5", "qwen3_next")) and _SHIFTED_IN_QWEN.search(spelled):
        return Conversion(shift=1.0)
    if model_type != "falcon_h1":
        return Conversion()
    try:
        return Conversion(np.asarray(_falcon_factor(base, spelled.rpartition(".")[2]), np.float32))
    except (TypeError, ValueError, IndexError) as error:
        raise MergeError(f"the base's config.json has bad multipliers: {error}.") from None


def _falcon_factor(base: Checkpoint, last: str) -> HostArray | float:
    def setting(key: str) -> HostArray:
        if (value := base.setting(key)) is None:
            raise MergeError(f"the base's config.json has no {key}.")
        return value

    if last == "in_proj":
        states = setting("mamba_n_groups") * setting("mamba_d_state")
        sizes = [setting("mamba_d_ssm")] * 2 + [states] * 2 + [setting("mamba_n_heads")]
        return setting("ssm_in_multiplier") * np.repeat(setting("ssm_multipliers"), sizes)[:, None]
    if last in ("gate_proj", "down_proj"):
        return setting("mlp_multipliers")[last == "down_proj"]
    # mlx-lm folds no `key_multiplier` into k_proj, so none is listed for it.
    keys = {"embed_tokens": "embedding", "lm_head": "lm_head", "out_proj": "ssm_out"}
    keys |= {"q_proj": "attention_in", "k_proj": "attention_in", "o_proj": "attention_out"}
    return setting(f"{keys[last]}_multiplier") if last in keys else 1.0
