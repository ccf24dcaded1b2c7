"""Time each op's variants on this chip, and save the winners for the automatic choice."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from mlxkernels.bench import variants
from mlxkernels.bench.variants import Route
from mlxkernels.cli.arguments import CommandError, positive
from mlxkernels.core import hardware
from mlxkernels.core.kernel import DIRECTIONS, STOCK, AnyKernel, AnySignature
from mlxkernels.core.op import Role
from mlxkernels.lm.families.upstream import Library
from mlxkernels.lm.patching import patch_targets
from mlxkernels.ops.common import samples
from mlxkernels.runtime import autotune, first_use, plans, registry, tuning
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.validation import validate


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=positive, nargs="+", default=[1, 8, 32, 128, 1024], metavar="T")
    add("--rounds", type=positive, default=5, help="turns for each variant (default 5)")


def run(arguments: argparse.Namespace) -> int:
    if max(arguments.tokens) > 8192:
        raise CommandError(f"--tokens goes up to 8192, not {max(arguments.tokens)}.")
    route = Route("metal", "mlx") if variants.on_metal() else Route("jax", "jax")
    if route not in variants.routes():
        raise CommandError("without JAX or Metal each op has one kernel, so there is no choice.")
    winners: tuning.Table = {}
    for signature, inputs in _calls(route, sorted(set(arguments.tokens))):
        if len(kernels := _candidates(route, signature)) < 2:
            continue
        times = autotune.measure(kernels, signature, inputs, arguments.rounds)
        name, T = tuning.key(route.backend, signature), signature.mean_length
        found = ", ".join(f"{variant} {seconds * 1e3:.3g} ms" for variant, seconds in times.items())
        print(f"{name}, T={T}: {found}", flush=True)
        if ours := autotune.fastest({x: times[x] for x in times if x != STOCK}):
            best = (STOCK, ours) if autotune.fastest(times) == STOCK else (ours,)
            winners.setdefault(name, []).append(tuning.Winner(T, best))
    try:
        print(f"Saved for {hardware.mlx_chip()} in {tuning.save(winners)}")
    except OSError as error:
        raise CommandError(f"cannot save: {error}. MLXKERNELS_TUNING names another file.") from None
    plans.forget()
    return 0


def _calls(route: Route, lengths: Sequence[int]) -> Iterator[tuple[AnySignature, Any]]:
    """The recurrent ops at a real layer's sizes. Off Metal, only the plain float32 forward pass."""
    on_metal = route.backend == "metal"
    dtypes = ["float32", "bfloat16"] if on_metal else ["float32"]
    directions = DIRECTIONS if on_metal else DIRECTIONS[:1]
    for op in registry.OPS:
        forms = [{}, *op.examples.other_forms] if on_metal else [{}]
        for form, dtype, direction, T in itertools.product(forms, dtypes, directions, lengths):
            if op.states and op.parts is None and (T > 1 or direction == "forward"):
                sample = samples.example(op, 1, T, dtype, {**op.examples.real_sizes, **form})
                inputs = sample.on(route.kind)
                signature, prepare = validate(Call(op, inputs, sample.options, direction=direction))
                yield signature, prepare(inputs) if prepare else inputs


def _candidates(route: Route, signature: AnySignature) -> list[AnyKernel]:
    """The kernels that fit and pass their check. The default comes first, and mlx-lm's last."""
    op = signature.op
    is_float32 = op.first(signature.specs, Role.TOKENS).dtype == "float32"
    kernels = [x for x in variants.kernels(route, signature) if not (x.uses_tf32 and is_float32)]
    kernels.sort(key=lambda kernel: kernel.passed_over(signature) is not None)
    is_patchable = route.backend == "metal" and signature.direction == "forward"
    if is_patchable and patch_targets.is_installed(patch_targets.MLX_LM):
        kernels += [x for x in Library.LM(op) if not x.supports(signature)]
    return [kernel for kernel in kernels if not first_use.fault(kernel, signature)]
