"""Batches of padded or of packed examples. A pass over the data holds every example once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, namespace
from mlxkernels.lm.training.data_files import BadData
from mlxkernels.lm.training.examples import Example, Examples

IGNORED = -1  # the target of a token that has no loss
_PATIENCE = 64  # examples that may fit no row before a batch counts as full
_LENGTH_STEP = 32

_Rows = list[list[Example]]
_Pass = Callable[[Examples], Iterator[_Rows]]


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


def packed_batches(
    dataset: Any,
    batch_size: int,
    max_seq_length: int,
    loop: bool = False,
    seed: int | None = None,
    comm_group: Any = None,
) -> Iterator[Batch]:
    """Takes the arguments of mlx-lm's `iterate_batches`, and fills each row with whole examples."""

    def one_pass(examples: Examples) -> Iterator[_Rows]:
        order = np.random.permutation(len(dataset)).tolist()
        shuffled = (example for index in order for example in examples.at([index]))
        return _filled(shuffled, batch_size, max_seq_length)

    for rows in _own_rows(one_pass, dataset, batch_size, max_seq_length, loop, seed, comm_group):
        longest = max(sum(example.size for example in row) for row in rows)
        yield batch_of(rows, _rounded(longest, max_seq_length))


def padded_batches(
    dataset: Any,
    batch_size: int,
    max_seq_length: int,
    loop: bool = False,
    seed: int | None = None,
    comm_group: Any = None,
) -> Iterator[tuple[Array, Array]]:
    """The batches of mlx-lm's `iterate_batches`, and a smaller one for the examples that it drops.

    Each is the tokens, and for each row its first target's position and its length.
    """
    length_of = getattr(dataset, "itemlen", lambda index: len(dataset[index][0]))
    by_length = sorted(range(len(dataset)), key=length_of)
    groups = [by_length[start : start + batch_size] for start in range(0, len(dataset), batch_size)]

    def one_pass(examples: Examples) -> Iterator[_Rows]:
        for index in np.random.permutation(len(groups)):
            if kept := examples.at(groups[index]):
                yield [[example] for example in kept]

    mx = namespace("mlx")
    for rows in _own_rows(one_pass, dataset, batch_size, max_seq_length, loop, seed, comm_group):
        own = [row[0] if row else Example([0], 1) for row in rows]
        steps = -(-max(len(example.tokens) for example in own) // _LENGTH_STEP)
        tokens = np.zeros((len(own), min(1 + steps * _LENGTH_STEP, max_seq_length)), np.int32)
        for row, example in zip(tokens, own, strict=True):
            row[: len(example.tokens)] = example.tokens
        yield mx.array(tokens), mx.array([(x.first_target, len(x.tokens)) for x in own])


def _own_rows(
    one_pass: _Pass,
    dataset: Any,
    batch_size: int,
    max_length: int,
    loop: bool,
    seed: int | None,
    group: Any,
) -> Iterator[_Rows]:
    """This worker's share of each batch. If nothing is left for it, that is one empty row."""
    rank, workers = (0, 1) if group is None else (group.rank(), group.size())
    if batch_size % workers:
        raise BadData(f"the batch size, {batch_size}, is not a multiple of the {workers} workers.")
    if seed is not None:
        np.random.seed(seed)
    examples = Examples(dataset, max_length, "training" if loop else "held-out")
    report = examples.report if rank == 0 else lambda: None
    report()
    try:
        while True:
            for rows in one_pass(examples):
                yield [row for row in rows[rank::workers] if row] or [[]]
            if not loop:
                return
    finally:
        report()


def _rounded(longest: int, most: int) -> int:
    """Few lengths occur: the greatest, and its halves."""
    length = most
    while length // 2 >= max(longest, _LENGTH_STEP):
        length //= 2
    return length


def _filled(examples: Iterator[Example], count: int, length: int) -> Iterator[_Rows]:
    """Each example goes into the first row that has room for it, or waits for the next batch."""
    waiting: list[Example] = []
    while True:
        rows: _Rows = [[] for _ in range(count)]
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
