"""The gated delta rule's bad arguments get the same clear error for arrays of every library."""

import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.delta_cases import OP, make
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


BAD = [
    ({"q": ones(5, 4, 32)}, ValueError, "q has shape (5, 4, 32); expected [B, T, Hk, Dk]."),
    (
        {"k": ones(1, 5, 4, 16)},
        ValueError,
        "k has shape (1, 5, 4, 16); expected [B=1, T=5, Hk=4, Dk=32].",
    ),
    (
        {"v": ones(1, 6, 8, 16)},
        ValueError,
        "v has shape (1, 6, 8, 16); expected [B=1, T=5, Hv, Dv].",
    ),
    ({"v": ones(1, 5, 6, 16)}, ValueError, "v has 6 heads, which is not a multiple of k's 4."),
    ({"v": ones(1, 5, 8, 0)}, ValueError, "v has shape (1, 5, 8, 0); expected at least one head"),
    (
        {"gamma": ones(1, 5, 8, 16)},
        ValueError,
        "gamma has shape (1, 5, 8, 16); expected [B=1, T=5, Hv=8] or [B=1, T=5, Hv=8, Dk=32].",
    ),
    ({"beta": ones(1, 5, 4)}, ValueError, "beta has shape (1, 5, 4); expected [B=1, T=5, Hv=8]."),
    ({"initial_state": ones(1, 8, 32, 16)}, ValueError, "initial_state has shape (1, 8, 32, 16)"),
    ({"mask": ones(5, dtype=bool)}, ValueError, "mask has shape (5,); expected [B=1, T=5]."),
    ({"mask": ones(1, 5)}, TypeError, "mask has dtype float32; expected bool."),
    ({"q": ones(1, 5, 4, 32, dtype=np.int32)}, TypeError, "q has dtype int32; expected float32 or"),
    ({"beta": ones(1, 5, 8, dtype=np.int32)}, TypeError, "beta has dtype int32"),
    ({"gamma": 0.9}, TypeError, "gamma is a float; expected an MLX, JAX or NumPy array."),
    ({"v": None}, TypeError, "v is a NoneType"),
    ({"scale": "1"}, TypeError, "scale is a str; expected a Python number."),
    ({"scale": np.nan}, ValueError, "scale is nan; expected a finite number."),
    ({"log_decay": "no"}, TypeError, "log_decay is a str; expected True or False."),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD)
@pytest.mark.parametrize("kind", arrays.TYPES)
def test_bad_argument(calls, kind, change, error, message):
    OP(**arrays.all_to(kind, make(T=5, Hk=4, Hv=8)))  # a kept plan must not let the mistake through
    case = arrays.all_to(kind, make(T=5, Hk=4, Hv=8) | change)
    with pytest.raises(error) as raised:
        OP(**case)
    assert str(raised.value).startswith(f"[gated_delta_update] {message}")
    assert len(calls) == 1


@pytest.mark.parametrize("size", [2, 32, -1, 8.0, "8", True])
def test_bad_chunk_size(size):
    with pytest.raises(ValueError, match=r"chunk_size is .*; expected None, 0, 1, 8 or 16"):
        OP(**make(), chunk_size=size)


def test_bad_backend():
    with pytest.raises(ValueError, match=r"backend is 'cuda'; expected None or one of 'metal'"):
        OP(**make(), backend="cuda")


@pytest.mark.parametrize("kind", ["jax", "mlx"])
def test_mixed_libraries(kind):
    case = make()
    case["beta"] = arrays.to_library(case["beta"], kind)
    with pytest.raises(TypeError, match=f"q is from NumPy and beta is from {kind.upper()}"):
        OP(**case)


def test_float64_is_taken_for_gates_and_state_only():
    case = make()
    wide = {name: x.astype(np.float64) for name, x in case.items()}
    y, state = OP(**wide | {name: case[name] for name in "qkv"})
    assert state.dtype == np.float32
    assert relative_rms(y, oracle.gated_delta(**case)[0]) < 1e-5
    with pytest.raises(TypeError, match="q has dtype float64"):
        OP(**wide)


def test_explain_checks_like_the_op():
    with pytest.raises(ValueError, match="beta has shape"):
        mk.explain("gated_delta_update", **make() | {"beta": ones(1)})
    with pytest.raises(ValueError, match=r"\[explain\] op is 'softmax'"):
        mk.explain("softmax")
