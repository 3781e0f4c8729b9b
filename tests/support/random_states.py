"""Random histories of states, beside a model that copies everything and does its maths in float64 NumPy."""

import collections
import copy
import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch
from torch.func import vmap

import oracle
import pure_embed as pe
from helpers import OPTIMIZERS, optimizer

# Each needs kernels of its own, so early seeds draw from the first few.
FORMATS = [
    (4, torch.float32, "rowwise-global"),
    (4, torch.bfloat16, "adagrad"),
    (4, torch.float32, "adam"),
    (8, torch.float16, "rowwise-global"),
    (3, torch.float64, "momentum"),
    (1, torch.float32, "sgd"),
    (8, torch.float32, "counter"),
    (8, torch.bfloat16, "partial-lamb"),
]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
KEYS = [*range(-2, 24), 2**40, 2**63 - 1, -(2**63)]
POOLINGS = ("sum", "mean", "max")


@dataclasses.dataclass
class TableModel:
    table: pe.Table  # with its present capacity
    label: str
    lr: float = 0.1
    is_frozen: bool = False
    rows: dict = dataclasses.field(default_factory=dict)  # by id: its weights and each slot
    last_used: dict = dataclasses.field(default_factory=dict)

    @property
    def options(self):
        return OPTIMIZERS[self.label][1]

    @property
    def has_global_decay(self):
        return self.options.get("decay") == "global"


class Refused(Exception):
    """The library must raise a ValueError that matches the message."""


