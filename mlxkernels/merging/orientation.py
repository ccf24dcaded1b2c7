"""Whether the product of a PEFT adapter's factors, B A, is [out, in] or its transpose.

Shapes settle it for an oblong weight. For a square one it follows from the kind of module and from
PEFT's version, and where those do not tell, the merge is refused.
"""

import re
from collections.abc import Mapping

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.json_files import Json
from mlxkernels.merging.layout import Layout, shape_of

_INSTEAD = "Merge this adapter with PEFT's merge_and_unload."


def flipped_experts(
    products: Mapping[str, tuple[int, int]], config: Json, layout: Layout
) -> set[str]:
    """The stacks of experts whose B A is [in, out]. `products` has the shape of each one's."""
    oblong = {
        name: shape[::-1] == shape_of(layout.matrices(name)[0])
        for name, shape in products.items()
        if shape[0] != shape[1]
    }
    flipped = {name for name, is_flipped in oblong.items() if is_flipped}
    for name in products.keys() - oblong.keys():
        if layout.matrices(name)[0][0].transposed and not layout.has_transposed_experts:
            raise MergeError(
                f"{name} is square, and the base stores its experts transposed. transformers "
                f"and mlx-lm read such a tensor differently, so no merge suits both. {_INSTEAD}"
            )
        evidence = set(oblong.values())
        if len(evidence) == 1:
            (is_flipped,) = evidence
        else:
            is_flipped = _is_flipped_by_version(name, config, layout)
        if is_flipped:
            flipped.add(name)
    return flipped


def _is_flipped_by_version(name: str, config: Json, layout: Layout) -> bool:
    """PEFT before 0.19 adds the transpose of B A to the parameter, whichever way that lies."""
    version = config.get("peft_version") or "0.17"  # the first that records it is 0.18
    numbers = re.match(r"(\d{1,4})\.(\d{1,4})", version) if isinstance(version, str) else None
    if not numbers:
        raise MergeError(
            f"{name} is square, so its orientation depends on the adapter's peft_version, which "
            f'is {version!r}. Set it to the version that trained the adapter, such as "0.19.0".'
        )
    if (int(numbers[1]), int(numbers[2])) >= (0, 19):
        # Llama 4's module is the one that is transposed without telling PEFT so.
        return "llama4_text" in layout.families
    if "qwen3_vl_moe" in layout.families:
        raise MergeError(
            f"{name} is square, and its orientation changed with transformers 5. The adapter "
            f"does not say which version trained it. {_INSTEAD}"
        )
    return not layout.has_transposed_experts


def is_dense_flipped(name: str, product: tuple[int, int], config: Json, layout: Layout) -> bool:
    """PEFT goes by the module's class, and overwrites `fan_in_fan_out` with that of the last one.

    The layout knows transformers' own classes, so only a model with its own code is in doubt.
    """
    has_own_code = "auto_map" in layout.base.config
    if not has_own_code or not config.get("fan_in_fan_out") or layout.is_beside_c_attn(name):
        return False
    if product[0] == product[1]:
        raise MergeError(
            f"{name} is square and the model has its own code, so fan_in_fan_out leaves its "
            f"orientation in doubt. If it is a torch.nn.Linear, set that to false. Otherwise: "
            f"{_INSTEAD}"
        )
    return product[::-1] == shape_of(layout.matrices(name)[0])
