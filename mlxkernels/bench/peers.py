"""What the benchmarks know of an op beyond its declaration: who else computes it, and how."""

from collections.abc import Mapping
from typing import NamedTuple

from mlxkernels.bench import gated_delta_peers, mamba_peers
from mlxkernels.bench.workload import CheckedPart, Peer, whole
from mlxkernels.core.op import AnyOp
from mlxkernels.ops.causal_conv1d import declaration as causal_conv1d
from mlxkernels.ops.gated_delta import declaration as gated_delta
from mlxkernels.ops.selective_scan import declaration as selective_scan
from mlxkernels.ops.ssd import declaration as ssd


class Peers(NamedTuple):
    by_name: Mapping[str, Peer]
    checked_part: CheckedPart = whole


_PEERS: dict[AnyOp, Peers] = {
    gated_delta.OP: Peers(
        {
            "mx.fast": Peer("mlx", gated_delta_peers.mx_fast),
            "mlx-lm": Peer("mlx", gated_delta_peers.mlx_lm),
            "onnxruntime": Peer(None, gated_delta_peers.onnxruntime),
            "transformers": Peer(None, gated_delta_peers.transformers),
            "flash-linear-attention": Peer("jax", gated_delta_peers.flash_linear_attention),
        },
        checked_part=gated_delta_peers.last_key_head,
    ),
    selective_scan.OP: Peers({"mlx-lm": Peer("mlx", mamba_peers.mlx_lm_scan)}),
    ssd.OP: Peers(
        {
            "mlx-lm": Peer("mlx", mamba_peers.mlx_lm_ssd),
            "transformers": Peer(None, mamba_peers.transformers_ssd),
        },
    ),
    causal_conv1d.OP: Peers({"mlx-lm": Peer("mlx", mamba_peers.mlx_lm_conv)}),
}


def peers_of(op: AnyOp) -> Peers:
    """An op that is not listed here is timed alone."""
    return _PEERS.get(op, Peers({}))
