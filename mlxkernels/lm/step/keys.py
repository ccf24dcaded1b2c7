"""What a layer gets for its keys and its mask while a step is recorded, in place of arrays.

Only attention can read them. So the recording cannot depend on how many keys there are.
"""

from typing import Any, NamedTuple, NoReturn

from mlxkernels.core.arrays import Array
from mlxkernels.core.op import Results
from mlxkernels.lm.cache.paged import Pages
from mlxkernels.lm.dense.standing_in import natively
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.ops.attention.arguments import inputs_of
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Options
from mlxkernels.ops.kv_quantize.formats import Format, stores_in


class Span(NamedTuple):
    """The keys that each new token sees."""

    ranges: Array  # [B, T, 2]: the first, and the one after the last
    position: int  # the place of the `Position` that they come from
    is_padded: bool


class Mask:
    """It stands for a boolean array."""

    def __init__(self, span: Span) -> None:
        self.span = span


class Keys(Pages):
    """`arrays` hold the keys and then the values. A paged cache has a `table` too."""

    def __init__(self, arrays: list[Array], span: Span, form: Format, table: Any = None) -> None:
        self._arrays, self._span, self._form, self._table = arrays, span, form, table

    def attention(self, q: Array, scale: float, mask: Any) -> Results:
        """For queries of [B, T, H, D], the output and the log-sum-exp."""
        keys, values = stores_in(self._arrays)
        inputs = inputs_of(q, keys, values, self._table, self._ranges(mask, q.shape[1]))
        options = Options(float(scale), form=self._form, heads_first=True, traced_ranges=True)
        if (results := natively(OP, inputs, options)) is None:
            raise NotRecordable("its attention does not run on the C++ kernel")
        return results

    def attend(self, queries: Array, scale: float, mask: Any) -> Array:
        return self.attention(queries.swapaxes(1, 2), scale, mask)[0].swapaxes(1, 2)

    def _ranges(self, mask: Any, T: int) -> Array:
        if isinstance(mask, Mask) and mask.span.position == self._span.position:
            return mask.span.ranges
        is_causal = (isinstance(mask, str) and mask == "causal") or (mask is None and T == 1)
        if not is_causal or self._span.is_padded:
            raise NotRecordable("it has a mask of its own")
        return self._span.ranges

    def __getattr__(self, name: str) -> NoReturn:
        raise NotRecordable("it reads its keys directly")
