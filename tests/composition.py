"""Every operation on every kind of state, beside the same operation on a plain state in this process's memory."""

import copy
import dataclasses
import itertools
import pickle
import uuid

import pytest
import torch
from torch.func import grad, vmap

import pure_embed as pe
from helpers import assert_same, tree_map

TRAITS = ("keyed", "tracked", "in a folder", "stacked", "sharded", "frozen", "quantized")
KINDS = [(), *itertools.combinations(TRAITS, 1), *itertools.combinations(TRAITS, 2)]
KINDS.remove(("frozen", "quantized"))  # as a quantized state is frozen
ROWS, DIM, NAMES = 11, 8, ("a", "b", "c")
FEATURES = {name: pe.Feature(name, pooling="mean") for name in NAMES}
BAGS = dict.fromkeys(NAMES, torch.tensor([[0, 10], [3, 3], [7, 4]]))
EVERY_ROW = dict.fromkeys(NAMES, torch.arange(ROWS))
WEIGHTS = dict(zip(NAMES, torch.randn(3, ROWS, DIM, generator=torch.Generator().manual_seed(0)), strict=True))


@dataclasses.dataclass
class Kind:
    traits: tuple
    folder: object
    mesh: object = None

    @property
    def ranks(self):
        return self.mesh.size() if "sharded" in self.traits else 1

    def trained(self, steps):
        """Every rank feeds the same batch, and each gives its share of the gradient."""
        keyed = "keyed" in self.traits
        table = pe.Table(2 * ROWS if keyed else ROWS, DIM, keyed=keyed, track="tracked" in self.traits)
        setting = dict.fromkeys(NAMES, table), FEATURES, pe.rowwise_adagrad(0.1)
        place = dict.fromkeys(NAMES[:2], self.folder) if "in a folder" in self.traits else {}
        if "sharded" in self.traits:
            placements = {"a": "rows", "b": 1 if keyed else "columns", "c": "replicated"}
            self.plan = dataclasses.replace(pe.distributed.plan(*setting, ranks=2, overrides=placements), place=place)
            emb = pe.distributed.init(*setting, plan=self.plan, mesh=self.mesh)
        else:
            emb = pe.init(*setting, place=place)
        for name in NAMES:
            emb = pe.with_rows(emb, name, EVERY_ROW[name], WEIGHTS[name])
        for _ in range(steps):
            emb = self.step(emb)
        return pe.sweep(emb, lr=[0.5, 0.1]).state if "stacked" in self.traits else emb

    def served(self, emb):
        if "quantized" in self.traits:
            return pe.quantize(emb, 8)
        return pe.freeze(emb) if "frozen" in self.traits else emb

    def gradient(self, emb):
        return pe.sparse.gradient(emb, BAGS, pe.lookup(emb, BAGS)) / self.ranks

    def step(self, emb):
        return pe.update(emb, BAGS, {name: rows / self.ranks for name, rows in pe.lookup(emb, BAGS).items()})

    def each(self, function):
        """Calls that compute run under vmap on a stack."""
        return vmap(function) if "stacked" in self.traits else function

    def last(self, tree):
        """The last member has the rate of the plain state."""
        return tree_map(lambda x: x[-1], tree) if "stacked" in self.traits else tree

    def computed(self, function, emb):
        return self.last(self.each(function)(emb))

    def contents(self, emb):
        return self.computed(lambda each: (pe.lookup(each, EVERY_ROW), each.step), emb)

    def path(self):
        name = [str(uuid.uuid4())]
        if "sharded" in self.traits:
            torch.distributed.broadcast_object_list(name)
        return self.folder / name[0]


def changing(change):
    """For an operation that returns a state. That must lie where the first one does."""

    def run(kind, emb):
        later = change(kind, emb)
        assert where_it_lies(later) == where_it_lies(emb)
        return kind.contents(later)

    return run


def where_it_lies(emb):
    from pure_embed._tables.placing import places_of

    return places_of(emb), emb._spec.ranks


TRAIN = pe.make_step(lambda _, rows, __: sum(each.square().mean() for each in rows.values()), clip_norm=0.5)


