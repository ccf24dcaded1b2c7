"""mlx-lm's top-k and top-p under the patch on Metal, against its own."""

import mlx.core as mx
import pytest
from mlx_lm import sample_utils

import mlxkernels as mk
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.runtime import autotune
from tests.support.rowwise_cases import noise


@pytest.fixture(autouse=True)
def _uncompiled():
    """The simulator cannot run inside a compiled function."""
    with mlx_probe().uncompiled():
        yield


def logprobs():
    """They are so coarse that many are equal at any threshold."""
    x = mx.round(2 * mx.array(noise((2, 1500))))
    return (x - mx.logsumexp(x, axis=1, keepdims=True)).astype(mx.bfloat16)


def filtered(x):
    by_mass = sample_utils.apply_top_p(x, 0.8)
    return mx.stack([by_mass, *(sample_utils.apply_top_k(y, 20) for y in (x, by_mass))])


def test_the_simulator_keeps_what_stock_keeps(monkeypatch, calls):
    x = logprobs()
    expected = filtered(x)
    monkeypatch.setenv("MLXKERNELS_BACKEND", "metal-sim")
    with mk.patch():
        assert mx.array_equal(filtered(x), expected)
        kept_by_name = sample_utils.apply_top_k
        with pytest.raises(ValueError, match="top_k"):
            sample_utils.apply_top_k(x, 1500)
    kept_by_name(x, 20)
    assert [(call.op, call.backend) for call in calls] == [("keep_top", "metal-sim")] * 3


@pytest.mark.all_kernels
@pytest.mark.parametrize("ours_wins", [True, False])
def test_the_winner_of_a_race_against_stock_runs(mac, monkeypatch, ours_wins):
    x, stock = logprobs()[:1], sample_utils.apply_top_k

    def slow(*arguments):
        mac.clock += 1e-4
        return stock(*arguments)

    monkeypatch.setattr(sample_utils, "apply_top_k", slow)
    mac.seconds["keep_top"] = 1e-5 if ours_wins else 1e-3
    with mk.patch():
        sample_utils.apply_top_k(x, 20)
        mac.launched.clear()
        assert mx.array_equal(sample_utils.apply_top_k(x, 20), stock(x, 20))
    assert [x.winner for x in autotune.outcomes()] == ["rows" if ours_wins else "stock"]
    assert mac.launched == ["mk_rowwise_keep_top"] * ours_wins
