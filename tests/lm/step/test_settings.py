"""The recorded step in a sharded model, in mlx-vlm, and over a long answer."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import mlx.core as mx
import numpy as np
import psutil
import pytest

import mlxkernels as mk
from tests.support import models, processes, steps, vision

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="steps are recorded on a CPU")

RANK = """
import sys, mlx.core as mx, numpy as np, mlxkernels as mk
from tests.support import models, steps
name, folder = sys.argv[1:]
model, world = models.build(name), mx.distributed.init()
model.shard(world)
with mk.patch():
    logits = steps.decode(model, steps.prefilled(model), 16)
    np.savez(f"{folder}/{world.rank()}", logits=logits, replays=steps.replays(model))
"""


@pytest.mark.libraries
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_sharded_model_gives_the_logits_of_one_process(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    (tmp_path / "rank.py").write_text(RANK)
    launcher = [Path(sysconfig.get_path("scripts"), "mlx.launch"), "-n", "2", "--backend", "ring"]
    launcher += ["--starting-port", str(processes.free_port()), "--", sys.executable]
    subprocess.run([*launcher, tmp_path / "rank.py", name, tmp_path], check=True, timeout=600)
    model = models.build(name)
    expected = steps.decode(model, steps.prefilled(model), 16)
    for rank in range(2):
        found = np.load(tmp_path / f"{rank}.npz")
        np.testing.assert_allclose(found["logits"], expected, atol=1e-4)
        assert np.array_equal(found["logits"].argmax(-1), expected.argmax(-1))
        assert found["replays"] >= 12


@pytest.mark.libraries
def test_mlx_vlms_language_model_is_recorded(tmp_path):
    vlm = pytest.importorskip("mlx_vlm")
    model, processor = vlm.load(str(vision.save_qwen(tmp_path)))
    prompt = vlm.apply_chat_template(processor, model.config, "What is this?", num_images=1)
    image = vision.save_image(tmp_path / "image.png")

    def logprobs():
        answer = vlm.stream_generate(model, processor, prompt, [image], max_tokens=12)
        return np.array([step.logprobs for step in answer])

    expected = logprobs()
    with mk.patch() as patch:
        np.testing.assert_allclose(logprobs(), expected, atol=2e-4)
        assert steps.replays(model.language_model.model) >= 6, patch.report(model)


@pytest.mark.full
def test_memory_is_level_over_a_long_answer():
    model, token, process = models.build("qwen3_5"), mx.array([[1]]), psutil.Process()

    def held_after(count):
        for _ in range(count):
            mx.eval(model(token, cache=cache))
        mx.clear_cache()
        return np.array([mx.get_active_memory(), process.memory_info().rss]) - cache[1].nbytes

    with mk.patch():
        cache = steps.prefilled(model)
        before, after = held_after(2048), held_after(20_480)
        assert steps.replays(model) > 22_000
    assert (after - before < [2**18, 2**23]).all()