def train(emb):
    return TRAIN(pe.TrainState(emb), pe.Batch(BAGS))[0].embeddings


def with_computed_weights(emb):
    def loss(emb):
        first = pe.lookup(emb, BAGS)["a"]
        ids = BAGS["b"].flatten()
        second = pe.lookup(emb, {"b": pe.Jagged(ids, torch.arange(0, 7, 2), first[:, :2].flatten())})["b"]
        return second.square().mean()

    return pe.apply_gradients(emb, pe.value_and_grad(loss)(emb)[1])


def fitted(kind, emb):
    step = kind.each(lambda state: TRAIN(state, pe.Batch(BAGS)))
    return pe.fit(lambda state, _: step(state), pe.TrainState(emb), range(2), progress=False).state.embeddings


def exported(kind, emb):
    class Server(torch.nn.Module):
        def forward(self, ids):
            return kind.computed(lambda each: pe.lookup(each, ids), emb)

    return torch.export.export(Server(), (BAGS,)).module()(BAGS)


def summed_rows(kind, emb):
    def as_table(ids, sums):
        return (ids == torch.arange(ROWS)[:, None]).float() @ sums

    def tables(each):
        return {name: as_table(*pair) for name, pair in pe.sparse.rows(each, kind.gradient(each)).items()}

    own = kind.computed(tables, emb)
    for table in own.values() if "sharded" in kind.traits else ():
        torch.distributed.all_reduce(table)
    return own


def derivative(kind, emb):
    def after_a_step(scale):
        later = pe.update(emb, BAGS, {name: scale * rows / kind.ranks for name, rows in pe.lookup(emb, BAGS).items()})
        return pe.lookup(later, BAGS)["a"].square().sum()

    return grad(after_a_step)(torch.tensor(0.5))


def restricted(kind, emb):
    small, (batch,), _ = pe.restrict(emb, [BAGS])
    return kind.computed(lambda each: pe.lookup(each, batch), small)


def with_weights(kind, emb):
    keys = pe.take(emb, 0) if "stacked" in kind.traits else emb
    rows = keys.keys("a") if "keyed" in kind.traits else EVERY_ROW["a"]
    return pe.with_weights(emb, {"a": WEIGHTS["b"][rows]})


def resized(kind, emb):
    larger = pe.resize(emb, dict.fromkeys(NAMES, 31))
    assert where_it_lies(larger) == where_it_lies(emb)
    return kind.computed(lambda each: pe.lookup(each, dict.fromkeys(NAMES, torch.arange(31))), larger)


def saved(kind, emb):
    path = kind.path()
    if "sharded" in kind.traits:
        pe.distributed.save(emb, path)
        return pe.distributed.load(path, mesh=kind.mesh, plan=kind.plan)
    pe.save(emb, path)
    return pe.load(path, place=dict.fromkeys(where_it_lies(emb)[0], kind.folder))


def mapped(kind, emb):
    pe.save(emb, path := kind.path())
    return kind.contents(pe.load(path, mmap=True))


def patched(kind, emb):
    """A trainer's delta goes through a file to a state of this kind."""
    earlier = kind.trained(1)
    later = kind.each(kind.step)(earlier)
    pe.save(pe.diff(later, since=1 if "tracked" in kind.traits else earlier), path := kind.folder / str(uuid.uuid4()))
    return pe.patch(emb, pe.load(path))


def diffed(kind, emb):
    later = pe.with_rows(emb, "b", torch.tensor([2, 9]), WEIGHTS["a"][:2])
    return pe.patch(emb, pe.diff(later, since=emb))


