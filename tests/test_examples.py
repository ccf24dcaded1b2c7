"""The Python in the manual and the notebooks runs."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if BLOCK.search(path.read_text())
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_manual(page, capsys):
    exec("\n".join(BLOCK.findall(page.read_text())), {})
    assert capsys.readouterr().out


@pytest.mark.notebook
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    """Each makes its own assertions."""
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
