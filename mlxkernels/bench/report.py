"""Benchmark results as plain data, and as tables."""

import itertools
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.console import Console

from mlxkernels import device
from mlxkernels.bench import limits
from mlxkernels.bench.harness import Result, show_table
from mlxkernels.core import environment, hardware
from mlxkernels.core.arrays import missing
from mlxkernels.core.versions import installed

_PACKAGES = (
    "mlxkernels",
    "mlx",
    "mlx-lm",
    "jax",
    "numpy",
    "onnxruntime",
    "torch",
    "transformers",
    "peft",
)


def versions() -> dict[str, str]:
    return installed(*_PACKAGES)


def _caveat(devices: Sequence[device.Device]) -> str | None:
    """What a reader must know before taking these figures for those of real hardware."""
    is_virtual = hardware.is_virtual_machine()
    if any(x.platform == "metal" and (is_virtual or "Paravirtual" in x.name) for x in devices):
        return "VIRTUAL GPU: these figures are from a virtual machine, and are not a real Mac's."
    return "These figures are from a virtual machine." if is_virtual else None


def _system() -> str:
    """Metal's compiler and its features come with the version of macOS."""
    macos = platform.mac_ver()[0]
    return f"{f'macOS {macos}' if macos else platform.system()} {platform.machine()}"


def summarise(
    workload: dict[str, Any], results: Sequence[Result], facts: dict[str, Any]
) -> dict[str, Any]:
    timed = [result for result in results if result.seconds]
    devices = [device.current(x) for x in ("mlx", "jax") if not missing(x)]
    machine = {
        "caveat": _caveat(devices),
        "devices": list(map(str, devices)),
        "system": _system(),
        "memory_bytes": limits.physical_bytes(),
        "threads": environment.threads(),
        "matmul_gflops": limits.flops_per_second(limits.library_for(device.current().library))
        / 1e9,
    }
    if not missing("mlx"):
        machine["mlx_matmul_gflops"] = limits.flops_per_second("mlx", 512) / 1e9
    return {
        "workload": workload,
        "machine": machine,
        "versions": versions(),
        "results": [_row(result, timed) for result in results],
        "facts": facts,
    }


def _row(result: Result, timed: Sequence[Result]) -> dict[str, Any]:
    case, contender = result.case, result.contender
    row: dict[str, Any] = {
        "case": case.title,
        "tokens": case.tokens,
        "name": contender.name,
        "ours": contender.ours,
        "status": result.status,
        "note": result.note,
        "error": result.error,
    }
    if not result.seconds:
        return row
    low, median, high = np.percentile(result.seconds, [20, 50, 80]).tolist()
    moved, peak = case.input_bytes + case.output_bytes, result.peak_bytes
    return row | {
        "runs": len(result.seconds),
        "median_ms": median * 1e3,
        "p20_ms": low * 1e3,
        "p80_ms": high * 1e3,
        "peak_bytes": peak,
        "memory_over_inputs_and_outputs": (case.input_bytes + peak) / moved
        if peak and moved
        else None,
        "share_of_limit": limits.seconds(contender.library, case.flops, moved) / median
        if case.flops
        else None,
        "speedup_over": {
            other.contender.name: float(np.median(other.seconds)) / median
            for other in timed
            if contender.ours and other.case is case and not other.contender.ours
        },
    }


def show(summary: dict[str, Any], console: Console) -> None:
    machine, rows = summary["machine"], summary["results"]
    console.print(", ".join(f"{name}={value}" for name, value in summary["workload"].items()))
    console.print(f"{'; '.join(machine['devices'])}; {machine['threads']} CPU threads")
    console.print(f"{machine['system']}, with {machine['memory_bytes'] / 2**30:.0f} GiB")
    if machine["caveat"]:
        console.print(machine["caveat"])
    console.print(", ".join(f"{name} {version}" for name, version in summary["versions"].items()))
    for title, group in itertools.groupby(rows, key=lambda row: row["case"]):
        _show_case(title, list(group), console)
    _show_growth([row for row in rows if row["ours"] and "median_ms" in row], console)
    if "rows" in summary:
        return
    for name, value in summary["facts"].items():
        console.print(f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}")

    best, in_mlx = machine["matmul_gflops"], machine.get("mlx_matmul_gflops")
    console.print(
        f"\nThe limit is the work at {best:.0f} GFLOP/s, this machine's float32 matrix rate, or "
        "one pass over the inputs and outputs, whichever takes longer. Memory is what a call adds."
    )
    if in_mlx and in_mlx < best / 10 and device.current("mlx").platform == "cpu":
        console.print(
            f"MLX multiplies matrices at {in_mlx:.1f} GFLOP/s here, with the BLAS that it bundles. "
            "That slows any peer that uses mx.matmul."
        )
    console.print()


def _show_case(title: str, rows: list[dict[str, Any]], console: Console) -> None:
    cells = [
        [
            row["name"],
            f"{row['median_ms']:.4g}",
            f"{row['p20_ms']:.4g} to {row['p80_ms']:.4g}",
            "unknown" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.0f}",
            "" if row["share_of_limit"] is None else f"{row['share_of_limit']:.0%}",
        ]
        for row in rows
        if "median_ms" in row
    ]
    show_table(console, [title, "median ms", "20% to 80%", "peak MiB", "of limit"], cells)
    for row in rows:
        if row["status"] != "ok":
            console.print(f"  {row['name']}: {row['status']}: {row['note']}")
        elif ratios := row["speedup_over"]:
            speeds = ", ".join(f"{ratio:.3g}x {name}" for name, ratio in ratios.items())
            console.print(f"  {row['name']}: {speeds}")


def _show_growth(rows: list[dict[str, Any]], console: Console) -> None:
    """How each of ours scales between the two longest lengths."""
    lengths = sorted({row["tokens"] for row in rows} - {0, 1})[-2:]
    if len(lengths) < 2:
        return
    short, long = ({row["name"]: row for row in rows if row["tokens"] == n} for n in lengths)
    console.print(f"\nFrom T={lengths[0]} to T={lengths[1]}")
    for name in (name for name in long if name in short):
        line = f"  {name}: {long[name]['median_ms'] / short[name]['median_ms']:.1f}x the time"
        if memory := long[name]["memory_over_inputs_and_outputs"]:
            line += f", in {memory:.2f}x the memory of its inputs and outputs"
        console.print(line)
