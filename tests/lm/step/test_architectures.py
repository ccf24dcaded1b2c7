"""Every model type of mlx-lm that can be built from guessed settings, recorded beside stock."""

import dataclasses
import importlib
import pkgutil

import mlx.core as mx
import mlx_lm.models
import numpy as np
import pytest

import mlxkernels as mk
from tests.support import models, steps
from tests.support.oracle import relative_rms

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="steps are recorded on a CPU")

# A required setting gets the value of the first of these words that is in its name.
GUESSES = {"eps": 1e-5, "theta": 1e4, "layers": 2, "n_layer": 2, "head_dim": 32, "head": 2}
GUESSES |= {"window": 64, "position": 512, "expert": 2, "group": 1, "top": 1, "factor": 1}
GUESSES |= {"size": 32, "dim": 32, "embd": 32, "d_model": 32, "rank": 16, "": 1}


def guessed(name):
    """A small model, or None if these settings do not suit its type."""
    try:
        module = importlib.import_module(f"mlx_lm.models.{name}")
        settings = models.BASE | {"model_type": name}
        if name == "bailing_moe":  # MLX crashes in its compiled sum over a single expert
            settings |= {"num_experts": 4, "num_experts_per_tok": 2}
        for field in dataclasses.fields(module.ModelArgs):
            if field.default is field.default_factory is dataclasses.MISSING:
                guess = next(value for word, value in GUESSES.items() if word in field.name)
                settings.setdefault(field.name, False if field.type in (bool, "bool") else guess)
        mx.random.seed(0)
        model = module.Model(module.ModelArgs.from_dict(settings)).eval()
    except (Exception, SystemExit):
        return None
    return model if mlx_lm.utils.get_total_parameters(model) < 5e6 else None


@pytest.mark.full
def test_four_fifths_of_the_other_model_types_are_recorded():
    reasons = {}
    for name in (found.name for found in pkgutil.iter_modules(mlx_lm.models.__path__)):
        if name in models.FAMILIES or name == "phi3small":  # it writes past a small vocabulary
            continue
        model = models.build(name) if name in models.OTHERS else guessed(name)
        try:
            expected = steps.decode(model, steps.prefilled(model), 8)
        except Exception:
            continue
        if np.isfinite(expected).all():
            with mk.patch():
                found = steps.decode(model, steps.prefilled(model), 8)
                reasons[name] = None if steps.replays(model) else steps.refusals(model)
            assert relative_rms(found, expected) < 1e-3, name
    left = {name: reason for name, reason in reasons.items() if reason is not None}
    print(f"{len(reasons) - len(left)} of {len(reasons)} are recorded. The others: {left}")
    assert len(reasons) >= 50
    assert len(left) <= len(reasons) / 5
