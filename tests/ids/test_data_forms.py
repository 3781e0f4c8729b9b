"""Ids as other libraries hold them, and taking examples from a batch. The oracle is Python's lists."""

import collections
import hashlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import pure_embed as pe
from helpers import assert_close, assert_same, jagged, one_table, run_python

pl, pa, sparse = map(pytest.importorskip, ("polars", "pyarrow", "scipy.sparse"))

BAGS = [[1, 2], [], [3], None, [0, 3]]
SUMS = [[110], [0], [1000], [0], [1001]]
LISTS = {
    "lists": lambda rows: rows,
    "pandas": pd.Series,
    "pandas of arrays": lambda rows: pa.array(rows).to_pandas(),
    "pandas on Arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))),
    "Arrow": pa.array,
    "a slice of Arrow": lambda rows: pa.array([rows[0], *rows, rows[0]])[1:-1],
    "Arrow in chunks": lambda rows: pa.chunked_array([rows[:3], rows[3:]]),
    "polars": pl.Series,
    "a slice of polars": lambda rows: pl.Series([rows[0], *rows])[1:],
}


def table(**options):
    return one_table([1, 10, 100, 1000], **options)


@pytest.mark.parametrize("form", LISTS)
def test_a_column_of_lists_is_bags(form):
    assert_close(pe.lookup(table(), {"f": LISTS[form](BAGS)})["f"], SUMS)
    weighted = pe.Jagged(LISTS[form](BAGS), weights=LISTS[form]([[2, 3], [], [4], None, [5, 6]]))
    assert_close(pe.lookup(table(), {"f": weighted})["f"], [[320], [0], [4000], [0], [6005]])


@pytest.mark.parametrize("form", LISTS)
def test_a_column_of_lists_of_text_is_hashed(form):
    bags = pe.hash_keys(LISTS[form]([["a", "é\0b"], [], ["é"], None, ["a"]]))
    assert_same(bags, pe.Jagged(pe.hash_keys(["a", "é\0b", "é", "a"]), torch.tensor([0, 2, 2, 3, 3, 4])))


@pytest.mark.parametrize(
    "make", [list, np.array, pd.Series, pd.Categorical, pa.array, pl.Series, lambda x: pa.array(x).dictionary_encode()]
)
def test_each_distinct_value_is_hashed_once(make):
    with mock.patch("hashlib.blake2b", wraps=hashlib.blake2b) as hashing:
        keys = pe.hash_keys(make(["b", "a", "b"] * 9))
    digests = [
        int.from_bytes(hashlib.blake2b(x, digest_size=8).digest(), "little", signed=True) for x in (b"b", b"a", b"b")
    ]
    assert (keys.tolist(), hashing.call_count) == (digests * 9, 2)


FRAMES = {"pandas": pd.DataFrame, "Arrow": pa.table, "a record batch": pa.record_batch, "polars": pl.DataFrame}
LOOKUP = pe.jit(pe.lookup)


@pytest.mark.parametrize("lookup", [pe.lookup, LOOKUP], ids=["eager", "jit"])
@pytest.mark.parametrize("form", FRAMES)
def test_a_frame_has_a_feature_in_each_column(form, lookup):
    emb = pe.rebuild(table(), features=dict.fromkeys("fg", pe.Feature("t")))
    frame = FRAMES[form]({"f": BAGS, "g": [0, 1, 2, 3, 0]})
    assert_close(torch.cat(list(lookup(emb, frame).values())), [*SUMS, [1], [10], [100], [1000], [1]])
    assert pe.Columns(["g"], frame).ids.tolist() == [[0], [1], [2], [3], [0]]


