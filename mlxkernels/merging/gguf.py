"""Runs llama.cpp's own converter."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlxkernels import device
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import arithmetic
from mlxkernels.merging.layout import Layout
from mlxkernels.merging.plan import Plan
from mlxkernels.merging.sources import Source

VARIABLE = "MLXKERNELS_LLAMA_CPP"
PYTHON_VARIABLE = "MLXKERNELS_LLAMA_CPP_PYTHON"
_SCRIPT = "convert_hf_to_gguf.py"
# The converter takes these to have a multi-token prediction head, unless it is told otherwise.
_EXPECTED_TO_HAVE_MTP = ("qwen3_5", "qwen3_next")
# It drops the head of these without a word, and llama.cpp uses the embedding instead.
_ALWAYS_TIED = ("gemma", "gemma2")


class Converter:
    """The converter, once it has shown that it starts."""

    def __init__(self, script: Source | None, python: Source | None, flags: Sequence[str]) -> None:
        if isinstance(flags, str) or not all(isinstance(flag, str) for flag in flags):
            raise MergeError(f"gguf_flags is {flags!r}; expected a list of strings.")
        self._flags, self._precision = list(flags), _precision(flags)
        # The link of a virtual environment's Python must not be resolved.
        python = os.path.expanduser(python or os.environ.get(PYTHON_VARIABLE) or sys.executable)
        self._command = [python, str(_find(script))]
        try:
            self._help = self._run("--help")
        except MergeError as error:
            raise MergeError(
                f"{error.cause}\nInstall llama.cpp's requirements in an environment of their own, "
                f"and name its Python with --llama-cpp-python or {PYTHON_VARIABLE}."
            ) from None

    def check(self, plan: Plan) -> None:
        """Refuses a merge that the converter would not turn into the same model."""
        if plan.layout.is_rewritten:
            raise MergeError(
                "llama.cpp's converter needs Hugging Face's layout, and mlx-lm has rewritten this "
                "base. Merge the same adapter into the original model."
            )
        if plan.is_untied and plan.layout.model_type in _ALWAYS_TIED:
            raise MergeError(
                "the adapter trained the head apart from the embedding, and llama.cpp's "
                f"{plan.layout.model_type} is always tied. Merge without --gguf, or train again "
                "with ensure_weight_tying=True."
            )

    def convert(self, folder: Path, layout: Layout) -> Path:
        """Adds the converter's files to the finished merge in `folder`, and returns the first."""
        name = f"model-{self._precision}.gguf"
        flags = ["--outtype", self._precision, f"--model-name={folder.name}", *self._flags]
        if self._needs_no_mtp(layout):
            flags.append("--no-mtp")
        try:
            with tempfile.TemporaryDirectory(prefix=".gguf-", dir=folder) as scratch:
                self._run(str(folder), "--outfile", str(Path(scratch, name)), *flags)
                if not (files := sorted(Path(scratch).glob("*.gguf"))):
                    raise MergeError(f"{self._command[1]} wrote no GGUF file.")
                moved = [file.rename(folder / file.name) for file in files]
        except (MergeError, OSError) as error:
            cause = error.cause if isinstance(error, MergeError) else error
            command = [*self._command, str(folder), "--outfile", str(folder / name), *flags]
            raise MergeError(
                f"{cause}\nThe merge is finished, and is kept in {folder}. "
                f"To try the converter again, run:\n{shlex.join(command)}"
            ) from None
        return moved[0]

    def _needs_no_mtp(self, layout: Layout) -> bool:
        return (
            layout.model_type.startswith(_EXPECTED_TO_HAVE_MTP)
            and not any("mtp" in name.split(".") for name in layout.shapes)
            and "--no-mtp" in self._help  # older converters never expect the head
            and not {"--mtp", "--no-mtp", "--mmproj"} & set(self._flags)
        )

    def _run(self, *arguments: str) -> str:
        python, script = self._command
        try:
            done = subprocess.run(
                [python, script, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise MergeError(f"{python} cannot be run: {error.strerror}.") from None
        if done.returncode:
            tail = "\n".join(done.stderr.strip().splitlines()[-8:])
            raise MergeError(f"{script} failed with status {done.returncode}:\n{tail}")
        return done.stdout


def _find(given: Source | None) -> Path:
    if not (place := given or os.environ.get(VARIABLE)):
        raise MergeError(
            f"GGUF needs llama.cpp's {_SCRIPT}. Name its folder with --llama-cpp or {VARIABLE}."
        )
    path = Path(os.path.realpath(os.path.expanduser(place)))
    script = path / _SCRIPT if path.is_dir() else path
    if not script.is_file():
        raise MergeError(f"llama.cpp's converter is not at {script}. It comes with its source.")
    return script


def _precision(flags: Sequence[str]) -> str:
    """The user's --outtype, or else the best 16-bit type of this device."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--outtype", nargs="?")
    parser.add_argument("--outfile", nargs="?")
    given, _ = parser.parse_known_args(flags)
    if given.outfile:
        raise MergeError("the GGUF file is put in the output folder. Leave --outfile out.")
    if given.outtype:
        return str(given.outtype)
    library = arithmetic.library()
    return "bf16" if library == "numpy" or device.supports_bfloat16(library) else "f16"
