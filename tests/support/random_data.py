"""Random examples in every form that is accepted, beside the same examples in plain lists."""

import pickle
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse
import torch
from torch.utils.data import DataLoader

import oracle
import pure_embed as pe

ROWS, DIM = 20, 4


class Sources:
    """Makes the forms, and can afterwards write over all the memory that they were made from."""

    def __init__(self, choose):
        self.choose = choose
        self.writable = []

    def kept(self, source):
        self.writable.append(source)
        return source

    def overwrite(self):
        for source in self.writable:
            source[:] = [1] * len(source) if isinstance(source, list) else 1

    def array(self, values, dtypes):
        array = np.array(values, self.choose.choice(dtypes))
        views = [array, np.repeat(array, 2, axis=0)[::2], array[::-1].copy()[::-1], np.asfortranarray(array)]
        return self.kept(self.choose.choice(views))

    def series(self, values, dtype=None):
        index = self.choose.sample(range(len(values)), len(values))
        return pd.Series(values, index=index, dtype=dtype, copy=False)

    def arrow(self, values, kind, filler):
        """Slices and chunks share buffers that hold more than their own values."""
        whole, cut = pa.array([filler, *values, filler], kind)[1:-1], self.choose.randint(0, len(values))
        return self.choose.choice([whole, pa.chunked_array([whole[:cut], whole[cut:]], kind)])

    def column(self, values, dtypes):
        def native():
            return self.kept(np.array(values, dtypes[0]))

        forms = [
            lambda: torch.from_numpy(np.array(values, dtypes[0])),
            lambda: self.kept(list(values)),
            lambda: self.array(values, dtypes),
            lambda: self.series(native()),
            lambda: self.series(values, dtypes[0].capitalize()),
            lambda: pa.array(native()),
            lambda: self.arrow(values, pa.from_numpy_dtype(dtypes[0]), filler=3),
            lambda: pl.Series(native()),
        ]
        return self.choose.choice(forms)()

    def ids(self, values):
        return self.column(values, ["int64", "int32", "uint8", "int16", "uint64", ">i4"])

    def labels(self, values):
        return self.column(values, ["float64", "float32", ">f8"])

    def lists(self, bags, dtype):
        item = pa.from_numpy_dtype(dtype)
        with_missing = [bag or self.choose.choice([[], None]) for bag in bags]
        forms = [
            lambda: self.kept([self.kept(list(bag)) for bag in bags]),
            lambda: [self.kept(np.array(bag, dtype)) for bag in bags],
            lambda: self.series(with_missing, object),
            lambda: self.series([self.kept(np.array(bag, dtype)) for bag in bags], object),
            lambda: self.series(with_missing, pd.ArrowDtype(pa.list_(item))),
            lambda: self.arrow(with_missing, self.choose.choice([pa.list_, pa.large_list])(item), filler=[3, 3]),
            lambda: pl.from_arrow(pa.array(with_missing, pa.list_(item))),
        ]
        return self.choose.choice(forms)()

    def bags(self, bags):
        values, offsets = _end_to_end(bags, torch.int64)
        forms = [
            lambda: pe.Jagged(values, offsets),
            lambda: pe.Jagged(torch.cat([values, torch.tensor([3, 3])]).int(), offsets.int()),
            lambda: pe.Jagged(self.array(values.tolist(), ["int64"]), self.array(offsets.tolist(), ["int32"])),
            lambda: torch.nested.nested_tensor_from_jagged(values, offsets),
            *[lambda: self.lists(bags, "int64")] * 6,
        ]
        return self.choose.choice(forms)()

    def matrix(self, bags):
        forms = [
            lambda: torch.tensor(bags),
            lambda: self.array(bags, ["int64", "int32"]),
            lambda: self.arrow(bags, pa.list_(pa.int64(), 2), filler=[3, 3]),
            lambda: pl.Series(bags, dtype=pl.Array(pl.Int64, 2)),
            lambda: self.bags(bags),
        ]
        return self.choose.choice(forms)()

    def weighted(self, bags, weights):
        (values, offsets), (flat, _) = _end_to_end(bags, torch.int64), _end_to_end(weights, torch.float32)
        forms = [
            lambda: pe.Jagged(values, offsets, flat),
            lambda: pe.Jagged(self.lists(bags, "int64"), weights=self.lists(weights, "float32")),
            lambda: self.sparse(values, offsets, flat),
        ]
        return self.choose.choice(forms)()

    def sparse(self, values, offsets, weights):
        kind = self.choose.choice([scipy.sparse.csr_array, scipy.sparse.csr_matrix])
        data = weights.numpy().astype(self.choose.choice(["float32", "float64", "int32"]))
        matrix = kind((data, values.numpy(), offsets.numpy()), shape=(len(offsets) - 1, ROWS))
        self.kept(matrix.data)
        return matrix.asformat(self.choose.choice(["csr", "csr", "coo", "csc", "lil", "dok"]))


