"""Features compose: see `composition.py`. The manual shows the table of the few refusals."""

import gc
import re

import pytest
import torch

import pure_embed as pe
from composition import (
    BAGS,
    COMPILED,
    DETACHING,
    KINDS,
    OPERATIONS,
    READING_IN_A_LOSS,
    REFUSALS,
    TRAITS,
    BufferName,
    assert_composes,
    gradient_of_a_run,
    refusals_of,
    slope_in_a_loss,
    title,
    total,
)
from helpers import ROOT, assert_same, tree_map
from launching import outcomes_on_ranks
from pure_embed._history.undo_store import Record


def is_exhaustive(operation, traits):
    """Compiling is slow, and so is starting ranks."""
    if operation in COMPILED:
        return traits not in ((), ("keyed",))
    if len(traits) == 2 and {"half precision", "global decay"} & set(traits):  # which have kernels of their own
        return traits[0] not in ("keyed", "in a folder")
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


EAGER = [each for each in OPERATIONS if each not in COMPILED]
# The others round to a few bits, or choose among rows.
SMOOTH = [each for each in EAGER if each not in ("quantize", "retrieval.top_k")]
WITHOUT_AN_UPDATE = (
    *("lookup", "restrict", "retrieval.top_k", "with_weights", "with_rows", "resize", "stack", "freeze", "quantize"),
    *("save", "load(mmap=True)", "diff", "copy.deepcopy", "pickle", "convert.to_torch"),
)


def widened(tree):
    return tree_map(lambda leaf: leaf.detach().double(), tree)


@pytest.mark.parametrize("operation", SMOOTH)
def test_half_precision_gives_nearly_the_result_of_float32(operation, tmp_path):
    half, plain = BufferName(("half precision",), tmp_path), BufferName((), tmp_path)
    got, want = (widened(OPERATIONS[operation](kind, kind.trained(1))) for kind in (half, plain))
    assert_same(got, want, 5e-3)


@pytest.mark.parametrize("operation", WITHOUT_AN_UPDATE)
def test_global_decay_gives_the_result_of_rows_that_have_decayed(operation, tmp_path):
    decaying, plain = BufferName(("global decay",), tmp_path), BufferName((), tmp_path)
    emb = decaying.trained(1)
    decayed = pe.with_weights(plain.trained(3), decaying.contents(emb)[0])
    assert not torch.allclose(decayed.table("a"), emb.table("a"))
    assert_same(OPERATIONS[operation](decaying, emb), OPERATIONS[operation](plain, decayed), 1e-5)


@pytest.mark.parametrize("traits", [(), ("keyed",), ("padded",)], ids=str)
@pytest.mark.parametrize("operation", READING_IN_A_LOSS)
def test_inside_a_loss_an_operation_that_reads_has_its_gradient(operation, traits, tmp_path):
    kind = BufferName(traits, tmp_path)
    by_gradient, by_differences = slope_in_a_loss(operation, kind, kind.trained(1))
    assert by_gradient > 0.1
    assert_same(by_gradient, by_differences, 1e-2)


@pytest.mark.parametrize("operation", sorted(OPERATIONS.keys() - {*READING_IN_A_LOSS, *DETACHING}))
def test_inside_a_loss_an_operation_that_would_lose_the_gradient_is_refused(operation, tmp_path):
    kind = BufferName((), tmp_path)
    with pytest.raises(ValueError, match=r"A loss (can only )?read"):
        slope_in_a_loss(operation, kind, kind.trained(1))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_inside_a_loss_an_operation_on_another_state_gives_its_usual_result(operation, tmp_path):
    kind, results = BufferName((), tmp_path), []
    emb = kind.trained(1)
    before = kind.contents(emb)

    def loss(taped):
        results.append(widened(OPERATIONS[operation](kind, emb)))
        return total(pe.lookup(taped, BAGS))

    later = pe.apply_gradients(emb, pe.value_and_grad(loss)(emb)[1])
    assert_same(results[0], widened(OPERATIONS[operation](kind, emb)), 1e-5)
    assert_same(kind.contents(emb), before)
    ones = {name: torch.ones_like(rows) for name, rows in pe.lookup(emb, BAGS).items()}
    assert_same(later, pe.update(emb, BAGS, ones), 1e-6)


TRAINABLE = [(), ("keyed",), ("in a folder",), ("half precision",), ("global decay",)]


@pytest.mark.parametrize(
    ("operation", "traits"),
    [
        pytest.param(each, traits, id=title(each, traits), marks=[pytest.mark.exhaustive] * bool(traits))
        for traits in TRAINABLE
        for each in OPERATIONS
        if each != "patch" and not refusals_of(each, traits)  # a delta fits only the first state
    ],
)
def test_an_operation_between_training_and_its_backward_pass_changes_no_gradient(operation, traits, tmp_path):
    kind = BufferName(traits, tmp_path)
    want = gradient_of_a_run(kind, kind.trained(1), meanwhile=lambda _: None)
    assert want != 0
    assert gradient_of_a_run(kind, kind.trained(1), lambda emb: OPERATIONS[operation](kind, emb)) == want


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
@pytest.mark.parametrize("operation", EAGER)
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
