"""How `make` finds a Python and looks after .venv, with shell scripts in the place of Pythons."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# It answers the few things that are asked of a Python, and notes in `log` what would take long.
STAND_IN = """#!/bin/sh
case "$*" in
*version_info*) if [ {minor} -ge 11 ]; then echo "$0"; fi ;;
*sys.prefix*) [ -e .venv/pyvenv.cfg ] ;;
"-m venv .venv")
  mkdir -p .venv/bin && ln -s "$0" .venv/bin/python && touch .venv/pyvenv.cfg
  [ ! -e no-ensurepip ] && touch .venv/pip .venv/bin/activate && echo "venv 3.{minor}" >>log ;;
"-m ensurepip") touch .venv/pip && echo ensurepip >>log ;;
"-m pip --version") [ -e .venv/pip ] ;;
"-m pip install"*) [ -e .venv/pip ] && echo "install 3.{minor}" >>log ;;
*) exit 2 ;;
esac
"""


class Machine:
    """A clone, and a PATH that has no Python but those which a test installs."""

    def __init__(self, folder):
        self.folder, self.clone = folder, folder / "my clone"
        self.venv = self.clone / ".venv"
        self.clone.mkdir()
        for name in ("Makefile", "scripts"):
            (self.clone / name).symlink_to(ROOT / name)
        (self.clone / "pyproject.toml").touch()
        (folder / "usr bin").mkdir()
        for tool in ("make", "dirname", "cat", "rm", "mkdir", "ln", "touch"):
            (folder / "usr bin" / tool).symlink_to(shutil.which(tool))
        self.set_system("Darwin")
        self.apple_python = self.install("usr bin/python3", 9)

    def set_system(self, name):
        uname = self.folder / "usr bin/uname"
        uname.write_text(f"#!/bin/sh\necho {name}\n")
        uname.chmod(0o755)

    def install(self, name, minor):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(STAND_IN.format(minor=minor))
        path.chmod(0o755)
        return path

    def make_old_venv(self, python):
        """A whole .venv with its packages, made long ago and still up to date."""
        subprocess.run([python, "-m", "venv", ".venv"], cwd=self.clone, check=True)
        (self.venv / ".lm").touch()
        (self.venv / "old file").touch()
        for name in ("pyproject.toml", ".venv/pyvenv.cfg", ".venv/.lm"):
            os.utime(self.clone / name, (1e9, 1e9))
        (self.clone / "log").unlink()

    def make(self, *arguments):
        path = f"{self.folder / 'usr bin'}:{self.folder / 'brew bin'}"
        return subprocess.run(
            ["make", "--silent", ".venv/.lm", *arguments],
            cwd=self.clone,
            env={"PATH": path, "HOME": str(self.folder)},
            capture_output=True,
            text=True,
        )

    def work_done_by_make(self, *arguments):
        done, log = self.make(*arguments), self.clone / "log"
        assert (done.returncode, done.stdout) == (0, ""), done.stderr
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def mac(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("name", ["python3", "python3.13"])
def test_it_says_what_to_install_and_then_a_retry_works(mac, name):
    done = mac.make()
    assert done.returncode
    assert "brew install python" in done.stderr
    assert not mac.venv.exists()
    mac.install(f"brew bin/{name}", 13)
    assert mac.work_done_by_make() == ["venv 3.13", "install 3.13"]


@pytest.mark.parametrize("fault", ["too old", "gone", "half made", "no configuration"])
def test_a_stale_venv_is_replaced(mac, fault):
    python = mac.install("elsewhere/python3", 9 if fault == "too old" else 11)
    mac.make_old_venv(python)
    lost = {
        "gone": [python],
        "half made": [mac.venv / "pip", mac.venv / "bin/activate"],
        "no configuration": [mac.venv / "pyvenv.cfg"],
    }
    for file in lost.get(fault, []):
        file.unlink()
    mac.install("brew bin/python3.12", 12)
    assert mac.work_done_by_make() == ["venv 3.12", "install 3.12"]
    assert not (mac.venv / "old file").exists()


@pytest.mark.parametrize(("system", "extras"), [("Darwin", "lm"), ("Linux", "cpu,lm")])
def test_the_demo_installs_jax_only_off_a_mac(mac, system, extras):
    mac.set_system(system)
    assert f'--editable ".[{extras}]"' in mac.make("--dry-run", "demo").stdout


def test_a_healthy_venv_is_left_alone(mac):
    mac.make_old_venv(mac.install("elsewhere/python3", 11))
    assert mac.work_done_by_make() == []
    assert mac.work_done_by_make(f"PYTHON={mac.install('brew bin/python3', 13)}") == []
    assert mac.make(f"PYTHON={mac.apple_python}").returncode
    (mac.venv / "pip").unlink()
    assert mac.work_done_by_make() == ["ensurepip"]
    assert (mac.venv / "old file").exists()


@pytest.mark.parametrize("name", ["{}/my pythons/python", "~/'my pythons'/python"])
def test_python_names_the_interpreter(mac, name):
    mac.install("brew bin/python3", 13)
    mac.install("my pythons/python", 11)
    done = mac.work_done_by_make(f"PYTHON={name.format(mac.folder)}")
    assert done == ["venv 3.11", "install 3.11"]


@pytest.mark.parametrize("name", ["python3", "no such python"])
def test_a_wrong_python_is_refused_and_nothing_is_deleted(mac, name):
    mac.install("brew bin/python3.13", 13)
    mac.make_old_venv(mac.apple_python)
    done = mac.make(f"PYTHON={name}")
    assert done.returncode
    assert f"PYTHON={name} is not a working Python of 3.11 or newer" in done.stderr
    assert (mac.venv / "old file").exists()


def test_a_venv_that_cannot_be_finished_is_not_left_behind(mac):
    mac.install("brew bin/python3", 11)
    (mac.clone / "no-ensurepip").touch()
    done = mac.make()
    assert done.returncode
    assert "python3-venv" in done.stderr
    assert not mac.venv.exists()
