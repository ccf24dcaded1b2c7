"""Checks that hold on a real NVIDIA GPU, and on its stand-ins."""

from tests.support import delta_cases
from tests.support.cases import CONV
from tests.support.targets import Target


def check_every_recurrence(op, kind):
    variant = "spans" if op is CONV else "sequential"
    op.check_gradients(Target("jax", variant, kind), op.make())


def check_tensor_cores(kind):
    case = delta_cases.make(T=40, dtype="bfloat16", masked=True)
    delta_cases.check(Target("jax", "mma", kind), case)
    delta_cases.check_gradients(Target("jax", "mma", kind), case)