@pytest.mark.parametrize("make", [sparse.csr_matrix, sparse.csr_array, sparse.coo_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool])
def test_the_rows_of_a_sparse_matrix_are_weighted_bags(make, dtype):
    dense = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 0, 0]]).astype(dtype)
    assert_close(pe.lookup(table(), {"f": make(dense)})["f"], (dense @ np.array([[1], [10], [100], [1000]])).tolist())
    assert pe.retrieval.top_k(table(), "t", torch.ones(3, 1), 1, exclude=make(dense))[1].tolist() == [[2], [3], [3]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    "make",
    [
        lambda ids: pa.table({"f": ids}),
        lambda ids: pl.from_arrow(pa.table({"f": ids})),
        lambda ids: {"f": pa.ListArray.from_arrays([0, 1, 4], ids)},
        lambda ids: {"f": pl.from_arrow(pa.LargeListArray.from_arrays([0, 1, 4], ids))},
    ],
    ids=["Arrow", "polars", "Arrow lists", "polars lists"],
)
@pytest.mark.filterwarnings("error")
def test_a_batch_does_not_follow_the_memory_beneath_a_column(make, dtype):
    ids = np.arange(4, dtype=dtype)
    batch = pe.Batch(make(ids))
    ids.fill(9)
    assert torch.utils._pytree.tree_leaves(batch)[0].tolist() == [0, 1, 2, 3]


def test_bags_do_not_follow_their_sparse_matrix():
    matrix = sparse.csr_array(np.array([[0, 2.0]]))
    bags = pe.Jagged(matrix)
    matrix.indices[0], matrix.data[0] = 0, 5
    assert (bags.values.tolist(), bags.weights.tolist()) == ([1], [2])


@pytest.mark.parametrize("make", [list, pd.Series, pa.array, pl.Series])
@pytest.mark.parametrize("ids", [[1, None], [[1, None]], [["a"]], [[1.5]]], ids=str)
def test_what_is_no_id_is_refused_by_its_feature(make, ids):
    with pytest.raises(TypeError, match="ids of feature 'f' must be"):
        pe.lookup(table(), {"f": make(ids)})


def test_weights_in_lists_of_other_lengths_are_refused():
    with pytest.raises(ValueError, match="lists of the same lengths"):
        pe.Jagged([[1], [2, 3]], weights=[[1.0, 2.0], [3.0]])


def test_none_of_those_libraries_is_needed():
    program = "import sys; sys.modules.update(pyarrow=None, polars=None); import pure_embed as pe"
    done = run_python("-c", program + "; print(len(pe.hash_keys([['a'], []])), len(pe.Batch({'f': [[1], []]})))")
    assert done.stdout == "2 2\n", done.stderr


PLACES = st.integers(-5, 4)
SELECTIONS = st.slices(5) | st.lists(PLACES) | st.lists(st.booleans(), min_size=5, max_size=5)


@given(rows=st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=5, max_size=5), selection=SELECTIONS)
def test_a_batch_is_sliced_by_examples(rows, selection):
    def batch(places):
        own = [rows[place] for place in places]
        values, offsets = [x for row in own for x in row], np.cumsum([0, *map(len, own)]).tolist()
        numbers = torch.tensor(places, dtype=torch.int64)
        bags = jagged(values, offsets, [float(x) for x in values])
        return pe.Batch({"f": bags, "g": numbers}, (numbers / 2, torch.tensor(7), pe.Columns(["h"], numbers[:, None])))

    places = np.arange(5)[selection].tolist()
    assert_same(batch([*range(5)])[selection], batch(places))
    assert len(batch(places)) == len(places)


def test_a_batch_is_a_dataset():
    data = pe.Batch({"f": BAGS, "g": np.arange(5)}, np.arange(5.0))
    assert_same(list(DataLoader(data, batch_size=3)), [data[:3], data[3:]])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: pe.Batch({"f": BAGS}, torch.ones(4))[:2], ValueError, r"ids\['f'\] has 5 examples, but inputs has 4"),
        (lambda: pe.Jagged(BAGS)[[0, 5]], IndexError, "no example 5 among 5"),
        (lambda: pe.Jagged(BAGS)[torch.ones(2, dtype=torch.bool)], IndexError, "5 examples, but 2 flags"),
        (lambda: pe.Batch({"f": BAGS})["f"], TypeError, "picked by a number"),
    ],
)
def test_a_bad_selection(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def tens(pooling="sum"):
    return one_table([1, 10, 100, 1000], pooling=pooling)


@pytest.mark.parametrize(
    "stored",
    [([1.0, 0.0, 2.0], [1, 3, 2]), ([1.0, 1.0, 1.0], [2, 1, 2]), ([2, 1], [2, 1])],
    ids=["a stored zero", "a repeat", "unsorted counts"],
)
def test_equal_sparse_matrices_give_equal_bags_and_stay_as_they_are(stored):
    entries, columns = stored
    matrix = sparse.csr_array((np.array(entries), columns, [0, len(columns)]), shape=(1, 4))
    bags = pe.Jagged(matrix)
    assert (bags.values.tolist(), bags.weights.tolist()) == ([1, 2], [1, 2])
    assert matrix.indices.tolist() == columns


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "float32[pyarrow]", "category"])
def test_a_missing_number_of_pandas_is_refused(dtype):
    column = pd.Series([1, None], dtype=dtype)
    with pytest.raises(TypeError, match="none missing, but 1 are"):
        pe.Jagged([1, 2], [0, 2], column)


