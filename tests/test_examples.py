"""The Python in the manual and the notebooks runs, and the names and links that they show exist."""

import pkgutil
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
NAME = re.compile(r"(?<![\w./])(?:mk|mlxkernels)((?:\.\w+)+)")
LINK = re.compile(r"(?<!\w)\[[^]]*\]\(([\w./-]*)#?([\w-]*)\)")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]


def test_every_name_in_the_manual_exists():
    names = {f"mlxkernels{name}" for page in PAGES for name in NAME.findall(page.read_text())}
    assert "mlxkernels.lm.paged_cache" in names
    for name in sorted(names):
        pkgutil.resolve_name(name)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("notebooks/*.ipynb"))],
    ids=lambda x: x.name,
)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in LINK.findall(page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda path: path.name)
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
