"""The default number of threads, on made-up trees of sysfs and of cgroups."""

import os
import platform

import pytest

from mlxkernels.core import environment, hardware


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this a Linux machine with these files, whose process may run on these CPUs."""

    def make(files, cpus):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: cpus, raising=False)

    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_DEVICES", tmp_path)
    monkeypatch.delenv("MLXKERNELS_THREADS", raising=False)
    for name in ("cpu_quotas", "_linux_cores", "_mac_cores"):
        monkeypatch.setattr(hardware, name, getattr(hardware, name).__wrapped__)  # without a cache
    return make


def for_each_cpu(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


SIBLINGS = "topology/thread_siblings_list"
SMT = for_each_cpu(SIBLINGS, ["0,4", "1,5", "2,6", "3,7"] * 2)
HYBRID = for_each_cpu(SIBLINGS, ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7])
HYBRID |= {"cpu_atom/cpus": "4-6,7"}
ARM = for_each_cpu(SIBLINGS, range(8))
ARM |= for_each_cpu("cpu_capacity", [400, 400, 400, 400, 850, 850, 850, 1024])


@pytest.mark.parametrize(
    ("files", "cpus", "threads"),
    [
        pytest.param(SMT, range(8), 4, id="SMT"),
        pytest.param(SMT, [0, 4, 5, 6], 3, id="SMT under a mask"),
        pytest.param(HYBRID, range(8), 2, id="Intel hybrid"),
        pytest.param(HYBRID, [4, 5, 7], 3, id="Intel's efficiency cores alone"),
        pytest.param(ARM, range(8), 4, id="three kinds of Arm cores"),
        pytest.param(ARM, range(3), 3, id="Arm's little cores alone"),
        pytest.param({}, range(6), 6, id="no sysfs"),
    ],
)
def test_threads_are_the_physical_performance_cores(machine, files, cpus, threads):
    machine(files, cpus)
    assert (environment.threads(), hardware.logical_cpus()) == (threads, len(cpus))


@pytest.mark.parametrize(
    ("own", "files", "threads", "compilers"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64, 64),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, 64),
    ],
    ids=["parent", "half a core", "none", "version 1", "version 1, none"],
)
def test_threads_stay_within_a_cgroup_quota(machine, own, files, threads, compilers):
    machine(files | {"own": own}, range(64))
    assert (environment.threads(), hardware.logical_cpus()) == (threads, compilers)


@pytest.mark.parametrize(
    ("answers", "threads"),
    [({"hw.perflevel0.physicalcpu": "8", "hw.physicalcpu": "12"}, 8), ({"hw.physicalcpu": "6"}, 6)],
    ids=["Apple silicon", "Intel"],
)
def test_threads_on_a_mac(machine, monkeypatch, answers, threads):
    machine({}, range(12))
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(hardware, "_sysctl", lambda name: answers.get(name, ""))
    assert environment.threads() == threads
