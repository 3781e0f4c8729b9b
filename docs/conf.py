"""Sphinx's settings, for `make docs`. The README is the first page."""

import re
from typing import Any

import pure_embed

project = "pure_embed"
version = pure_embed.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
html_sidebars = {"**": ["about.html", "searchfield.html", "navigation.html"]}


def _add_contents(_app: Any, name: str, source: list[str]) -> None:
    """Sphinx needs its own list of the pages, in the order of the README's."""
    if name == root_doc:
        pages = dict.fromkeys(re.findall(r"\]\((docs/[\w-]+)\.md\)", source[0].partition("## Docs")[2]))
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "docs/reference", "CHANGELOG", "```"])


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