def _end_to_end(bags, dtype):
    values = torch.tensor([each for bag in bags for each in bag], dtype=dtype)
    return values, torch.tensor([0, *map(len, bags)]).cumsum(0)


def random_example(choose, longest):
    weighted = [choose.randrange(ROWS) for _ in range(choose.randint(0, longest))]
    return {
        "one": choose.randrange(ROWS),
        "pair": [choose.randrange(ROWS), choose.randrange(ROWS)],
        "bag": [choose.randrange(ROWS) for _ in range(choose.randint(0, longest))],
        "weighted": weighted,
        "weights": [float(choose.randint(0, 3)) for _ in weighted],
        "label": choose.randint(0, 40) / 4,
    }


def as_batch(examples, sources):
    columns = {name: [each[name] for each in examples] for name in examples[0]}
    ids = {
        "one": sources.ids(columns["one"]),
        "pair": sources.matrix(columns["pair"]),
        "bag": sources.bags(columns["bag"]),
        "weighted": sources.weighted(columns["weighted"], columns["weights"]),
    }
    frames = [pd.DataFrame, pl.DataFrame, pa.table]
    if sources.choose.random() < 0.2 and any(columns["bag"]):
        ids = sources.choose.choice(frames)({name: columns[name] for name in ("one", "pair", "bag")})
    return pe.Batch(ids, {"label": sources.labels(columns["label"]), "for all": 2.0})


def chosen(batch, examples, choose):
    """Takes the same examples from both."""
    count = len(examples)
    cut = slice(choose.randint(-count, count), choose.choice([None, -1, count // 2, count + 2]), choose.choice([1, 2]))
    places = [choose.randrange(-count, count) for _ in range(choose.randint(0, 5) * bool(count))]
    mask = [choose.random() < 0.6 for _ in examples]
    by_places, by_mask = [examples[at] for at in places], [each for each, on in zip(examples, mask, strict=True) if on]
    options = [
        (cut, examples[cut]),
        (places, by_places),
        (torch.tensor(places, dtype=torch.int64), by_places),
        (np.array(places, dtype="int32"), by_places),
        (torch.tensor(mask, dtype=torch.bool), by_mask),
        (np.array(mask, dtype=bool), by_mask),
    ]
    index, kept = choose.choice(options)
    print("at", index)
    return batch[index], kept


def pickled(batch, examples, choose):
    return pickle.loads(pickle.dumps(batch)), examples


def loaded(batch, examples, choose):
    if not examples:
        return batch, examples
    return next(iter(DataLoader(batch, batch_size=len(examples)))), examples


def assert_holds(emb, batch, examples, choose):
    assert len(batch) == len(examples)
    assert list(map(float, batch.inputs["label"])) == [each["label"] for each in examples]
    table = emb.table("t").double().numpy()
    for name, got in pe.lookup(emb, pe.pack(emb, batch.ids) if choose.random() < 0.3 else batch.ids).items():
        bags = [[each[name]] if name == "one" else each[name] for each in examples]
        weights = [
            each["weights"] if name == "weighted" else [1.0] * len(bag)
            for each, bag in zip(examples, bags, strict=True)
        ]
        pairs = [list(zip(*both, strict=True)) for both in zip(bags, weights, strict=True)]
        want = oracle.pool(table, pairs, emb.features[name].pooling)
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-5, atol=1e-5, err_msg=name)


def check(seed, _folder=None):
    choose = random.Random(seed)
    features = {name: pe.Feature("t", pooling=choose.choice(["sum", "mean", "max"])) for name in ("one", "pair", "bag")}
    emb = pe.init({"t": pe.Table(ROWS, DIM)}, features | {"weighted": pe.Feature("t")}, pe.sgd())
    longest = choose.choice([0, 1, 3, 3])
    examples = [random_example(choose, longest) for _ in range(choose.randint(1, 6))]
    sources = Sources(choose)
    batch = as_batch(examples, sources)
    sources.overwrite()
    assert_holds(emb, batch, examples, choose)
    for _ in range(3):
        batch, examples = choose.choice([chosen, chosen, chosen, pickled, loaded])(batch, examples, choose)
        assert_holds(emb, batch, examples, choose)
