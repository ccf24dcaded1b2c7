import ast
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_holds_every_source(tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"mlxkernels/{path.relative_to(ROOT / 'mlxkernels')}"
        for folder in ("", "metal", "portable")
        for path in (ROOT / "mlxkernels" / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and path.name != ".DS_Store"
    }
    assert "mlxkernels/metal/sim/include/metal_stdlib" in expected
    assert names == expected


def test_only_public_modules_lie_at_the_root():
    names = {path.name for path in ROOT.glob("mlxkernels/*.py")}
    assert names == {"__init__.py", "__main__.py", "device.py"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_test_module_is_imported():
    """What tests share belongs in tests/support."""
    paths = list(ROOT.glob("tests/**/*.py"))
    tests = {path.stem for path in paths if path.stem.startswith("test_")}
    found = [(path.name, x) for path in paths for x in imports(path) if tests & {*x.split(".")}]
    assert found == []
