"""The rollback log of one layer's recurrent cache.

The recent past is one or two segments: the states at some point, and the inputs of the layer's ops
since. Going back replays them. Further back there may be snapshots. A position counts a row's
unmasked tokens.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, namespace, present
from mlxkernels.core.kernel import Upstream
from mlxkernels.core.tracing import is_traced
from mlxkernels.runtime import dispatch, registry
from mlxkernels.runtime.call import Call

States = Sequence[Array | None]  # one for each slot of the cache
Operands = Sequence[Array | None]  # some of an op's inputs, in their order

_MIN_SPACING = 32  # tokens between snapshots


class Options(NamedTuple):
    window: int
    snapshots: int  # for each row


class Translation(NamedTuple):
    """For a layer whose tokens, parameters and states are not in the form that its op takes."""

    inputs: Callable[..., Any]  # takes the tokens, the parameters, the states and the mask
    stored: Callable[[Array], Array]  # a state as the cache holds it, or a stack of such states


class Replay(NamedTuple):
    """How to call an op again. It holds the op's name, since caches get copied and pickled."""

    op: str
    options: Hashable
    parameters: Operands
    upstream: Upstream | None
    translation: Translation | None = None

    def states_after(self, tokens: Operands, states: States, mask: Array | None) -> States:
        """The op takes as many of these states as it has, and gives new ones for those."""
        op, translation = registry.op(self.op), self.translation
        record = translation.inputs if translation else op.record
        inputs = record(*tokens, *self.parameters, *states[: len(op.states)], mask)
        _, *new = dispatch.run(Call(op, inputs, self.options, upstream=self.upstream))
        return list(map(translation.stored, new)) if translation else new


class Feed(NamedTuple):
    """Consecutive tokens, as each of the layer's ops received them."""

    tokens: Sequence[Operands]
    mask: Array | None
    columns: int
    replays: Sequence[Replay]  # with the weights that the ops had then

    def map(self, function: Callable[[Array], Array], columns: int) -> "Feed":
        tokens = [[None if x is None else function(x) for x in given] for given in self.tokens]
        return Feed(
            tokens, None if self.mask is None else function(self.mask), columns, self.replays
        )

    def first(self, columns: int) -> "Feed":
        return self.map(lambda x: x[:, :columns], columns)

    def states_after(self, before: States) -> States:
        states: list[Array | None] = []
        for replay, tokens in zip(self.replays, self.tokens, strict=True):
            states += replay.states_after(tokens, before[len(states) :], self.mask)
        return states

    def weights(self) -> list[bytes]:
        """They are small, and nothing else tells whether one has been edited in place."""
        weights: list[Any] = [x for replay in self.replays for x in present(replay.parameters)]
        return [bytes(memoryview(x)) for x in weights]

    def live(self, rows: int) -> HostArray:
        return np.ones((rows, self.columns), bool) if self.mask is None else np.array(self.mask)

    def arrays(self) -> list[Array]:
        return present([*itertools.chain(*self.tokens), self.mask])


@dataclass
class _Segment:
    states: States
    feeds: list[Feed] = field(default_factory=list)
    columns: int = 0

    @property
    def has_mask(self) -> bool:
        return bool(present([feed.mask for feed in self.feeds]))


class _Row(NamedTuple):
    start: int  # the position of the first segment
    from_empty: bool  # otherwise positions count from some unknown token
    snapshots: dict[int, States]  # never changed in place, so copies may share it