@dataclasses.dataclass
class Model:
    tables: dict
    step: int = 0

    def row(self, name, key):
        """A first value depends only on the seed, the name and the key, so a new state can tell it."""
        own = self.tables[name]
        if key in own.rows:
            return own.rows[key]
        table = pe.Table(1, own.table.dim, dtype=own.table.dtype, keyed=True)
        new = pe.init({name: table}, {name: pe.Feature(name)}, optimizer(own.label))
        first = pe.lookup(new, {name: torch.tensor([key])})[name][0].double().numpy()
        slots = {slot: np.zeros(each.shape[1:]) for slot, each in new.slots(name).items()}
        if "accumulator" in slots:
            slots["accumulator"] += own.options.get("initial_accumulator", 0)
        return {"weights": first * (key != own.table.padding_id), **slots}

    def seen(self, name, key):
        own, row = self.tables[name], self.row(name, key)
        if not own.has_global_decay or not row["last_step"] or self.step + 1 < own.options["start_step"]:
            return row["weights"]
        decay = (1 - own.lr * own.options["weight_decay"]) ** (self.step - row["last_step"])
        return row["weights"] * max(own.options["lower_bound"], decay)

    def bags(self, name, bags):
        """Returns a small table with the rows of these bags, its ids, and the bags as the oracle takes them."""
        table = self.tables[name].table
        keys = sorted({key for bag in bags for key in bag} - {table.padding_id})
        rows = np.array([self.seen(name, key) for key in keys]).reshape(-1, table.dim)
        return rows, keys, [[(keys.index(key), 1.0) for key in bag if key in keys] for bag in bags]

    def store(self, name, keys):
        own = self.tables[name]
        needed, capacity = len(own.rows.keys() | keys), own.table.rows
        if needed > capacity and own.table.when_full == "raise":
            raise Refused("is full")
        if needed > capacity and own.table.when_full == "evict":
            if len(keys) > capacity:
                raise Refused("has more than that")
            self.evict(name, max(needed - capacity, capacity // 16), spared=keys)
        while needed > own.table.rows and own.table.when_full == "grow":
            own.table = dataclasses.replace(own.table, rows=max(2 * own.table.rows, 1))
        own.rows |= {key: self.row(name, key) for key in keys}
        own.last_used |= dict.fromkeys(keys, self.step + 1)

    def evict(self, name, count, spared=()):
        own = self.tables[name]
        for key in sorted(own.rows.keys() - spared, key=lambda key: (own.last_used[key], key))[:count]:
            del own.rows[key]

    def set_weights(self, name, keys, weights):
        own = self.tables[name]
        for key, row in zip(keys, weights.double().numpy(), strict=True):
            own.rows[key]["weights"] = row
            if own.has_global_decay:
                own.rows[key]["last_step"] = np.array(float(self.step))

    def update(self, bags, grads, poolings):
        sums = {name: {} for name in bags if not self.tables[name].is_frozen}
        for name, by_key in sums.items():
            rows, keys, numbered = self.bags(name, bags[name])
            for number, part in oracle.spread(rows, numbered, poolings[name], grads[name].double().numpy()):
                by_key[keys[number]] = by_key.get(keys[number], 0) + part
        for name, by_key in sums.items():
            own = self.tables[name]
            self.store(name, by_key.keys())
            for key, grad in by_key.items():
                row = collections.defaultdict(float, own.rows[key])
                row["weights"] = optimizer(own.label, oracle, own.lr)(row["weights"], grad, row, self.step + 1)
                own.rows[key] = {part: np.array(row[part]) for part in own.rows[key]}
        self.step += 1


def keys_of(emb, name):
    return emb.keys(name).tolist() if emb.tables[name].keyed else list(range(emb.tables[name].rows))


def read(emb, name):
    parts = {"weights": emb.table(name), **emb.slots(name)}
    arrays = {part: each.to(torch.float64, copy=True).numpy() for part, each in parts.items()}
    return {key: {part: each[at] for part, each in arrays.items()} for at, key in enumerate(keys_of(emb, name))}


def assert_matches(emb, model, is_exact):
    assert int(emb.step) == model.step
    assert {name: each.rows for name, each in emb.tables.items()} == {
        name: own.table.rows for name, own in model.tables.items()
    }
    for name, own in model.tables.items():
        found, tolerance = read(emb, name), 0 if is_exact else TOLERANCES[own.table.dtype]
        assert sorted(found) == sorted(own.rows)
        for key, row in found.items():
            for part, values in row.items():
                np.testing.assert_allclose(values, own.rows[key][part], tolerance, tolerance, err_msg=f"{key} {part}")
        own.rows = found  # so that rounding does not add up
        if own.table.keyed:
            assert emb.contains(name, KEYS).tolist() == [key in found for key in KEYS]


@dataclasses.dataclass(eq=False)
class Held:
    emb: pe.Embeddings
    model: Model
    lineage: tuple  # the numbers of the states that a delta to this one can start from, and then its own


class History:
    """Each operation changes a copy of the model, and returns the function that does the same to the state."""

    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.formats = FORMATS[: 2 + seed // 50]
        self.is_tracked = self.random.random() < 0.4
        torch.manual_seed(seed)
        model = Model({name: self.new_table() for name in "abc"[: self.random.randint(1, 3)]})
        self.features = {name: pe.Feature(name, pooling=self.random.choice(POOLINGS)) for name in "abcd"}
        place = {name: folder for name in model.tables if self.random.random() < 0.15}
        emb = pe.init({name: own.table for name, own in model.tables.items()}, self.features_of(model), place=place)
        for name in model.tables:
            self.fill(model, name)
        assert_matches(emb, model, is_exact=False)
        self.held = [Held(emb, model, (0,))]
        self.count = 0

    def features_of(self, model):
        return {name: self.features[name] for name in model.tables}

    def new_table(self):
        dim, dtype, label = self.random.choice(self.formats)
        when_full = self.random.choice([None, None, "grow", "evict", "evict", "raise"])
        table = pe.Table(
            # Only in a large table are chains of keys mended one by one.
            self.random.choice([0, 1, 5, 9, 17, 300 if when_full else 2]),
            dim,
            dtype=dtype,
            optimizer=optimizer(label),
            padding_id=self.random.choice([None, 0, -1]),
            keyed=when_full is not None,
            when_full=when_full or "grow",
            track=self.is_tracked,
        )
        return TableModel(table, label)

    def fill(self, model, name):
        own = model.tables[name]
        if not own.table.keyed:
            own.rows = {key: model.row(name, key) for key in range(own.table.rows)}

    def some_table(self, model):
        return self.random.choice(list(model.tables.items()))

    def valid_ids(self, table):
        return [key for key in (KEYS if table.keyed else range(table.rows)) if key != table.padding_id]

    def some_ids(self, table):
        valid = self.valid_ids(table)
        return self.random.sample(valid, min(len(valid), self.random.randint(0, 4)))

    def some_bags(self, model):
        bags = {}
        for name in self.random.sample(list(model.tables), self.random.randint(1, len(model.tables))):
            table = model.tables[name].table
            choices = self.valid_ids(table) + [table.padding_id] * (table.padding_id is not None)
            lengths = [self.random.randint(0, 3 * bool(choices)) for _ in range(self.random.randint(0, 4))]
            bags[name] = [self.random.choices(choices, k=length) if length else [] for length in lengths]
        return bags

    def bags_and_grads(self, model):
        bags = self.some_bags(model)
        tables = {name: model.tables[name].table for name in bags}
        wide = {name: torch.promote_types(table.dtype, torch.float32) for name, table in tables.items()}
        return bags, {name: torch.randn(len(bags[name]), tables[name].dim, dtype=wide[name]) for name in bags}

    def update(self, held, model):
        bags, grads = self.bags_and_grads(model)
        where = self.random.choice([None, None, torch.tensor(True)])
        self.run = lambda emb: pe.update(emb, as_ids(bags), grads, where=where)
        model.update(bags, grads, {name: each.pooling for name, each in self.features.items()})

    def skipped_update(self, held, model):
        bags, grads = self.bags_and_grads(model)
        broken = {name: grad * torch.nan for name, grad in grads.items()}
        self.run = lambda emb: pe.update(emb, as_ids(bags), broken, where=torch.tensor(False))

    def update_in_a_stack(self, held, model):
        """The other member skips it. A table cannot grow there."""
        bags, grads = self.bags_and_grads(model)
        step = vmap(lambda emb, where: pe.update(emb, as_ids(bags), grads, where=where))
        self.run = lambda emb: pe.take(step(pe.stack([emb, emb]), torch.tensor([False, True])), 1)
        model.update(bags, grads, {name: each.pooling for name, each in self.features.items()})
        if any(own.table != held.model.tables[name].table for name, own in model.tables.items()):
            raise Refused("is full")

    def with_rows(self, held, model):
        name, own = self.some_table(model)
        keys = self.some_ids(own.table)
        weights = torch.randn(len(keys), own.table.dim)
        self.run = lambda emb: pe.with_rows(emb, name, torch.tensor(keys, dtype=torch.int64), weights)
        model.store(name, set(keys))
        model.set_weights(name, keys, weights)

    def with_weights(self, held, model):
        name, own = self.some_table(model)
        weights = torch.randn(len(own.rows), own.table.dim)
        self.run = lambda emb: pe.with_weights(emb, {name: weights})
        model.set_weights(name, keys_of(held.emb, name), weights)

    def without_keys(self, held, model):
        name, own = self.some_table(model)
        keys = self.some_ids(own.table) + self.random.sample(list(own.rows), len(own.rows) // 3)
        self.run = lambda emb: pe.without_keys(emb, name, torch.tensor(keys, dtype=torch.int64))
        if not own.table.keyed:
            raise Refused("has no keys")
        own.rows = {key: row for key, row in own.rows.items() if key not in keys}

    def with_hyper(self, held, model):
        name, own = self.some_table(model)
        own.lr, own.is_frozen = self.random.choice([0.05, 0.3]), self.random.random() < 0.25
        self.run = lambda emb: pe.with_hyper(emb, lr={name: own.lr}, frozen={name: own.is_frozen})

    def lerp(self, held, model):
        other = self.random.choice([each for each in self.held if each.lineage[0] == held.lineage[0]])
        self.run = lambda emb: pe.lerp(other.emb, emb, 0.25)
        for name, own in model.tables.items():
            if own.table.keyed or own.has_global_decay:
                raise Refused("is keyed|has global decay")
            for key, row in own.rows.items():
                row["weights"] = 0.25 * row["weights"] + 0.75 * other.model.tables[name].rows[key]["weights"]

    def resize(self, held, model):
        name, own = self.some_table(model)
        rows = self.random.choice([0, 3, 8, 20])
        self.run = lambda emb: pe.resize(emb, {name: rows})
        if own.table.keyed and len(own.rows) > rows:
            if own.table.when_full != "evict":
                raise Refused("do not fit")
            model.evict(name, len(own.rows) - rows)
        own.table = dataclasses.replace(own.table, rows=rows)
        self.fill(model, name)

    def add_or_drop_a_table(self, held, model):
        added = {} if model.tables.pop("d", None) else {"d": self.new_table()}
        model.tables |= added
        for name in added:
            self.fill(model, name)
        kept = {name: table for name, table in held.emb.tables.items() if name != "d"}
        tables = kept | {name: own.table for name, own in added.items()}
        self.run = lambda emb: pe.rebuild(emb, tables=tables, features=self.features_of(model))

    def through_a_file(self, held, model):
        mmap = self.random.random() < 0.5
        self.run = lambda emb: self.saved_and_loaded(emb, mmap)

    def through_a_copy(self, held, model):
        self.run = self.random.choice([copy.deepcopy, lambda emb: pickle.loads(pickle.dumps(emb))])

    def through_a_delta(self, held, model):
        earlier = self.random.choice([each for each in self.held if each.lineage[-1] in held.lineage])
        since = earlier.model.step if self.is_tracked and self.random.random() < 0.5 else earlier.emb
        self.run = lambda emb: pe.patch(earlier.emb, self.saved_and_loaded(pe.diff(emb, since=since)))

    def saved_and_loaded(self, value, mmap=False):
        pe.save(value, self.folder / "saved")
        return pe.load(self.folder / "saved", mmap=mmap)

    KEEPING_LINEAGE = (
        *[update] * 6,
        *(skipped_update, update_in_a_stack, with_rows, with_rows, with_weights, without_keys, with_hyper, lerp),
        *(through_a_copy, through_a_delta, through_a_delta),
    )
    OPERATIONS = (*KEEPING_LINEAGE, resize, add_or_drop_a_table, through_a_file)

    def advance(self):
        held = self.held[-1] if self.random.random() < 0.75 else self.random.choice(self.held)
        operation, model = self.random.choice(self.OPERATIONS), copy.deepcopy(held.model)
        print(operation.__name__, "of state", held.lineage[-1])
        try:
            operation(self, held, model)
        except Refused as refusal:
            with pytest.raises(ValueError, match=f"{refusal}|is full|has more than that"):
                self.run(held.emb)
            return
        later = self.run(held.emb)
        assert_matches(later, model, is_exact=False)
        self.count += 1
        self.held.append(Held(later, model, held.lineage * (operation in self.KEEPING_LINEAGE) + (self.count,)))
        if self.random.random() < 0.4:
            del self.held[self.random.randrange(len(self.held) - 1)]

    def assert_reads_rightly(self, held):
        assert_matches(held.emb, held.model, is_exact=True)
        bags = self.some_bags(held.model)
        served, error = self.random.choice([(lambda emb: emb, 0), (pe.freeze, 0), (lambda e: pe.quantize(e, 8), 0.05)])
        for name, got in pe.lookup(served(held.emb), as_ids(bags)).items():
            rows, _, numbered = held.model.bags(name, bags[name])
            tolerance = error + 3 * TOLERANCES[torch.float32 if error else held.model.tables[name].table.dtype]
            want = oracle.pool(rows, numbered, self.features[name].pooling)
            np.testing.assert_allclose(got.double().numpy(), want, tolerance, tolerance)


def as_ids(bags):
    def jagged(own):
        values = torch.tensor([key for bag in own for key in bag], dtype=torch.int64)
        return pe.Jagged(values, torch.tensor([0, *map(len, own)]).cumsum(0))

    return {name: jagged(own) for name, own in bags.items()}


def check(seed, folder):
    history = History(seed, folder)
    print(history.held[0].model.tables)
    for _ in range(25):
        history.advance()
        if history.random.random() < 0.4:
            history.assert_reads_rightly(history.random.choice(history.held))
    for held in history.held:
        history.assert_reads_rightly(held)
