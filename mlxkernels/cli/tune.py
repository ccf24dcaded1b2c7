"""Run the races of a first use on Metal ahead of time, and without their time limit."""

import argparse
import itertools
from collections.abc import Sequence

import mlxkernels as mk
from mlxkernels.bench import variants
from mlxkernels.cli.arguments import CommandError, positive, require_library
from mlxkernels.core import environment
from mlxkernels.core.arrays import namespace
from mlxkernels.lm.cache.modes import set_to
from mlxkernels.lm.patching import mlx_lm_private, patch_targets
from mlxkernels.ops.common import samples
from mlxkernels.runtime import autotune, plans, registry, tuning
from mlxkernels.runtime.call import Call


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="FOLDER_OR_NAME", help="race this model's layers, in place of the ops")
    add("--tokens", type=positive, nargs="+", default=[1, 8, 64, 512], metavar="T")
    add("--rounds", type=positive, default=5, help="turns for each kernel (default 5)")


def run(arguments: argparse.Namespace) -> int:
    if max(arguments.tokens) > 8192:
        raise CommandError(f"--tokens goes up to 8192, not {max(arguments.tokens)}.")
    if not variants.on_metal() or not environment.autotune_enabled():
        print("Nothing to tune: kernels race only on Metal, and not with MLXKERNELS_AUTOTUNE=0.")
        return 0
    plans.forget()
    with set_to(autotune.tuning_rounds, arguments.rounds), plans.watched() as found:
        if arguments.model is None:
            _plan_ops(arguments.tokens)
        else:
            _plan_model(arguments.model, arguments.tokens)
    for plan, inputs in dict(found).items():
        op, specs, T = plan.signature.op, plan.signature.specs, plan.signature.mean_length
        print(f"{op.name} {specs[0].dtype}, T={T}: {plan.explain(inputs)}")
    if tuning.table():
        print(f"The winners in {tuning.path()} come first. Delete it to race their ops too.")
    return 0


def _plan_ops(lengths: Sequence[int]) -> None:
    """The recurrent ops, at the sizes of a real layer."""
    for op, dtype, T in itertools.product(registry.OPS, ["float32", "bfloat16"], lengths):
        if op.states and op.parts is None:
            sample = samples.example(op, 1, T, dtype, op.examples.real_sizes)
            plans.find(Call(op, sample.on("mlx"), sample.options))


def _plan_model(source: str, lengths: Sequence[int]) -> None:
    """Building a call's graph runs its races. The model's own result is never computed."""
    require_library(patch_targets.MLX_LM)
    mx, utils = namespace("mlx"), patch_targets.module("utils")
    with mk.patch():
        try:
            model, _ = utils.load_model(getattr(utils, mlx_lm_private.DOWNLOAD)(source), lazy=True)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise CommandError(f"mlx-lm does not load {source}: {error}") from None
        for T in lengths:
            cache = patch_targets.module("models.cache").make_prompt_cache(model)
            model(mx.zeros((1, T), mx.int32), cache=cache)
