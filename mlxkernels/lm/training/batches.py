"""Fills the rows of a batch with whole examples."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, namespace
from mlxkernels.lm.training.data_files import BadData

IGNORED = -1  # the target of a token that has no loss
_PATIENCE = 64  # examples that may fit no row before a batch counts as full
_LENGTH_STEP = 32
_log = logging.getLogger("mlxkernels")


class Example(NamedTuple):
    tokens: Sequence[int]
    first_target: int  # the tokens before this are the prompt

    @property
    def size(self) -> int:
        """Its last token is only a target, and takes no place in a row."""
        return len(self.tokens) - 1


class Batch(NamedTuple):
    inputs: Array  # [rows, length]
    targets: Array
    offsets: Array  # where each example starts, with the rows laid end to end


def batch_of(rows: Sequence[Sequence[Example]], length: int) -> Batch:
    """The rest of each row is one more sequence, which has no targets."""
    inputs = np.zeros((len(rows), length), np.int32)
    targets, offsets = np.full_like(inputs, IGNORED), [0]
    for index, row in enumerate(rows):
        start = 0
        for example in row:
            stop, prompt = start + example.size, max(example.first_target, 1)
            inputs[index, start:stop] = example.tokens[:-1]
            targets[index, start + prompt - 1 : stop] = example.tokens[prompt:]
            offsets.append(index * length + stop)
            start = stop
        offsets.append((index + 1) * length)
    # The trainer compiles its step for each shape, so empty sequences round their number up.
    sequences = 1 << (len(offsets) - 2).bit_length()
    padded: HostArray = np.pad(offsets, (0, sequences + 1 - len(offsets)), mode="edge")
    return Batch(*map(namespace("mlx").array, (inputs, targets, padded.astype(np.int32))))


def iterate_batches(
    dataset: Any,
    batch_size: int,
    max_seq_length: int,
    loop: bool = False,
    seed: int | None = None,
    comm_group: Any = None,
) -> Iterator[Batch]:
    """As mlx-lm's function of this name. Each worker of a group gets its share of the rows."""
    rank, workers = (0, 1) if comm_group is None else (comm_group.rank(), comm_group.size())
    if batch_size % workers:
        raise BadData(f"the batch size, {batch_size}, is not a multiple of the {workers} workers.")
    if seed is not None:
        np.random.seed(seed)
    while True:
        batches = 0
        for rows in _filled(_shuffled(dataset, max_seq_length), batch_size, max_seq_length):
            longest = max(sum(example.size for example in row) for row in rows)
            length = _rounded(longest, max_seq_length)
            # A worker whose rows were empty would divide by no tokens, so it repeats another's.
            own = [row for row in rows[rank::workers] if row] or rows[:1]
            batches += 1
            yield batch_of(own, length)
        if not batches:
            raise BadData(f"no example has a target in its first {max_seq_length} tokens.")
        if not loop:
            return


def _rounded(longest: int, most: int) -> int:
    """Few lengths occur: the greatest, and its halves."""
    length = most
    while length // 2 >= max(longest, _LENGTH_STEP):
        length //= 2
    return length


def _shuffled(dataset: Any, most: int) -> Iterator[Example]:
    """One pass, in which a long example is cut as mlx-lm cuts it."""
    has_warned = False
    for index in np.random.permutation(len(dataset)).tolist():
        item = dataset[index]
        tokens, first_target = item if isinstance(item, tuple) else (item, 0)
        if len(tokens) > most and not has_warned:
            _log.warning("Examples are cut to %d tokens; one has %d.", most, len(tokens))
            has_warned = True
        if max(first_target, 1) < min(len(tokens), most):
            yield Example(tokens[:most], first_target)


def _filled(examples: Iterator[Example], count: int, length: int) -> Iterator[list[list[Example]]]:
    """Each example goes into the first row that has room for it, or waits for the next batch."""
    waiting: list[Example] = []
    while True:
        rows: list[list[Example]] = [[] for _ in range(count)]
        room, earlier, waiting = [length] * count, iter(waiting), []
        for example in itertools.chain(earlier, examples):
            index = next((i for i, free in enumerate(room) if free >= example.size), None)
            if index is None:
                waiting.append(example)
            else:
                rows[index].append(example)
                room[index] -= example.size
            if len(waiting) >= _PATIENCE:
                break
        waiting += earlier
        if not rows[0]:
            return
        yield rows
