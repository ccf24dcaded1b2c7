"""What makes the demo and the benchmarks quick enough to test."""

import pytest

from mlxkernels.bench import (
    example,
    harness,
    limits,
)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(limits, "_TURNS", 100)
    monkeypatch.setattr(limits, "_MAX_COPY_BYTES", 2**20)
    rate = limits.flops_per_second
    monkeypatch.setattr(limits, "flops_per_second", lambda kind, side=0: rate(kind, 128))


@pytest.fixture
def narrow(monkeypatch):
    """Stock mlx-lm needs seconds for each token at the real width."""
    sizes = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_attention_heads": 2}
    experts = {
        "linear_num_value_heads": 4,
        "num_experts": 12,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    monkeypatch.setattr(example, "REAL_SHAPE", example.REAL_SHAPE | sizes | heads)
    monkeypatch.setattr(example, "EXPERTS_SHAPE", example.EXPERTS_SHAPE | sizes | heads | experts)