OPERATIONS = {
    "lookup": lambda kind, emb: kind.computed(lambda each: pe.lookup(each, BAGS, joined=True), emb),
    "update": changing(lambda kind, emb: kind.each(kind.step)(emb)),
    "make_step": changing(lambda kind, emb: kind.each(train)(emb)),
    "value_and_grad": changing(lambda kind, emb: kind.each(with_computed_weights)(emb)),
    "jit": lambda kind, emb: kind.last(pe.jit(kind.each(lambda each: pe.lookup(each, BAGS)))(emb)),
    "scan": changing(lambda kind, emb: pe.scan(lambda each, _: (kind.each(train)(each), None), emb, torch.ones(4))[0]),
    "fit": changing(fitted),
    "sparse.norm": lambda kind, emb: kind.computed(lambda each: pe.sparse.norm(each, kind.gradient(each)), emb),
    "sparse.rows": summed_rows,
    "sparse.coalesce": changing(
        lambda kind, emb: kind.each(lambda e: pe.sparse.update(e, pe.sparse.coalesce(e, kind.gradient(e))))(emb)
    ),
    "torch.func.grad": lambda kind, emb: kind.computed(lambda each: derivative(kind, each), emb),
    "restrict": restricted,
    "retrieval.top_k": lambda kind, emb: kind.computed(
        lambda e: [pe.retrieval.top_k(e, name, WEIGHTS["c"], 3) for name in NAMES], emb
    ),
    "with_hyper": changing(lambda kind, emb: kind.each(kind.step)(pe.with_hyper(emb, lr=0.3))),
    "with_weights": changing(with_weights),
    "with_rows": changing(lambda kind, emb: pe.with_rows(emb, "a", torch.tensor([9, 1]), WEIGHTS["c"][:2])),
    "resize": resized,
    "rebuild": changing(lambda kind, emb: kind.each(kind.step)(pe.rebuild(emb, optimizer=pe.sgd(0.2)))),
    "lerp": changing(lambda kind, emb: pe.lerp(kind.served(kind.trained(0)), emb, 0.25)),
    "stack": changing(lambda kind, emb: pe.take(pe.stack([emb, emb]), 1)),
    "freeze": changing(lambda kind, emb: pe.freeze(emb)),
    "quantize": changing(lambda kind, emb: pe.quantize(emb, {"a": 4, "b": 8, "c": 16})),
    "save": changing(saved),
    "load(mmap=True)": mapped,
    "diff": changing(diffed),
    "patch": changing(patched),
    "copy.deepcopy": changing(lambda kind, emb: copy.deepcopy(emb)),
    "pickle": lambda kind, emb: kind.contents(pickle.loads(pickle.dumps(emb))),
    "torch.export": exported,
    "convert.to_torch": lambda kind, emb: pe.convert.to_torch(emb, "a").weight,
}
COMPILED = ("jit", "scan", "torch.export")

TRAINING = (
    "value_and_grad",
    "update",
    "make_step",
    "fit",
    "scan",
    "sparse.norm",
    "sparse.rows",
    "sparse.coalesce",
    "torch.func.grad",
)
REFUSALS = {
    **{(each, trait): "frozen" for each in (*TRAINING, "with_hyper", "rebuild") for trait in ("frozen", "quantized")},
    ("lerp", "keyed"): "need not have the same keys",
    ("convert.to_torch", "keyed"): "which no torch module is",
    ("convert.to_torch", "stacked"): "stack of states",
    **{
        (each, "sharded"): "A sharded state cannot"
        for each in ("load(mmap=True)", "pickle", "convert.to_torch", "torch.export")
    },
}


def title(operation, traits):
    return f"{operation}: {', '.join(traits) or 'plain'}"


def refusals_of(operation, traits):
    return [REFUSALS[operation, trait] for trait in traits if (operation, trait) in REFUSALS]


def assert_composes(operation, traits, folder, mesh=None):
    kind = Kind(traits, folder, mesh)
    plain = Kind(tuple(trait for trait in traits if trait in ("frozen", "quantized")), folder)
    emb = kind.served(kind.trained(1))
    before = kind.contents(emb)
    if messages := refusals_of(operation, traits):
        with pytest.raises(ValueError, match="|".join(messages)):
            OPERATIONS[operation](kind, emb)
    else:
        want = OPERATIONS[operation](plain, plain.served(plain.trained(1)))
        assert_same(OPERATIONS[operation](kind, emb), want, 1e-5)
    assert_same(kind.contents(emb), before)
