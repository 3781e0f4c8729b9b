"""Features compose: see `composition.py`. The manual shows the table of the few refusals."""

import gc
import re

import pytest

import pure_embed as pe
from composition import COMPILED, KINDS, OPERATIONS, REFUSALS, TRAITS, assert_composes, title
from helpers import ROOT
from launching import outcomes_on_ranks
from pure_embed._history.store import Record


def is_exhaustive(operation, traits):
    """Compiling is slow, and so is starting ranks."""
    if operation in COMPILED:
        return traits not in ((), ("keyed",))
    return "sharded" in traits and not {"keyed", "sharded"}.issuperset(traits)


def cells(sharded):
    chosen = [(operation, traits) for traits in KINDS for operation in OPERATIONS if ("sharded" in traits) == sharded]
    return [
        pytest.param(*cell, id=title(*cell), marks=[pytest.mark.exhaustive] * is_exhaustive(*cell)) for cell in chosen
    ]


@pytest.mark.parametrize(("operation", "traits"), cells(sharded=False))
def test_an_operation_gives_the_plain_result(operation, traits, tmp_path):
    assert_composes(operation, traits, tmp_path)


@pytest.mark.parametrize(("operation", "traits"), cells(sharded=True))
def test_an_operation_on_two_ranks_gives_the_plain_result(operation, traits, shared_folder):
    """Processes are slow to start, so one pair runs all the operations of a kind."""
    alike = [each for each in OPERATIONS if is_exhaustive(each, traits) == is_exhaustive(operation, traits)]
    outcomes = outcomes_on_ranks(shared_folder, 2, [title(each, traits) for each in alike])
    assert outcomes[title(operation, traits)] == "passed"


def left_to_the_collector(run):
    """Returns the classes of the objects that only Python's collector of cycles would free."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        run()
        gc.collect()
        return set(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("traits", [(), ("stacked",)], ids=["plain", "stacked"])
@pytest.mark.parametrize("operation", [each for each in OPERATIONS if each not in COMPILED])
def test_an_operation_leaves_no_state_or_record_in_a_cycle(operation, traits, tmp_path):
    """Such a state would count as held, so its records would pile up until a table was copied."""
    assert_composes(operation, traits, tmp_path)  # compiling a kernel leaves cycles of its own
    left = left_to_the_collector(lambda: assert_composes(operation, traits, tmp_path))
    assert not [kind for kind in left if issubclass(kind, pe.Embeddings | Record)]


def test_the_manual_shows_these_refusals():
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs" / "composition.md").read_text().splitlines()]
    table = [row for row in rows if len(row) == 1 + len(TRAITS)]
    cells = {
        (operation, trait.strip()): cell.strip()
        for row in table[2:]
        for operation in re.findall("`(.*?)`", row[0])
        for trait, cell in zip(table[0][1:], row[1:], strict=True)
    }
    assert {operation for operation, _ in cells} == OPERATIONS.keys()
    assert {place for place, cell in cells.items() if cell != "yes"} == REFUSALS.keys()
