"""The patch on edited copies of mlx-lm, which stand for its next releases."""

import importlib
import shutil
import sys
import textwrap
import warnings
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest

import mlxkernels as mk
from mlxkernels.lm.patching import trial
from tests.support import models, processes
from tests.support.oracle import relative_rms

pytestmark = pytest.mark.libraries

SSD = {"mamba2", "falcon_h1", "granitemoehybrid", "nemotron_h", "plamo2"}
TOKENS = mx.array([list(b"An edit to one family.")])


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Puts a copy in the place of mlx-lm, and gives a function that replaces text in it."""
    folder = shutil.copytree(Path(mlx_lm.__file__).parent, tmp_path / "mlx_lm")
    monkeypatch.syspath_prepend(tmp_path)
    installed = {name: sys.modules.pop(name) for name in loaded()}

    def replace(file, old, new):
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new, 1))

    replace.folder = folder
    # The longer trials would take ten seconds for all families, so only LFM2's layer gets them.
    in_depth = trial.require_same_in_depth

    def for_lfm2(code, *rest):
        return in_depth(code, *rest) if code.__module__.endswith(".lfm2") else None

    monkeypatch.setattr(trial, "require_same_in_depth", for_lfm2)
    yield replace
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(installed)


def loaded():
    return [name for name in sys.modules if name.partition(".")[0] == "mlx_lm"]


def patched(*names):
    """The families that are left out, and the warnings. These models must give stock's logits."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mk.FallbackWarning)
        with mk.patch() as patch:
            left_out = set(models.FAMILIES) - set(patch.models)
            built = list(map(models.build, names))
            logits = [model(TOKENS) for model in built]
    for model, got in zip(built, logits, strict=True):
        assert relative_rms(got, model(TOKENS)) < 1e-5
    return left_out, [str(x.message) for x in caught if x.category is mk.FallbackWarning]


def test_harmless_changes_keep_every_family_patched(edit):
    for file, old, new in [
        (
            "models/qwen3_5.py",
            "B, S, _ = inputs.shape",
            '"""New."""\n        B, S = inputs.shape[:2]',
        ),
        ("models/lfm2.py", "y = C * conv_out", "gated = conv_out * C\n        y = gated"),
        ("models/jamba.py", "y = y + D * x", "y = x * D + y"),
        ("models/ssm.py", "    repeats = h // g", "    repeats = int(h / g)"),
        ("models/gated_delta.py", "    beta = mx.sigmoid(b)", "    beta = 1 / (1 + mx.exp(-b))"),
        # These are held by digests.
        (
            "models/cache.py",
            "def advance(self, N):",
            'def advance(self, N: int) -> None:\n        "New."',
        ),
        ("models/cache.py", "self.lengths -= N", "self.lengths -= (N)  # a comment"),
    ]:
        edit(file, old, new)
    assert patched("qwen3_5", "lfm2", "jamba", "mamba2") == (set(), [])
    assert Path(sys.modules["mlx_lm"].__file__).parent == edit.folder