class History:
    def __init__(self, options: Options, states: States, rows: Sequence[_Row] = ()) -> None:
        self.options, self.states = options, list(states)
        self._rows, self._segments = list(rows), [_Segment(list(states))]
        if not rows and states[0] is not None:
            self._rows = [_Row(0, False, {})] * len(states[0])

    @classmethod
    def joined(cls, parts: Sequence[tuple["History", int]], states: States) -> "History":
        """The history of caches that are stacked, each with its rows. The window starts anew."""
        rows = []
        for history, count in parts:
            history._expect(count)
            rows += [
                r._replace(start=int(p))
                for r, p in zip(history._rows, history.positions(), strict=True)
            ]
        return cls(
            Options._make(map(max, zip(*(h.options for h, _ in parts), strict=True))), states, rows
        )

    def taken(self, indices: Sequence[int], states: States) -> "History":
        """The history of some rows, which holds on to no other row's memory."""
        if not self._rows or not indices:
            return History(self.options, states)
        rows = namespace("mlx").array(indices)
        other = History(self.options, states, [self._rows[i] for i in indices])
        other._segments = []
        for segment in self._segments:
            feeds = [x.map(lambda x: x[rows], x.columns) for x in _fewest(segment.feeds)]
            kept = [None if x is None else x[rows] for x in segment.states]
            other._segments.append(_Segment(kept, feeds, segment.columns))
        settle(list(other._arrays()))
        return other

    @property
    def nbytes(self) -> int:
        """The bytes that it holds beyond the current states."""
        current = set(map(id, self.states))
        return sum({id(x): x.nbytes for x in self._arrays() if id(x) not in current}.values())

    @property
    def from_empty(self) -> bool:
        return all(row.from_empty for row in self._rows)

    def positions(self, segments: int = 2) -> HostArray:
        """Each row's position after that many segments."""
        feeds = [feed for segment in self._segments[:segments] for feed in segment.feeds]
        unmasked = sum([feed.columns for feed in feeds if feed.mask is None])
        reached = np.array([row.start + unmasked for row in self._rows], int)
        for feed in feeds:
            if feed.mask is not None:
                reached = reached + feed.live(len(reached)).sum(axis=1)
        return reached

    def latest_inputs(self) -> list[Array]:
        """What the ops were fed in the last call."""
        return [x for feed in self._segments[-1].feeds[-1:] for x in feed.arrays()]

    def is_due(self) -> bool:
        """Whether the next short call starts a segment."""
        return self._segments[-1].columns >= self.options.window

    def make_room(self) -> None:
        """For a call that `is_due`. The oldest states go, so that the new ones get their memory."""
        if len(self._segments) > 1:
            self._retire()

    def stops(self, T: int) -> tuple[int, ...]:
        """Where a call of T tokens must give its states. The window is what follows the last."""
        window, snapshots = self.options
        if 2 * window >= T:
            return ()
        if not snapshots:
            return (T - window,)
        position = int(self.positions().max(initial=0))
        spacing = self._spacing(position + T)
        return *range(spacing - position % spacing, T - window, spacing), T - window

    def add(self, feed: Feed, states: States, at_stops: Sequence[Array]) -> None:
        """Records a call. `at_stops` holds each slot's states at `stops`, if there are any."""
        if not self._rows:
            self._expect(len(present(states)[0]))
        if at_stops:
            self._restart(feed, self.stops(feed.columns), at_stops)
        else:
            if self.is_due():
                self.make_room()
                self._segments.append(_Segment(self.states))
            segment = self._segments[-1]
            segment.feeds.append(feed)
            segment.columns += feed.columns
        self.states = list(states)

    def nearest(self, position: int) -> int | None:
        """The latest position up to this one that a single row can go back to."""
        (row,) = self._rows or [_Row(0, True, {})]
        if position >= row.start:
            return position
        known = [*row.snapshots, 0] if row.from_empty else row.snapshots
        return max((p for p in known if p <= position), default=None)

    def earlier_states(self, length: int) -> dict[int, States]:
        """Those of a single row of `length` tokens that need no replay, by their positions."""
        if not self._rows:
            return {}
        (row,), origin = self._rows, length - int(self.positions()[0])
        known = row.snapshots | {row.start: self._segments[0].states}
        return {p + origin: x for p, x in known.items() if 0 < p + origin < length}

    def reaches(self, targets: HostArray) -> bool:
        if len(self._rows) == 1:
            return self.nearest(int(targets[0])) == targets[0]
        return bool((targets >= self.positions(0)).all())

    def rewind(self, targets: HostArray) -> None:
        """Goes back to positions that it `reaches`."""
        if (targets == self.positions()).all():
            return
        if (targets >= self.positions(0)).all():
            self._replay(targets)
        else:
            (row,), position = self._rows, int(targets[0])
            self.states = list(row.snapshots.get(position, [None] * len(self.states)))
            self._rows, self._segments = [row._replace(start=position)], [_Segment([*self.states])]
        self._rows = [
            row._replace(snapshots={p: s for p, s in row.snapshots.items() if p <= target})
            for row, target in zip(self._rows, targets, strict=True)
        ]

    def keep_snapshots(self, count: int) -> None:
        self.options = self.options._replace(snapshots=count)
        ends = zip(self._rows, self.positions(), strict=True)
        self._rows = [
            row._replace(snapshots=_thinned(row.snapshots, count, end)) for row, end in ends
        ]

    def _expect(self, rows: int) -> None:
        if not self._rows:
            self._rows = [_Row(0, True, {})] * rows

    def _arrays(self) -> Iterator[Array]:
        for segment in self._segments:
            yield from present(segment.states)
            yield from (x for feed in segment.feeds for x in feed.arrays())
        for row in self._rows:
            yield from (x for states in row.snapshots.values() for x in present(states))

    def _spacing(self, position: int) -> int:
        return max(_MIN_SPACING, -(-position // self.options.snapshots))

    def _retire(self) -> None:
        """Drops the first segment. Its states may stay as a snapshot."""
        segment, before = self._segments[0], self._rows
        if segment.has_mask:
            ends = self.positions(1).tolist()
        else:
            ends = [row.start + segment.columns for row in before]
        del self._segments[0]
        pairs = zip(ends, before, strict=True)
        self._rows = [_Row(end, row.from_empty, row.snapshots) for end, row in pairs]
        if not self.options.snapshots or segment.states[0] is None:
            return
        gap, (first, *others) = self._spacing(max(ends)), before
        if others:
            point = np.array([row.start for row in before]), present(segment.states)
            self._offer([point], np.array(ends), gap)
        elif first.start >= max(first.snapshots, default=0) + gap:
            # The states of a single row hold no other row's memory, and so need no copy.
            snapshots = first.snapshots | {first.start: segment.states}
            kept = _thinned(snapshots, self.options.snapshots, ends[0])
            self._rows = [_Row(ends[0], first.from_empty, kept)]

    def _restart(self, feed: Feed, stops: Sequence[int], at_stops: Sequence[Array]) -> None:
        mx, window = namespace("mlx"), self.options.window
        reached = self.positions()[:, None] + feed.live(len(self._rows)).cumsum(axis=1)
        *earlier, (starts, states) = (
            (reached[:, stop - 1], [x[:, i] for x in at_stops]) for i, stop in enumerate(stops)
        )
        while self._segments:
            self._retire()
        self._offer(earlier, reached[:, -1], 1)
        # Copies, since a slice would keep the whole call's arrays alive.
        tail = feed.map(lambda x: mx.contiguous(x[:, -window:]), window)
        self._segments = [_Segment(list(map(mx.contiguous, states)), [tail], window)]
        self._rows = [r._replace(start=int(p)) for r, p in zip(self._rows, starts, strict=True)]
        settle(list(self._arrays()))

    def _offer(
        self, points: Sequence[tuple[HostArray, Sequence[Array]]], ends: HostArray, gap: int
    ) -> None:
        """Keeps those of these states that lie `gap` past a row's last snapshot."""
        mx, copies = namespace("mlx"), []
        for b, row in enumerate(self._rows):
            snapshots = dict(row.snapshots)
            for positions, states in points:
                if positions[b] >= max(snapshots, default=0) + gap:
                    snapshots[int(positions[b])] = [mx.contiguous(x[b : b + 1]) for x in states]
            snapshots = _thinned(snapshots, self.options.snapshots, ends[b])
            new = snapshots.keys() - row.snapshots.keys()
            copies += [x for position in new for x in present(snapshots[position])]
            self._rows[b] = row._replace(snapshots=snapshots)
        settle(copies)

    def _replay(self, targets: HostArray) -> None:
        first = int(len(self._segments) > 1 and (targets >= self.positions(1)).all())
        base, counts = self._segments[first].states, targets - self.positions(first)
        states, feeds = base, []
        for feed in _fewest([feed for segment in self._segments[first:] for feed in segment.feeds]):
            live = feed.live(len(counts))
            kept = live & (live.cumsum(axis=1) <= counts[:, None])
            counts = counts - kept.sum(axis=1)
            if columns := int(np.flatnonzero(kept.any(axis=0)).max(initial=-1)) + 1:
                mask = None if kept[:, :columns].all() else namespace("mlx").array(kept)
                feeds.append(feed._replace(mask=mask).first(columns))
                states = feeds[-1].states_after(states)
        self.states = list(states)
        self._segments[first:] = [_Segment(base, feeds, sum(feed.columns for feed in feeds))]


def settle(arrays: Sequence[Array]) -> None:
    """Starts computing lazy arrays, which until then hold on to all that they come from."""
    if arrays and not is_traced("mlx", arrays):
        namespace("mlx").async_eval(arrays)


def _fewest(feeds: Sequence[Feed]) -> list[Feed]:
    """Joins those in a row that have met the same weights."""
    if len(feeds) < 2:
        return list(feeds)
    return [_joined(list(run)) for _, run in itertools.groupby(feeds, Feed.weights)]


def _joined(feeds: Sequence[Feed]) -> Feed:
    if len(feeds) == 1:
        return feeds[0]
    mx = namespace("mlx")

    def join(parts: Operands) -> Array | None:
        return None if parts[0] is None else mx.concatenate(list(parts), axis=1)

    by_op = zip(*(feed.tokens for feed in feeds), strict=True)
    tokens = [list(map(join, zip(*given, strict=True))) for given in by_op]
    mask = None
    if masks := present([feed.mask for feed in feeds]):
        mask = mx.array(np.concatenate([feed.live(len(masks[0])) for feed in feeds], axis=1))
    return Feed(tokens, mask, sum(feed.columns for feed in feeds), feeds[0].replays)


def _thinned(snapshots: dict[int, States], count: int, end: int) -> dict[int, States]:
    """Drops, one by one, the snapshot that leaves the smallest gap."""
    kept = sorted(snapshots)
    while len(kept) > count:
        gaps = [b - a for a, b in itertools.pairwise([0, *kept, end])]
        del kept[int(np.argmin(np.add(gaps[:-1], gaps[1:])))]
    return {position: snapshots[position] for position in kept}
