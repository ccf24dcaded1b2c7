"""Takes the place of mlx-lm's `train`, with its arguments, its output and its files.

mlx-lm's own averages the means of batches and of workers, drops the last batches if they do not
fill an update, saves NaNs, and on a CPU runs the C++ compiler for its first step.
"""

import contextlib
import dataclasses
import importlib
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mlxkernels.core import hardware, progress
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import Changed, Site
from mlxkernels.lm.training import updates
from mlxkernels.lm.training.checkpoints import checkpointed
from mlxkernels.lm.training.data_files import BadData
from mlxkernels.lm.training.head_loss import TRAINER
from mlxkernels.lm.training.updates import Diverged, MeanGradient

# The settings that must be at least 1, with the flag that sets each.
_COUNTS = {
    "batch_size": "--batch-size",
    "max_seq_length": "--max-seq-length",
    "steps_per_report": "--steps-per-report",
    "steps_per_eval": "--steps-per-eval",
    "steps_per_save": "--save-every",
    "grad_accumulation_steps": "--grad-accumulation-steps",
}
_OTHER_SETTINGS = "iters", "val_batches", "adapter_file", "grad_checkpoint", "clear_cache_threshold"

# For whatever describes the weights, and so must change when they do.
after_saving = ContextVar[Callable[[], None]]("after_saving", default=lambda: None)


