"""The loop of decoding, for any number of rows. They join and leave between two steps.

In a step with drafts, each row is fed its last token and its own drafts, padded to one length. It
accepts its own number of them, and takes the rest back.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter
from typing import TypeAlias

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.hardware import is_distributed
from mlxkernels.lm.speculation.batch import Batch
from mlxkernels.lm.speculation.row import Row, Step
from mlxkernels.lm.speculation.sampling import Draw, draw_for_each
from mlxkernels.lm.speculation.scheduler import DraftScheduler

Steps: TypeAlias = Iterator[tuple[Row, Step]]

_STEPS_BETWEEN_CLEARS = 256


class Loop:
    def __init__(self) -> None:
        self._mx = namespace("mlx")
        self._batches: list[Batch] = []
        self._schedulers: dict[int, DraftScheduler] = {}  # for each number of rows
        self._steps = 0

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self._batches)

    def add(self, row: Row) -> None:
        """A row whose answer has begun."""
        self._batches.append(Batch(row))

    def remove(self, rows: Sequence[Row]) -> None:
        for batch in self._batches:
            if leaving := [row for row in batch.rows if row in rows]:
                batch.remove(leaving)
        self._batches = [batch for batch in self._batches if batch.rows]

    def step(self) -> Steps:
        """The next tokens of the rows.

        To stop a row after a token, set its `end`. One that fails gets an `error`. Rows that have
        ended must be removed before the next step.
        """
        self._quantize()
        layouts: dict[Hashable, list[Batch]] = {}
        for batch in self._batches:
            layouts.setdefault(len(self._batches) > 1 and batch.layout(), []).append(batch)
        for batches in layouts.values():
            with _failing_together([row for batch in batches for row in batch.rows]):
                yield from self._step_together(batches)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CLEARS == 0:
            self._mx.clear_cache()

    def _quantize(self) -> None:
        """A row whose cache has grown long enough moves to the batch of quantized rows."""
        due = [row for batch in self._batches for row in batch.rows if row.must_quantize]
        if due := [row for row in due if row.ahead is None]:
            self.remove(due)
        for row in due:
            with row.failing_alone():
                row.quantize()
                self.add(row)

    def _step_together(self, batches: list[Batch]) -> Steps:
        """Batches of one layout become one. That waits for a step if some are not settled."""
        if len(batches) > 1 and not all(batch.is_settled for batch in batches):
            for batch in [batch for batch in batches if not batch.is_settled]:
                yield from self._plain_step(batch, may_run_ahead=False)
            return
        batch, *alone = sorted(batches, key=lambda batch: -len(batch.rows))
        if alone:
            batch.join([other.rows[0] for other in alone])
            self._batches = [other for other in self._batches if other not in alone]
        if not batch.is_ahead and any(kinds := self._draft_kinds(batch)):
            yield from self._drafted_step(batch, kinds)
        else:
            yield from self._plain_step(batch, may_run_ahead=True)

    def _scheduler(self, batch: Batch) -> DraftScheduler:
        if (rows := len(batch.rows)) not in self._schedulers:
            # The ranks of a sharded model must all make the same choices.
            is_timed = not is_distributed()
            self._schedulers[rows] = DraftScheduler(batch.rows[0].drafter.step_cost, rows, is_timed)
        return self._schedulers[rows]

    def _draft_kinds(self, batch: Batch) -> list[list[int]]:
        """For each row, those of the drafts that the next step should have."""
        room = batch.room()
        offers = [(row, row.draft_kinds(room)) for row in batch.rows]
        expected = [row.acceptance.expected(kinds) for row, kinds in offers if not row.fixed]
        count = self._scheduler(batch).choose(expected)
        return [kinds if row.fixed else kinds[:count] for row, kinds in offers]

    def _plain_step(self, batch: Batch, may_run_ahead: bool) -> Steps:
        """Like mlx-lm, it starts on the next tokens before it reads these."""
        mx, rows, began, was_ahead = self._mx, batch.rows, perf_counter(), batch.is_ahead
        if not was_ahead:
            self._start_step(batch, mx.array([row.unread for row in rows], mx.uint32))
        draws = [row.ahead for row in rows if row.ahead is not None]
        tokens = [draw.token for draw in draws if isinstance(draw, Draw)]
        for row in rows:
            row.ahead = None
        if may_run_ahead and len(tokens) == len(rows) and self._next_step_is_plain(batch):
            self._start_step(batch, mx.concatenate(tokens)[:, None])
        steps = []
        for row, draw in zip(rows, draws, strict=True):
            with row.failing_alone():
                steps.append((row, row.take(draw)))
        is_one_step = was_ahead == batch.is_ahead
        self._scheduler(batch).after_plain_step(perf_counter() - began if is_one_step else None)
        yield from steps

    def _next_step_is_plain(self, batch: Batch) -> bool:
        goes_on = any(len(row.tokens) + 1 < row.end for row in batch.rows)
        must_quantize = any(row.must_quantize for row in batch.rows)
        return goes_on and not must_quantize and not any(self._draft_kinds(batch))

    def _start_step(self, batch: Batch, tokens: Array) -> None:
        logits, hidden = batch.feed(tokens, has_drafts=False)
        draws = draw_for_each([row.sampling for row in batch.rows], logits[:, -1])
        self._mx.async_eval([list(draw) for draw in draws if isinstance(draw, Draw)])
        for row, draw, own in zip(batch.rows, draws, hidden, strict=True):
            row.after_certain_tokens(logits, own)
            row.ahead = draw

    def _drafted_step(self, batch: Batch, kinds: list[list[int]]) -> Steps:
        mx, rows, began = self._mx, batch.rows, perf_counter()
        drafts = [row.propose(len(own)) for row, own in zip(rows, kinds, strict=True)]
        count = max(map(len, kinds))
        padded = [own + [0] * (count - len(own)) for own in drafts]
        fed = [row.unread + own for row, own in zip(rows, padded, strict=True)]
        logits, hidden = batch.feed(mx.array(fed, mx.uint32), has_drafts=True)
        mx.async_eval(logits)
        for b, row in enumerate(rows):
            with row.failing_alone():
                steps = row.verify(kinds[b], drafts[b], logits[b, -count - 1 :], hidden[b])
                for step in steps if row.error is None else ():
                    paused = perf_counter()
                    yield row, step
                    began += perf_counter() - paused
        batch.drop_drafts()
        self._scheduler(batch).after_drafts(count, perf_counter() - began)


@contextlib.contextmanager
def _failing_together(rows: Sequence[Row]) -> Iterator[None]:
    """If the model itself raises, as for lack of memory, its cache is in no known state."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row.error = error
