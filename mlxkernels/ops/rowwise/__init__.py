"""Private ops that work on each token's row alone. They exist for their CPU kernels."""

from mlxkernels.core.op import AnyOp
from mlxkernels.ops.rowwise import logsumexp, norm, rope, sampling

OPS: list[AnyOp] = [norm.OP, rope.OP, logsumexp.OP, sampling.KEEP_TOP, sampling.PICK]