@pytest.mark.parametrize(
    "column",
    [pd.Series([[1], None, None]).iloc[1:], pd.Series([[], pd.NA]), pa.array([[], []]), pl.Series([[], []])],
    ids=["all missing", "NA", "Arrow", "polars"],
)
def test_a_column_without_any_id_has_empty_bags(column):
    assert pe.lookup(tens(), {"f": column})["f"].tolist() == [[0], [0]]


def test_examples_without_weights_are_joined_with_those_that_have_some():
    matrix = sparse.csr_matrix([[0, 2.0], [1, 0], [0, 0]])
    batch = next(iter(DataLoader([pe.Batch({"f": matrix[row]}) for row in range(3)], batch_size=3)))
    assert pe.lookup(tens(), batch.ids)["f"].tolist() == [[20], [1], [0]]


@pytest.mark.parametrize(("selection", "places"), [([2, 0, 1], [2, 0, 1]), (slice(1, 3), [1, 2])])
def test_lists_and_sparse_matrices_among_the_inputs_move_with_their_examples(selection, places):
    inputs = {
        "list": [0, 1, 2],
        "text": [["0"], ["1"], ["2"]],
        "matrix": sparse.coo_array([[0], [1], [2]]),
        "all": (5, 6),
    }
    got = pe.Batch({"f": [0, 1, 2]}, inputs)[selection].inputs
    assert got["list"] == got["matrix"].toarray().ravel().tolist() == places
    assert (got["text"], got["all"]) == ([[str(place)] for place in places], (5, 6))


def test_a_list_among_the_inputs_must_have_a_value_for_each_example():
    with pytest.raises(ValueError, match=r"has 3 examples, but inputs has 2"):
        pe.Batch({"f": [0, 1, 2]}, [5, 6])[:1]


def test_a_next_extra_does_not_follow_the_batch_that_it_came_from():
    step, time = pe.make_step(lambda _, rows, time, extra: pe.with_extra(rows["f"].sum(), time)), torch.zeros(())
    state, _ = step(pe.TrainState(tens(), extra=torch.ones(())), pe.Batch({"f": [1]}, time))
    time += 5
    assert state.extra == 0


NAMES = ["a", "b", "c"]
# For each: how to make the source, how to overwrite it, and how to read a batch's inputs.
OTHER_INPUTS = {
    "an array of text": (lambda: np.array(NAMES), lambda source: source.fill("z"), list),
    "a series of text": (lambda: pd.Series(NAMES), lambda source: source.update(pd.Series(["z"] * 3)), list),
    "a frame": (lambda: pd.DataFrame({"x": NAMES}), lambda source: source.pop("x"), lambda inputs: list(inputs["x"])),
    "a deque": (lambda: collections.deque(NAMES), lambda source: source.rotate(), list),
    "a range": (lambda: range(3), id, lambda inputs: [NAMES[each] for each in inputs]),
    "a sparse matrix": (
        lambda: sparse.csr_array(np.arange(3)[:, None]),
        lambda source: source.data.fill(0),
        lambda inputs: [NAMES[each] for each in inputs.toarray()[:, 0]],
    ),
}


@pytest.mark.parametrize("form", OTHER_INPUTS)
def test_inputs_that_are_no_tensors_are_copied_and_move_with_their_examples(form):
    make, overwrite, read = OTHER_INPUTS[form]
    batch = pe.Batch({"f": torch.arange(3)}, source := make())
    overwrite(source)
    assert read(batch[[2, 1, 0]].inputs) == ["c", "b", "a"]
