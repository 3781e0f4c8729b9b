"""The code in the README, the docs and the notebooks runs, and the docs cover the public names."""

import doctest
import re

import pytest

import pure_embed as pe
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code_of(page)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("public", [pe.lookup, pe.update, pe.Columns, pe.scan], ids=lambda public: public.__name__)
def test_the_example_in_a_docstring_runs(public):
    (example,) = [found for found in doctest.DocTestFinder().find(public, globs={}) if found.examples]
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_public_name_is_in_the_api_page():
    modules = [name for name in pe.__all__ if hasattr(getattr(pe, name), "__all__")]
    names = [*pe.__all__, *(name for module in modules for name in getattr(pe, module).__all__)]
    assert [
        name for name in names if not re.search(rf"`(\w+\.)?{name}\b", (ROOT / "docs" / "api.md").read_text())
    ] == []


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_in_a_real_kernel_and_is_committed_with_its_plot(path):
    notebook = pytest.importorskip("nbformat").read(path, 4)

    def plots():
        return sum(
            "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
        )

    committed = plots()
    pytest.importorskip("nbclient").execute(notebook, timeout=600)
    assert plots() == committed > 0
