"""`mk.merge_adapter`."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from mlxkernels.core.errors import MergeError
from mlxkernels.core.progress import shown_in_logs
from mlxkernels.merging import adapters, folders, libraries, sources
from mlxkernels.merging.checkpoint import Checkpoint
from mlxkernels.merging.gguf import Converter
from mlxkernels.merging.other_files import OtherFiles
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
    libraries: tuple[str, ...] = ()  # of transformers and mlx-lm, those that read its layout

    def __str__(self) -> str:
        lines = [f"Merged {len(self.changed)} tensors into {self.folder}", *self.notes]
        if self.survived is not None:
            lines.append(f"{self.survived:.0%} of the update survived requantization.")
        if self.libraries:
            names = " and in ".join(self.libraries)
            lines.append(f"It loads in {names}, if the base does.")
        if self.gguf is not None:
            lines.append(f"Wrote {self.gguf}")
        return "\n".join(lines)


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
    llama_cpp_python: str | os.PathLike[str] | None = None,
    gguf_flags: Sequence[str] = (),
) -> MergeReport:
    """Merge an mlx-lm or PEFT adapter into a model, and write that to a new folder.

    Args:
        base: A folder, or a Hugging Face name as `OWNER/NAME[/SUBFOLDER][@REVISION]`.
        adapter: The same.
        out: The folder to make. It appears whole or not at all.
        requantize: Keep a quantized base quantized. By default it is dequantized.
        gguf: Also run llama.cpp's converter, and put its file in `out`.
        llama_cpp: That converter, or its folder. By default `MLXKERNELS_LLAMA_CPP`.
        force: Replace `out` if it is a model folder.
        progress: Show progress on standard error.
        llama_cpp_python: The Python that runs the converter. By default
            `MLXKERNELS_LLAMA_CPP_PYTHON`, or else this one.
        gguf_flags: More arguments for the converter, such as `["--outtype", "q8_0"]`.

    Raises:
        MergeError: With the cause. Nothing has then been changed, unless the merge was finished
            and a later step failed. The message then says where the merge is kept.
    """
    if gguf and requantize:
        raise MergeError("llama.cpp's converter cannot read MLX's quantization; do not requantize.")
    if not gguf and (llama_cpp is not None or llama_cpp_python is not None or gguf_flags):
        raise MergeError(
            "llama.cpp's converter, its Python and its flags are for GGUF. "
            "Add --gguf, or gguf=True."
        )
    try:
        converter = Converter(llama_cpp, llama_cpp_python, gguf_flags) if gguf else None
        target, adapter_folder = folders.resolve_output(out), sources.find_adapter(adapter)
        updates, config = adapters.read(adapter_folder)
        base_folder, notes = sources.find_base(
            base, config.get("base_model_name_or_path"), config.get("revision")
        )
        folders.check_output(target, [base_folder, adapter_folder], force)
        plan = Plan(Checkpoint(base_folder), updates)
        if converter:
            converter.check(plan)
        writer = Writer(plan, requantize)
        failures = libraries.load_failures(plan, writer.is_quantized)
        others = OtherFiles(plan.layout.base, adapter_folder, writer.config(), plan.vocabulary_size)
        nbytes = others.nbytes + writer.nbytes * (2 if converter else 1)
        with _progress_bar(progress) as bar:
            task = bar.add_task("Merging", total=writer.nbytes)
            with folders.staged(target, nbytes, force) as folder:
                writer.write_weights(folder, lambda written: bar.advance(task, written))
                others.write(folder)
                bar.update(task, description="Flushing")
            bar.update(task, description="Converting")
            file = converter.convert(target, plan.layout) if converter else None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise MergeError(f"the disk is full: {error}" if is_full else str(error)) from error
    notes += plan.notes + others.notes
    notes += [f"{name} will not load the result: {why}." for name, why in failures.items()]
    loaders = tuple(name for name in libraries.NAMES if name not in failures)
    return MergeReport(target, tuple(plan.edits), writer.survived, file, tuple(notes), loaders)


@contextlib.contextmanager
def _progress_bar(is_wanted: bool) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    is_drawn = is_wanted and console.is_terminal
    bar = Progress(*columns, console=console, transient=True, disable=not is_drawn)

    def stage() -> str:
        tasks = [
            f"{x.description} ({x.percentage:.0f}% of the weights are written)" for x in bar.tasks
        ]
        return "".join(tasks)

    with shown_in_logs(stage) if is_wanted else contextlib.nullcontext(), bar:
        yield bar
