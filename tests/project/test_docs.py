"""The code in the README, the docs and the notebooks runs, and the docs cover the public names."""

import doctest
import inspect
import re
import sys
import types

import pytest
import torch

import pure_embed as pe
from helpers import ROOT, code_of
from pure_embed.examples import data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NO_PAGES_SEED = 271828


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code_of(page)
    name = f"example_{PAGES.index(page)}"  # the compiler keeps each module that it has met, by its name
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    unseeded = torch.manual_seed(NO_PAGES_SEED).get_state()
    exec(compile(code_of(page), str(page), "exec"), vars(module))
    # A reader's generator is in any state, so a page that draws from it must seed it.
    assert torch.initial_seed() != NO_PAGES_SEED or torch.equal(torch.get_rng_state(), unseeded)


def public_names(module=pe, prefix=""):
    for name in module.__all__:
        member = getattr(module, name)
        yield from public_names(member, f"{name}.") if inspect.ismodule(member) else [(prefix + name, member)]


PUBLIC = dict(public_names()) | {"examples.data.load_ratings": data.load_ratings}
FUNCTIONS = [name for name, member in PUBLIC.items() if inspect.isfunction(member)]
NEEDS = {"convert.from_fbgemm": "fbgemm_gpu", "convert.from_torchrec": "torchrec"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_has_every_argument_the_result_and_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    listed = re.findall(r"^    (\w+): ", text.partition("Args:")[2].partition("Returns:")[0], re.MULTILINE)
    assert listed == list(inspect.signature(PUBLIC[name]).parameters)
    assert ("\nReturns:\n" in text, "\nExample:\n    >>> " in text) == (True, True)


@pytest.mark.parametrize("name", [name for name, member in PUBLIC.items() if ">>>" in member.__doc__])
def test_the_example_in_a_docstring_runs(name, tmp_path, monkeypatch):
    pytest.importorskip(NEEDS.get(name, "torch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"pe": pe, "torch": torch}, name, "", 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)


def test_the_api_page_has_every_public_name_in_full():
    quoted = re.findall(r"`(?:pure_embed\.)?([\w.]+)(?=[(`])", (ROOT / "docs" / "api.md").read_text())
    assert PUBLIC.keys() - set(quoted) == set()


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.exhaustive
def test_a_notebook_runs_in_a_real_kernel_and_is_committed_with_its_plot(path):
    notebook = pytest.importorskip("nbformat").read(path, 4)

    def plots():
        return sum(
            "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
        )

    committed = plots()
    pytest.importorskip("nbclient").execute(notebook, timeout=600)
    assert plots() == committed > 0


def anchors_of(page):
    headings = re.findall(
        r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE), re.MULTILINE
    )
    return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_of_a_page_leads_to_a_heading(page):
    links = re.findall(r"\]\(([\w./-]*\.md)?#?([\w-]*)\)", page.read_text())
    assert [
        (name, anchor) for name, anchor in links if anchor not in anchors_of(page.parent / (name or page.name))
    ] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text().partition("## Docs")[2])
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_each_file_that_the_page_for_developers_names_is_there():
    sources = [path for folder in ("pure_embed", "kernels", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "development.md").read_text())
    assert (len(named) > 50, [name for name in named if not any(path.match(name) for path in sources)]) == (True, [])
