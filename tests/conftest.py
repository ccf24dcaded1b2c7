# ruff: noqa: E402
import os

# MLX otherwise rounds float32 matrix operands to 11 bits on an M5 and on CUDA.
os.environ["MLX_ENABLE_TF32"] = "0"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["MLXKERNELS_AUTOTUNE"] = "0"  # no test may depend on which kernel was faster
os.environ["MLXKERNELS_TUNING"] = os.path.join(os.path.dirname(__file__), "no such file")
for name in (
    "MLXKERNELS_BACKEND",
    "MLXKERNELS_NATIVE",
    "GATED_DELTA_CHUNK",
    "MLX_GATED_DELTA_CHUNK",
):
    os.environ.pop(name, None)

import gc
import sys
from collections import Counter
from importlib import import_module

import hypothesis
import jax
import mlx.core as mx
import pytest

pytest.register_assert_rewrite("tests.support")

import mlxkernels as mk
from mlxkernels.core import errors, hardware
from mlxkernels.lm.step import compiled
from mlxkernels.metal.sim import generated, static
from mlxkernels.portable.cuda import nvrtc
from mlxkernels.runtime import (
    autotune,
    first_use,
    graphs,
    plans,
    registry,
    timing,
)
from tests.support import (
    executions,
    gpu_features,
)
from tests.support.cases import GLA, PRODUCT, RELATIVES
from tests.support.gpu import (
    Gpu,
    forget_races,
    stock_kernels,
)
from tests.support.targets import NATIVE, targets_of

executions.install()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=registry.BACKEND_NAMES,
        help="run only the contract tests of this back end; may be repeated",
    )
    parser.addoption(
        "--require-metal",
        action="store_true",
        help="fail if a Metal test skips, unless for want of nax, simdgroup matrices or bfloat",
    )
    parser.addoption("--require-clang", action="store_true", help="fail if clang is missing")
    parser.addoption("--require-nvrtc", action="store_true", help="fail if NVRTC is missing")
    parser.addoption("--require-xcrun", action="store_true", help="fail without `xcrun metal`")
    parser.addoption("--mlx-source", help="a checkout of MLX, for the headers of its CUDA wrapper")


def pytest_configure(config):
    # Compiling is most of the quick suite's time. `make test-full` keeps XLA's optimiser on.
    if config.option.markexpr.startswith("not full"):
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version__.startswith("0.10."):  # XLA aborts on a flag that it does not know
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def _marks(target):
    if target.backend == "metal":
        yield pytest.mark.metal
        if target.variant == "nax" and mx.metal.is_available() and not mx.metal.is_nax_available():
            yield pytest.mark.skip(reason=gpu_features.NO_NAX)
    if target.variant == "native" and mk.device.current("jax").platform != "cpu":
        yield pytest.mark.skip(reason="the C++ kernels serve JAX on a CPU only")


def _compiles_little(target):
    """XLA compiles for every shape, so in `make test` it takes the tests marked `quick=bool`."""
    return target.kind == "mlx"


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs on its module's TARGETS, or on every kernel of its OPS."""
    if "target" not in metafunc.fixturenames or _is_parametrised(metafunc, "target"):
        return
    marker = metafunc.definition.get_closest_marker("targets")
    given = marker.kwargs if marker else {}
    where, quick = given.get("where", bool), given.get("quick", _compiles_little)

    def marks_of(target, op=None):
        yield from _marks(target)
        # These targets run the delta rule's own kernels, which its tests cover on every push.
        is_borrowed = op in (PRODUCT, GLA) and target.variant in ("nax", "mma")
        if not quick(target) or (is_borrowed and quick is not bool):
            yield pytest.mark.full
        is_later = op in RELATIVES and (target != NATIVE or quick is not bool)
        if is_later or target.backend == "cuda-sim" or (target.is_simulated and quick is not bool):
            yield pytest.mark.all_kernels

    def parameters(targets, *rest):
        for target in filter(where, targets):
            marks = list(marks_of(target, *rest))
            yield pytest.param(*rest, target, marks=marks, id="-".join(map(str, [*rest, target])))

    if ops := getattr(metafunc.module, "OPS", None):
        pairs = [pair for op in ops for pair in parameters(targets_of(str(op)), op)]
        metafunc.parametrize(("op", "target"), pairs)
    else:
        metafunc.parametrize("target", list(parameters(metafunc.module.TARGETS)))


def _is_parametrised(metafunc, name):
    return any(mark.args[0] == name for mark in metafunc.definition.iter_markers("parametrize"))


def _target_of(item):
    callspec = getattr(item, "callspec", None)
    return callspec and callspec.params.get("target")


