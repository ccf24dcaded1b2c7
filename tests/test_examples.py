"""The Python in the manual and the notebooks runs."""

import json
import re
from pathlib import Path

import numpy as np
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


def test_notebook():
    cells, names = json.loads((ROOT / "notebooks/gated_delta.ipynb").read_text())["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    np.testing.assert_allclose(names["state"][0, 0, 0, :4], [99, 2.5, 7.5, 20], rtol=3e-3)
