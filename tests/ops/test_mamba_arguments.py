"""Bad arguments raise before any kernel runs, and name the cause."""

import re

import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.cases import CONV, SCAN, SSD, every_op


def f(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


MISTAKES = [
    (SCAN, {"x": f(2, 70)}, ValueError, "x has shape (2, 70); expected [B, T, D]"),
    (SCAN, {"x": f(2, 70, 12, dtype=np.int32)}, TypeError, "x has dtype int32"),
    (
        SCAN,
        {"dt": f(2, 69, 12)},
        ValueError,
        "dt has shape (2, 69, 12); expected [B=2, T=70, D=12]",
    ),
    (SCAN, {"dt": None}, TypeError, "dt is a NoneType"),
    (SCAN, {"A": f(5, 12)}, ValueError, "A has shape (5, 12); expected [D=12, N]"),
    (SCAN, {"A": f(12, 0)}, ValueError, "A has shape (12, 0); expected at least one channel"),
    (SCAN, {"B": f(2, 5, 70)}, ValueError, "B has shape (2, 5, 70); expected [D=12, N=5] or [B=2"),
    (
        SCAN,
        {"C": f(2, 70, 5, 5)},
        ValueError,
        "x has 12 channels, which is not a multiple of C's 5",
    ),
    (
        SCAN,
        {"C": f(2, 70, 0, 5)},
        ValueError,
        "x has 12 channels, which is not a multiple of C's 0",
    ),
    (SCAN, {"B": f(12, 5, dtype=np.complex64)}, TypeError, "B has dtype complex64"),
    (SCAN, {"D": f(11)}, ValueError, "D has shape (11,); expected [D=12]"),
    (SCAN, {"initial_state": f(2, 5, 12)}, ValueError, "initial_state has shape (2, 5, 12)"),
    (SCAN, {"dt_softplus": 1}, TypeError, "dt_softplus is a int"),
    (SSD, {"A": f(4, 16)}, ValueError, "A has shape (4, 16); expected [H=4]"),
    (
        SSD,
        {"C": f(2, 70, 1, 16)},
        ValueError,
        "C has shape (2, 70, 1, 16); expected [B=2, T=70, G=2",
    ),
    (
        SSD,
        dict.fromkeys("BC", f(2, 70, 3, 16)),
        ValueError,
        "x has 4 heads, which is not a multiple",
    ),
    (SSD, {"D": f(8)}, ValueError, "D has shape (8,); expected [H=4] or [H=4, P=8]"),
    (SSD, {"z": f(2, 70, 32)}, ValueError, "z has shape (2, 70, 32)"),
    (SSD, {"dt_limit": (1.0, 0.5)}, ValueError, "dt_limit is (1.0, 0.5); expected a range"),
    (SSD, {"dt_limit": (np.nan, 1)}, ValueError, "dt_limit is (nan, 1); expected a range"),
    (SSD, {"dt_limit": 0.1}, TypeError, "dt_limit is 0.1; expected two Python numbers"),
    (CONV, {"weight": f(37, 4, 1)}, ValueError, "weight has shape (37, 4, 1); expected [C=37, K]"),
    (CONV, {"weight": f(37, 0)}, ValueError, "weight has shape (37, 0); expected at least one"),
    (CONV, {"weight": f(37, 65)}, ValueError, "weight has 65 taps; expected at most 64"),
    (
        CONV,
        {"initial_state": f(2, 4, 37)},
        ValueError,
        "initial_state has shape (2, 4, 37); expected [B=2, K-1=3, C=37]",
    ),
    (CONV, {"activation": "relu"}, ValueError, "activation is 'relu'; expected None or 'silu'"),
    *(
        (op, *mistake)
        for op in (SCAN, SSD, CONV)
        for mistake in [
            ({"mask": f(2, 70)}, TypeError, "mask has dtype float32"),
            ({"mask": f(70, dtype=bool)}, ValueError, "mask has shape (70,)"),
            ({"cu_seqlens": np.int32([0, 70])}, ValueError, "cu_seqlens packs one row"),
            ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
        ]
    ),
]


@pytest.mark.parametrize(("op", "change", "error", "message"), MISTAKES, ids=lambda x: str(x)[:20])
def test_mistakes(calls, op, change, error, message):
    for kind in arrays.TYPES:
        with pytest.raises(error, match=re.escape(f"[{op}] {message}")):
            op.function(**arrays.all_to(kind, op.make() | change))
    assert not calls


@every_op
def test_arrays_of_two_libraries(op):
    case = op.make()
    with pytest.raises(TypeError, match=f"{op.values} is from MLX"):
        op.function(**case | {op.values: arrays.to_library(case[op.values], "mlx")})


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (SCAN, {"is_complex": True}, "take no complex A"),
        (SCAN, {"N": 257}, "take N up to 256, not 257"),
        (SSD, {"N": 264}, "take N up to 256, not 264"),
        (CONV, {"K": 1}, "take 2 to 32 taps, not 1"),
    ],
)
def test_what_metal_refuses(op, options, message):
    with pytest.raises(mk.UnsupportedError, match=message):
        op.function(**arrays.all_to("mlx", op.make(T=1, **options)), backend="metal-sim")