def pytest_collection_modifyitems(config, items):
    if backends := config.getoption("--backend"):
        targets = {item: _target_of(item) for item in items}
        kept = {item for item, target in targets.items() if target and target.backend in backends}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    for item in items:
        if item.get_closest_marker("metal") and not mx.metal.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an Apple GPU, and MLX finds no Metal"))
        if item.get_closest_marker("cuda") and mk.device.current("jax").platform != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and JAX finds none"))
    gc.freeze()  # keeps the collection after every test from walking all that was imported


@pytest.fixture(autouse=True, scope="session")
def missing_gpu_features():
    """Tries the GPU once. From then on, a test that launches what it cannot run skips."""
    metal_kernel = mx.fast.metal_kernel
    missing = gpu_features.find_missing(metal_kernel) if mx.metal.is_available() else []
    with pytest.MonkeyPatch.context() as patch:
        if missing:
            patch.setattr(mx.fast, "metal_kernel", gpu_features.skipping(metal_kernel, missing))
        yield missing


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except RuntimeError as error:
        if reason := gpu_features.reason_behind(error, item.funcargs["missing_gpu_features"]):
            pytest.skip(reason)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_required = item.config.getoption("--require-metal") and item.get_closest_marker("metal")
    if is_required and report.skipped:
        message = report.longrepr[2]
        if not gpu_features.may_skip(message, _target_of(item)):
            report.outcome, report.longrepr = "failed", f"Metal is required. {message}"
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where `-rs` would print one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.line(f"{count} x {reason}")


@pytest.fixture(autouse=True)
def _fresh():
    errors._warned.clear()
    plans.forget()
    yield
    mk.device.synchronize()
    mk.device.empty_cache()
    gc.freeze()  # or each collection would walk all that JAX has traced for the tests before it


@pytest.fixture(autouse=True, scope="module")
def _released_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def calls():
    """The kernels that run during the test."""
    with executions.recording() as ran:
        yield ran


def _stop_without_clang(request, reason):
    stop = pytest.fail if request.config.getoption("--require-clang") else pytest.skip
    stop(reason)


@pytest.fixture
def clang(request):
    if static.find_clang() is None:
        _stop_without_clang(request, "the static pass needs clang 17 or newer")


@pytest.fixture
def gpu_clang(request):
    if generated.find_clang() is None:
        reason = "reading generated code needs clang 17 or newer with its AMDGPU target"
        if sys.platform == "darwin":
            pytest.skip(reason)  # Apple's clang has no such target
        _stop_without_clang(request, reason)


@pytest.fixture
def with_nvrtc(request):
    if reason := nvrtc.missing():
        stop = pytest.fail if request.config.getoption("--require-nvrtc") else pytest.skip
        stop(reason)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(hardware, "mlx_platform", lambda: "metal")
    monkeypatch.setattr(mx.fast, "metal_kernel", gpu.metal_kernel)
    monkeypatch.setattr(compiled, "suits_device", lambda: False)
    monkeypatch.setattr(graphs, "compiled_apart", lambda step: step)
    monkeypatch.setattr(mx.metal, "is_nax_available", lambda: gpu.has_nax)
    first_use.verdict.cache_clear()
    yield gpu
    first_use.verdict.cache_clear()


@pytest.fixture
def mac(gpu, monkeypatch, tmp_path):
    """The stand-in GPU, with the libraries' kernels on it, and races that nobody has run yet."""
    import_module("mlx_lm.models.gated_delta"), import_module("mlx_lm.models.ssm")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    for module, name, kernel in stock_kernels():
        monkeypatch.setattr(module, name, kernel)
    monkeypatch.setenv("MLXKERNELS_AUTOTUNE", "1")
    for module in (autotune, timing):
        monkeypatch.setattr(module, "perf_counter", lambda: gpu.clock)
    monkeypatch.setattr(autotune, "_file", lambda key: tmp_path / key)
    monkeypatch.setattr(autotune, "_SHORT_CALLS", 2)  # the made-up clock has no noise
    monkeypatch.setattr(autotune, "_ROUNDS", 2)
    forget_races()
    yield gpu
    forget_races()


@pytest.fixture
def compiling(monkeypatch):
    """The patch compiles a step as it does on Metal, wherever MLX computes."""
    monkeypatch.setattr(compiled, "suits_device", lambda: True)


@pytest.fixture(params=["tape", pytest.param("compiled", marks=pytest.mark.libraries)])
def recorder(request):
    if request.param == "compiled":
        request.getfixturevalue("compiling")
    elif hardware.mlx_platform() != "cpu" or mx.metal.is_available():
        pytest.skip("tapes are for a CPU under Linux")
    return request.param


@pytest.fixture
def patch():
    with mk.patch() as patch:
        yield patch
