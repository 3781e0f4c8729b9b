"""Imports run one way, and a name means one thing. The source is read, so lazy and type-checking imports count."""

import ast
import collections
import graphlib
import importlib.util
import re

import pytest

from helpers import ROOT

KERNELS = """
    private_torch sources define_operator headroom memory noise collectives rules call reference gpu_errors cpu cuda
    devices keyed sharded operators compiler
"""
PRIVATE = """
    _base _purity _random _history _optim _tables _ids _lookup _dense _stacks _retrieval _training _compile _scan
    _sweeps _rows _serving _deltas _checkpoint _convert _distributed
"""
PUBLIC = "random retrieval schedules dense sparse convert distributed pickles"
# Each may import those before it.
LAYERS = [
    "pure_embed_kernels",
    *(f"pure_embed_kernels.{name}" for name in KERNELS.split()),
    *(f"pure_embed.{name}" for name in f"{PRIVATE} {PUBLIC}".split()),
    "pure_embed",
    "pure_embed.examples",
]
FILES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root, package in ((ROOT, "pure_embed"), (ROOT / "kernels", "pure_embed_kernels"))
    for path in sorted((root / package).rglob("*.py"))
}


def nodes_of(module):
    return ast.walk(ast.parse(FILES[module].read_text()))


def imports_of(module):
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base for alias in node.names}
    return found & FILES.keys()


def layer_of(module):
    return LAYERS.index(".".join(module.split(".")[:2]))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    modules = [module for module in FILES if layer_of(module) == layer_of(layer)]
    assert modules
    assert [(m, other) for m in modules for other in imports_of(m) if layer_of(other) > layer_of(layer)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter({m: imports_of(m) for m in FILES}).static_order()) == FILES.keys()


def test_no_two_classes_of_the_library_share_a_name():
    library = [module for module in FILES if not module.startswith("pure_embed.examples")]
    names = [node.name for module in library for node in nodes_of(module) if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_every_private_folder_has_the_underscore_by_which_jit_drops_its_guards():
    folders = {module.split(".")[1] for module in FILES if module.startswith("pure_embed.") and module.count(".") > 1}
    assert {name for name in folders if not name.startswith("_")} == {"examples"}


def test_nothing_asks_torch_whether_any_thread_is_compiling():
    users = {module for module, path in FILES.items() if "torch.compiler.is_compiling" in path.read_text()}
    assert users == {"pure_embed_kernels.private_torch.modes", "pure_embed._compile.graph_cache"}  # the last probes it


def test_only_one_folder_names_the_private_modules_of_torch():
    private = re.compile(r"^\s*(from|import) torch[\w.]*\._|(?<![\"'\w])torch(\.\w+)*\._[A-Za-z]", re.MULTILINE)
    users = {".".join(module.split(".")[:2]) for module, path in FILES.items() if private.search(path.read_text())}
    assert users == {"pure_embed_kernels.private_torch"}
