"""What the benchmarks know of an op beyond its declaration: who else computes it, and how."""

from mlxkernels.bench import gated_delta_peers, mamba_peers
from mlxkernels.bench.workload import CheckedPart, Peer
from mlxkernels.core.op import AnyOp
from mlxkernels.ops.causal_conv1d import declaration as causal_conv1d
from mlxkernels.ops.gated_delta import declaration as gated_delta
from mlxkernels.ops.selective_scan import declaration as selective_scan
from mlxkernels.ops.ssd import declaration as ssd

# An op that is not listed here is timed alone.
PEERS: dict[AnyOp, dict[str, Peer]] = {
    gated_delta.OP: {
        "mx.fast": Peer("mlx", gated_delta_peers.mx_fast),
        "mlx-lm": Peer("mlx", gated_delta_peers.mlx_lm),
        "onnxruntime": Peer(None, gated_delta_peers.onnxruntime),
        "transformers": Peer(None, gated_delta_peers.transformers),
        "flash-linear-attention": Peer("jax", gated_delta_peers.flash_linear_attention),
    },
    selective_scan.OP: {"mlx-lm": Peer("mlx", mamba_peers.mlx_lm_scan)},
    ssd.OP: {
        "mlx-lm": Peer("mlx", mamba_peers.mlx_lm_ssd),
        "transformers": Peer(None, mamba_peers.transformers_ssd),
    },
    causal_conv1d.OP: {"mlx-lm": Peer("mlx", mamba_peers.mlx_lm_conv)},
}
# An op that is not listed here has all of its results checked.
CHECKED_PARTS: dict[AnyOp, CheckedPart] = {gated_delta.OP: gated_delta_peers.last_key_head}
