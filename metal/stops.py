"""Binds a forward scan, which also gives the states at a signature's stops. See sequence.h."""

from typing import Any

from mlxkernels.core.arrays import Array, float32
from mlxkernels.core.kernel import AnySignature, Run
from mlxkernels.core.op import Results
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.launch import Buffer, Launch, padded
from mlxkernels.metal.sequence import PACKED


def bind_scan(
    gpu: Gpu, signature: AnySignature, scan: Launch, prepare: Launch | None = None
) -> Run[Any]:
    """Runs `scan`, after the launch that prepares its records if it has one.

    Stops change only buffers and sizes, so the compiled code is the same with and without them.
    """
    stops = signature.stops
    rows, *state = signature.results[1].shape
    stopped = float32(rows, len(stops), *state) if stops else float32(1)
    scan = scan._replace(
        buffers={**scan.buffers, "pieces": len(stops) + 1},
        outputs={**scan.outputs, "stopped": stopped},
    )
    run_scan = gpu.bind(signature, _in_pieces(scan, signature))
    run_prepare = gpu.bind(signature, _in_pieces(prepare, signature)) if prepare else None
    count = 3 if stops else 2

    def run(inputs: tuple[Array, ...], cotangents: Results = ()) -> Results:
        if run_prepare is None:
            return run_scan(inputs)[:count]
        (records,) = run_prepare(inputs)
        return run_scan(inputs, records=records)[:count]

    return run


def _in_pieces(launch: Launch, signature: AnySignature) -> Launch:
    """The same launch, to which every piece of a row is a packed sequence."""
    if not signature.stops:
        return launch
    flags, (rows, T) = launch.buffers["flags"], signature.results[0].shape[:2]
    assert isinstance(flags, int)
    starts = [row * T + start for row in range(rows) for start in (0, *signature.stops)]
    packed: dict[str, Buffer] = {"offsets": padded([*starts, rows * T]), "sequences": len(starts)}
    return launch._replace(buffers={**launch.buffers, **packed, "flags": flags | PACKED})
