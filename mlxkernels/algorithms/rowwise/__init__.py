"""Private ops that work on each token's row alone. They exist for their CPU kernels."""

from mlxkernels.algorithms.rowwise import logsumexp, norm, rope, sampling
from mlxkernels.core.op import AnyOp

OPS: list[AnyOp] = [norm.OP, rope.OP, logsumexp.OP, sampling.KEEP_TOP, sampling.PICK]
