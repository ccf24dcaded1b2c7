"""What an adapter does to a model, whichever library wrote it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlxkernels.core.arrays import HostArray
from mlxkernels.merging.tensors import Stored


class Factors(NamedTuple):
    a: HostArray  # [E, r, in]
    b: HostArray  # [E, out, r]
    magnitudes: HostArray | None = None  # DoRA's norm for each of `out`


class LowRank(NamedTuple):
    name: str  # of the weight
    shape: tuple[int, int, int]  # E, out and in. E is 1 for a dense weight
    load: Callable[[], Factors]
    scale: float
    transposed: bool = False  # the factors' product is the transpose of the layout's matrix
    is_convolution: bool = False


class Whole(NamedTuple):
    name: str
    value: Stored
    is_a_copy: bool = False  # it was trained as a copy, apart from any weight that it was tied to


class Rows(NamedTuple):
    """New values for some rows of an embedding."""

    name: str
    indices: Sequence[int]
    value: Stored


class Added(NamedTuple):
    name: str
    value: Stored
    scale: float


class Training(NamedTuple):
    """What decides whether the embedding and the head stayed tied while the adapter was trained."""

    with_factors: Sequence[str] = ()  # modules, as are the next two
    with_tokens: Sequence[str] = ()
    repeating: Sequence[str] = ()  # heads whose factors give exactly an embedding's update
    task: str = ""  # PEFT's task type, or else the model's class
    ties_copies: bool = False  # PEFT has kept the modules that were saved whole tied


class Adapter(NamedTuple):
    is_mlx: bool
    whole: Sequence[Whole]
    # It takes the layout, since only the base tells how many experts share a pair of factors.
    others: Callable[..., Sequence[LowRank | Rows | Added]]
    notes: Sequence[str] = ()
    training: Training = Training()
