"""`mk.merge_adapter`."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import adapters, folders
from mlxkernels.merging import gguf as converter
from mlxkernels.merging.checkpoint import Checkpoint
from mlxkernels.merging.plan import Plan
from mlxkernels.merging.writing import Writer


@dataclass(frozen=True)
class MergeReport:
    """What a merge wrote."""

    folder: Path
    changed: tuple[str, ...]  # the names of the tensors
    survived: float | None  # after requantizing: the stored update's projection on the exact one
    gguf: Path | None
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"Merged {len(self.changed)} tensors into {self.folder}", *self.notes]
        if self.survived is not None:
            lines.append(f"{self.survived:.0%} of the update survived requantization.")
        return "\n".join(lines + [f"Wrote {self.gguf}"] * (self.gguf is not None))


def merge_adapter(
    base: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    requantize: bool = False,
    gguf: bool = False,
    llama_cpp: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: bool = True,
) -> MergeReport:
    """Merge an mlx-lm or PEFT adapter into a model, and write that to a new folder.

    Args:
        base: A folder or a Hugging Face name.
        adapter: The same.
        out: The folder to make. It appears whole or not at all.
        requantize: Keep a quantized base quantized. By default it is dequantized.
        gguf: Also run llama.cpp's converter, and put its file in `out`.
        llama_cpp: That converter, or its folder. By default `MLXKERNELS_LLAMA_CPP`.
        force: Replace `out` if it is a model folder.
        progress: Show a bar if standard error is a terminal.

    Raises:
        MergeError: With the cause. Nothing has then been changed.
    """
    try:
        if gguf and requantize:
            raise MergeError(
                "llama.cpp's converter cannot read MLX's quantization; do not requantize."
            )
        script, target = (
            converter.find(llama_cpp) if gguf else None,
            Path(out).expanduser().resolve(),
        )
        inputs = folders.locate(base, "base"), folders.locate(adapter, "adapter")
        folders.check_output(target, inputs, force)
        return _merge(*inputs, target, requantize, script, force, progress)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise MergeError(f"the disk is full: {error}" if is_full else str(error)) from error


def _merge(
    base: Path,
    adapter: Path,
    out: Path,
    requantize: bool,
    script: Path | None,
    force: bool,
    progress: bool,
) -> MergeReport:
    checkpoint = Checkpoint(base)
    plan = Plan(checkpoint, adapters.read(adapter))
    if requantize and not any(weight.quantization for weight in checkpoint.weights.values()):
        raise MergeError("the base is not quantized, so there is nothing to requantize.")
    if script and plan.layout.is_converted:
        raise MergeError(
            "llama.cpp's converter needs Hugging Face's layout, and mlx-lm has rewritten this base."
        )
    writer, console = Writer(checkpoint, plan, requantize), Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with (
        folders.staged(out, writer.nbytes * (2 if script else 1), force) as folder,
        Progress(
            *columns,
            console=console,
            transient=True,
            disable=not (progress and console.is_terminal),
        ) as bar,
    ):
        task = bar.add_task("Merging", total=writer.nbytes)
        writer.write_weights(folder, lambda nbytes: bar.advance(task, nbytes))
        writer.write_others(folder, adapter)
        bar.update(task, description="Converting" if script else "Flushing")
        file = script and out / converter.convert(script, folder, out.name)
    return MergeReport(out, tuple(plan.edits), writer.survived, file, tuple(plan.notes))