ROPE = "\n\n        queries = self.rope(queries, offset=offset)"
CHANGES = {
    "a gate": ("lfm2", "y = C * conv_out", "y = B * conv_out", "computes something else"),
    "an epsilon": ("qwen3_5", "eps=1e-6)\n\n        out,", "eps=1e-5)\n\n        out,", "computes"),
    "a clamp": ("jamba", "y = y + D * x", "y = mx.clip(y, -20, 20) + D * x", "computes"),
    "a statement moved out of an if": (
        "bailing_moe_linear",
        "            keys = self.key_layernorm(keys)" + ROPE,
        "        keys = self.key_layernorm(keys)" + ROPE,
        "fails on a tiny input",
    ),
    "a new option whose default changes nothing": (
        "lfm2_moe",
        "y = C * conv_out",
        'y = C * conv_out * getattr(self.args, "conv_scale", 1.0)',
        "reads a setting that we do not know, conv_scale",
    ),
    "a new argument": (
        "jamba",
        "def __call__(self, x, cache):",
        "def __call__(self, x, cache, scale=1):",
        "takes (cache, scale), not (cache)",
    ),
    "the first layer alone": (
        "lfm2",
        "y = C * conv_out",
        "y = C * conv_out * (0.5 if self.layer_idx == 0 else 1)",
        "computes something else",
    ),
    "sliding layers alone": (
        "baichuan_m1",
        "q = self.rope(q, offset=offset)",
        "q = q if self.is_swa else self.rope(q, offset=offset)",
        "computes something else",
    ),
    "long sequences alone": (
        "lfm2",
        "y = C * conv_out",
        "y = C * conv_out * (mx.arange(x.shape[1]) < 512)[:, None]",
        "computes something else than ours in a long sequence",
    ),
    "bfloat16 alone": (
        "lfm2",
        "y = C * conv_out",
        "y = (B if x.dtype == mx.bfloat16 else C) * conv_out",
        "computes something else than ours in bfloat16",
    ),
    "gradients alone": (
        "lfm2",
        "y = C * conv_out",
        "y = mx.stop_gradient(C) * conv_out",
        "computes something else than ours in gradients",
    ),
    "decoding alone": (
        "gear",
        "cache[cache_idx] = mx.contiguous(conv_input[:, -n_keep:, :])",
        "cache[cache_idx] = mx.contiguous(conv_input[:, :n_keep, :])",
        "computes something else",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_meaning_unpatches_that_family_alone(edit, change):
    name, old, new, cause = CHANGES[change]
    edit(f"models/{name}.py", old, new)
    left_out, (warning,) = patched(name)
    assert left_out == {name}
    assert f"is left alone: mlx_lm.models.{name}." in warning
    assert cause in warning


def test_a_changed_recurrence_unpatches_its_own_families(edit):
    edit("models/ssm.py", "dt = nn.softplus(dt + dt_bias)", "dt = nn.softplus(dt) + 0 * dt_bias")
    left_out, found = patched("mamba2")
    assert left_out == SSD
    assert len(found) == len(SSD) + 1


def test_a_missing_family_costs_no_other(edit):
    (edit.folder / "models/olmo_hybrid.py").unlink()
    assert patched("qwen3_5") == ({"olmo_hybrid"}, [])


def test_a_digest_sees_a_statement_that_changed_its_if(edit):
    old = "        if self.left_padding is not None:\n            self.left_padding -= N"
    edit("models/cache.py", old, textwrap.indent(old, "    "))
    left_out, (warning,) = patched("mamba")
    assert not left_out
    assert "ArraysCache has been edited" in warning


def test_the_report_says_why_a_family_is_stock(edit):
    edit(f"models/{CHANGES['a gate'][0]}.py", *CHANGES["a gate"][1:3])
    with pytest.warns(mk.FallbackWarning), mk.patch(dense=False) as patch:
        text = patch.report(models.build("lfm2"))
    assert "ShortConv x 1: stock, since mlx_lm.models.lfm2.ShortConv computes something" in text


def test_a_module_that_is_imported_later_is_patched_and_then_restored(edit, calls):
    with mk.patch(dense=False):
        assert not loaded()
        model = models.build("mamba2")
        model(TOKENS)
        assert calls
    calls.clear()
    model(TOKENS)
    assert not calls
    module = importlib.import_module("mlx_lm.models.mamba2")
    assert type(module.__loader__).__name__ == "SourceFileLoader"


def test_patching_imports_neither_library_and_mlx_lm_needs_no_mlx_vlm():
    code = "import sys, mlxkernels as mk; patch = mk.patch(); print('mlx_lm' in sys.modules)"
    code += "; repr(patch); print('mlx_lm' in sys.modules, 'mlx_vlm' in sys.modules)"
    assert processes.python(code).split() == ["False", "True", "False"]
