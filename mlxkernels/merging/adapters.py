"""Opens an adapter's folder, and tells whose it is."""

from pathlib import Path

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import mlx_adapter, peft_adapter, tensors
from mlxkernels.merging.json_files import Json, read_json
from mlxkernels.merging.updates import Adapter


def read(folder: Path) -> tuple[Adapter, Json]:
    """The adapter, and its config."""
    if not (path := folder / "adapter_config.json").exists():
        raise MergeError(
            f"{path} is missing. Name the base first, and then the very folder that holds that "
            "file, which may be one like checkpoint-500."
        )
    config = read_json(path)
    is_peft = "peft_type" in config or ("lora_alpha" in config and "lora_parameters" not in config)
    path = folder / ("adapter_model.safetensors" if is_peft else "adapters.safetensors")
    if not path.exists():
        raise MergeError(
            f"{path} is missing. Pickled adapters are never read: "
            "load one in PEFT, and save it with save_pretrained."
        )
    if not (stored := tensors.scan(path)[0]):
        raise MergeError(f"{path} holds no tensors.")
    for name, x in stored.items():
        if x.entry.dtype not in tensors.FLOATS:
            raise MergeError(
                f"the adapter's {name} has dtype {x.entry.dtype}; expected floats. "
                "Merge it with the library that trained it."
            )
    return (peft_adapter if is_peft else mlx_adapter).read(config, stored), config
