"""What all oracles and comparisons share. None of it is the product's code."""

import itertools

import numpy as np


def sequences(B, T, mask, cu_seqlens):
    """For each sequence: its row of the state, its batch row, and its unmasked tokens."""
    spans = [(b, 0, T) for b in range(B)]
    if cu_seqlens is not None:
        spans = [(0, start, stop) for start, stop in itertools.pairwise(cu_seqlens)]
    return [
        (n, b, [t for t in range(start, stop) if mask is None or mask[b, t]])
        for n, (b, start, stop) in enumerate(spans)
    ]


def relative_rms(got, expected):
    """NaN if either holds one, which fails every comparison."""
    got, expected = (
        np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in (got, expected)
    )
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-300)
