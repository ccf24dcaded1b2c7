"""Private ops that work on each token's row alone."""

from mlxkernels.core.op import AnyOp
from mlxkernels.ops.rowwise import add_norm, embedding, logsumexp, norm, norm_rope, rope, sampling

OPS: list[AnyOp] = [norm.OP, rope.OP, logsumexp.OP, sampling.KEEP_TOP, sampling.PICK]
OPS += [add_norm.OP, norm_rope.OP, embedding.OP]
