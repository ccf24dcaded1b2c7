"""Running llama.cpp's own converter."""

import os
import subprocess
import sys
from pathlib import Path

from mlxkernels import device
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import arithmetic

VARIABLE = "MLXKERNELS_LLAMA_CPP"
_SCRIPT = "convert_hf_to_gguf.py"


def find(given: str | os.PathLike[str] | None) -> Path:
    """The converter, once it has shown that it starts."""
    if not (place := given or os.environ.get(VARIABLE)):
        raise MergeError(
            f"GGUF needs llama.cpp's {_SCRIPT}. Name its folder with --llama-cpp or {VARIABLE}."
        )
    path = Path(place).expanduser().resolve()
    script = path / _SCRIPT if path.is_dir() else path
    if not script.is_file():
        raise MergeError(f"llama.cpp's converter is not at {script}.")
    _run(script, "--help")
    return script


def convert(script: Path, folder: Path, name: str) -> str:
    """Returns the new file's name."""
    library = arithmetic.library()
    precision = "bf16" if library == "numpy" or device.supports_bfloat16(library) else "f16"
    file = folder / f"model-{precision}.gguf"
    _run(script, folder, "--outfile", file, "--outtype", precision, "--model-name", name)
    if not file.is_file():
        raise MergeError(f"{script} wrote no {file.name}.")
    return file.name


def _run(script: Path, *arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        tail = "\n".join(done.stderr.strip().splitlines()[-8:])
        raise MergeError(f"{script} failed with status {done.returncode}:\n{tail}")
