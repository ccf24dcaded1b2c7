"""Private ops for a mixture of experts in a decoding step: its router, and the chosen experts."""

from mlxkernels.core.op import AnyOp
from mlxkernels.ops.experts import chosen, router

OPS: list[AnyOp] = [router.OP, chosen.OP]