def without_compiling() -> contextlib.AbstractContextManager[None]:
    """On a CPU, MLX would run the C++ compiler for every group of ops that it fuses."""
    is_on_a_cpu = hardware.mlx_platform() == "cpu"
    return mlx_probe().uncompiled() if is_on_a_cpu else contextlib.nullcontext()


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write in place of this file, which Ctrl-C or a full disk then leave whole."""
    file = file.resolve()  # a link stays a link
    partial = file.with_name(f".partial-{file.name}")
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@dataclasses.dataclass
class _Tally:
    """The steps since the last report, over all workers."""

    loss: float = 0.0  # summed over the targets
    targets: float = 0.0
    steps: int = 0
    seconds: float = 0.0


@dataclasses.dataclass
class _Run:
    """Its fields are the arguments of mlx-lm's `train`."""

    model: Any
    optimizer: Any
    train_dataset: Any
    val_dataset: Any
    args: Any
    loss: Callable[..., tuple[Array, Array]]
    iterate_batches: Callable[..., Iterator[Any]]
    training_callback: Any

    def __post_init__(self) -> None:
        self._world = namespace("mlx").distributed.init()
        self._ui = patch_targets.module("cli_ui").TrainUI(self.args.iters, rank=self._world.rank())
        self._activity, self._tally, self._trained = "reading the data", _Tally(), 0
        self._has_had_a_target = False

    def train(self) -> None:
        unused = set() if self.val_dataset else {"steps_per_eval"}
        for name, flag in _COUNTS.items():
            value = getattr(self.args, name)
            if name not in unused and value is not None and value < 1:
                raise BadData(f"{name} ({flag}) is {value}; expected at least 1.")
        patch_targets.module("utils").maybe_set_recommended_wired_limit()
        blocks = set(map(type, self.model.layers)) if self.args.grad_checkpoint else ()
        with (
            patch_targets.applied([(x, "__call__", checkpointed(x.__call__)) for x in blocks]),
            without_compiling(),
            self._ui,
            progress.shown_in_logs(lambda: self._activity),
        ):
            self._take_steps()
            self._save(Path(self.args.adapter_file))

    def _take_steps(self) -> None:
        mx, args, model = namespace("mlx"), self.args, self.model
        state = [model.state, self.optimizer.state, mx.random.state]
        step, update = (mx.compile(x, state, state) for x in (self._add_batch, self._update))
        batches = self.iterate_batches(
            dataset=self.train_dataset,
            batch_size=args.batch_size,
            max_seq_length=args.max_seq_length,
            loop=True,
            comm_group=self._world,
        )
        model.train()
        pending: MeanGradient | None = None
        for iteration, batch in zip(range(1, args.iters + 1), batches, strict=False):
            is_last = iteration == args.iters
            is_validated = self.val_dataset and args.val_batches
            if is_validated and (iteration == 1 or iteration % args.steps_per_eval == 0 or is_last):
                self._validate(iteration)
            self._activity, start = f"step {iteration} of {args.iters}", time.perf_counter()
            loss, count, pending = step(batch, pending)
            if iteration % args.grad_accumulation_steps == 0 or is_last:
                update(pending)
                pending = None
            mx.eval(state, loss, count, pending)
            if mx.get_cache_memory() > args.clear_cache_threshold:
                mx.clear_cache()
            self._count(iteration, loss, count, time.perf_counter() - start)
            if iteration % args.steps_per_report == 0 or is_last:
                self._report(iteration)
            elif iteration == 1:
                self._print(iteration)
            if iteration % args.steps_per_save == 0:
                latest = Path(args.adapter_file)
                numbered = latest.with_name(f"{iteration:07d}_adapters.safetensors")
                self._save(latest, numbered)
                self._ui.report_save(numbered)
        if pending is not None:  # the batches have run out early
            update(pending)

    def _add_batch(
        self, batch: Any, earlier: MeanGradient | None
    ) -> tuple[Array, Array, MeanGradient]:
        with_gradient = importlib.import_module("mlx.nn").value_and_grad(self.model, self.loss)
        (loss, count), gradient = with_gradient(self.model, *batch)
        return loss, namespace("mlx").array(count), updates.joined(earlier, gradient, count)

    def _update(self, mean: MeanGradient) -> None:
        average = importlib.import_module("mlx.nn").average_gradients
        self.optimizer.update(self.model, average(updates.share_of_this_worker(mean)))

    def _count(self, iteration: int, loss: Any, count: Any, seconds: float) -> None:
        """Every worker sees the same sum, so all of them stop together."""
        mx, own = namespace("mlx"), count.item()
        sums = mx.array([loss.item() * own if own else 0.0, own])
        summed_loss, targets = mx.distributed.all_sum(sums, stream=mx.cpu).tolist()
        if not math.isfinite(summed_loss):
            raise Diverged(f"the loss is {summed_loss} at iteration {iteration}")
        self._tally.loss += summed_loss
        self._tally.targets += targets
        self._tally.steps += 1
        self._tally.seconds += seconds
        self._has_had_a_target |= targets > 0
        self._trained += round(targets)
        self._ui.advance()

    def _print(self, iteration: int) -> dict[str, float]:
        tally = self._tally
        loss, speed = tally.loss / (tally.targets or 1), tally.targets / tally.seconds
        self._ui.report_train(iteration, loss, speed, self._trained)
        return {"iteration": iteration, "train_loss": loss, "tokens_per_second": speed}

    def _report(self, iteration: int) -> None:
        report = self._print(iteration) | {
            "learning_rate": self.optimizer.learning_rate.item(),
            "iterations_per_second": self._tally.steps / self._tally.seconds,
            "trained_tokens": self._trained,
            "peak_memory": namespace("mlx").get_peak_memory() / 1e9,
        }
        self._tally = _Tally()
        if self.training_callback is not None:
            self.training_callback.on_train_loss_report(report)

    def _validate(self, iteration: int) -> None:
        args = self.args
        total = math.ceil(len(self.val_dataset) / args.batch_size)
        total = total if args.val_batches == -1 else min(total, args.val_batches)
        self._activity, start = f"validating before step {iteration}", time.perf_counter()
        with self._ui.val_task(total) as advance:
            loss = importlib.import_module(TRAINER).evaluate(
                model=self.model,
                dataset=self.val_dataset,
                batch_size=args.batch_size,
                num_batches=args.val_batches,
                max_seq_length=args.max_seq_length,
                loss=self.loss,
                iterate_batches=self.iterate_batches,
                clear_cache_threshold=args.clear_cache_threshold,
                progress_callback=advance,
            )
        if math.isnan(loss):
            raise Diverged(f"the validation loss is nan before iteration {iteration}")
        self.model.train()
        seconds = time.perf_counter() - start
        self._ui.report_val(iteration, loss, seconds)
        if self.training_callback is not None:
            report = {"iteration": iteration - 1, "val_loss": loss, "val_time": seconds}
            self.training_callback.on_val_loss_report(report)

    def _save(self, *files: Path) -> None:
        if self.args.iters and not self._has_had_a_target:
            raise BadData(
                "the loss function has counted no target, so nothing has been trained. "
                "Its second result weighs its gradient."
            )
        weights = updates.finite_weights(self.model)
        for file in files if self._world.rank() == 0 else ():
            file = file if file.suffix == ".safetensors" else Path(f"{file}.safetensors")
            with replacing(file) as partial:
                namespace("mlx").save_safetensors(str(partial), weights)
            after_saving.get()()


def _train(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _Run(**patch_targets.arguments_of(stock, *args, **kwargs)).train()


def find() -> Site:
    trainer = importlib.import_module(TRAINER)
    patch_targets.require_parameters(trainer, "train", [x.name for x in dataclasses.fields(_Run)])
    settings = dataclasses.fields(patch_targets.class_in(trainer, "TrainingArgs"))
    if differing := {x.name for x in settings} ^ {*_COUNTS, *_OTHER_SETTINGS}:
        raise Changed(f"the trainer's settings have changed ({', '.join(sorted(differing))})")
    digests.require_source(patch_targets.module("cli_ui"), "TrainUI", "322e460c")
    changes = patch_targets.in_place(trainer, "train", _train)
    return Site("the trainer weighs every target alike", changes)
