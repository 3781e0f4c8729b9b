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
from helpers import assert_same, leaves, tree_map

TRAITS = ("keyed", "tracked", "in a folder", "stacked", "sharded", "frozen", "quantized")
# A plain state with the same values would differ in these, so the one that a kind is compared with has them too.
OF_THE_VALUES = ("frozen", "quantized", "half precision", "global decay")
TRAITS += ("half precision", "padded", "global decay")
KINDS = [(), *itertools.combinations(TRAITS, 1), *itertools.combinations(TRAITS, 2)]
KINDS.remove(("frozen", "quantized"))  # as a quantized state is frozen
ROWS, DIM, PADDING, NAMES = 11, 8, -1, ("a", "b", "c")
FEATURES = {name: pe.Feature(name, pooling="mean") for name in NAMES}
BAGS = dict.fromkeys(NAMES, torch.tensor([[0, 10], [3, 3], [7, 4]]))
EVERY_ROW = dict.fromkeys(NAMES, torch.arange(ROWS))
WEIGHTS = dict(zip(NAMES, torch.randn(3, ROWS, DIM, generator=torch.Generator().manual_seed(0)), strict=True))


@dataclasses.dataclass
class BufferName:
    traits: tuple
    folder: object
    mesh: object = None

    @property
    def ranks(self):
        return self.mesh.size() if "sharded" in self.traits else 1

    @property
    def bags(self):
        """Padding changes no bag's mean."""
        padding = int("padded" in self.traits)
        return {name: torch.nn.functional.pad(ids, (0, padding), value=PADDING) for name, ids in BAGS.items()}

    def trained(self, steps):
        """Every rank feeds the same batch, and each gives its share of the gradient."""
        keyed = "keyed" in self.traits
        table = pe.Table(
            2 * ROWS if keyed else ROWS,
            DIM,
            dtype=torch.float16 if "half precision" in self.traits else torch.float32,
            padding_id=PADDING if "padded" in self.traits else None,
            keyed=keyed,
            track="tracked" in self.traits,
        )
        decay = {"weight_decay": 0.5, "decay": "global"} if "global decay" in self.traits else {}
        setting = dict.fromkeys(NAMES, table), FEATURES, pe.rowwise_adagrad(0.1, **decay)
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
        if decay:  # so that decay is due to the rows of the bags
            for _ in range(2):
                emb = pe.update(emb, {"c": torch.tensor([5])}, {"c": torch.zeros(1, DIM)})
        return pe.sweep(emb, lr=[0.5, 0.1]).state if "stacked" in self.traits else emb

    def served(self, emb):
        if "quantized" in self.traits:
            return pe.quantize(emb, 8)
        return pe.freeze(emb) if "frozen" in self.traits else emb

    def gradient(self, emb):
        return pe.sparse.gradient(emb, self.bags, pe.lookup(emb, self.bags)) / self.ranks

    def step(self, emb):
        return pe.update(emb, self.bags, {name: rows / self.ranks for name, rows in pe.lookup(emb, self.bags).items()})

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
    from pure_embed._tables.placement import places_of

    return places_of(emb), emb._spec.ranks


TRAIN = pe.make_step(lambda _, rows, __: sum(each.square().mean() for each in rows.values()), clip_norm=0.5)


def train(kind, emb):
    return kind.each(lambda each: TRAIN(pe.TrainState(each), pe.Batch(kind.bags))[0].embeddings)(emb)


def with_computed_weights(kind, emb):
    def loss(emb):
        first = pe.lookup(emb, kind.bags)["a"]
        ids = BAGS["b"].flatten()
        second = pe.lookup(emb, {"b": pe.Jagged(ids, torch.arange(0, 7, 2), first[:, :2].flatten())})["b"]
        return second.square().mean()

    return kind.each(lambda each: pe.apply_gradients(each, pe.value_and_grad(loss)(each)[1]))(emb)


def fitted(kind, emb):
    step = kind.each(lambda state: TRAIN(state, pe.Batch(kind.bags)))
    return pe.fit(lambda state, _: step(state), pe.TrainState(emb), range(2), progress=False).state.embeddings


def exported(kind, emb):
    class Server(torch.nn.Module):
        def forward(self, ids):
            return kind.computed(lambda each: pe.lookup(each, ids), emb)

    return torch.export.export(Server(), (kind.bags,)).module()(kind.bags)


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
        later = pe.update(
            emb, kind.bags, {name: scale * rows / kind.ranks for name, rows in pe.lookup(emb, kind.bags).items()}
        )
        return pe.lookup(later, kind.bags)["a"].square().sum()

    return grad(after_a_step)(torch.tensor(0.5))


def restricted(kind, emb):
    small, (batch,), _ = pe.restrict(emb, [kind.bags])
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
    pe.save(
        pe.diff(later, since=int(kind.last(earlier.step)) if "tracked" in kind.traits else earlier),
        path := kind.folder / str(uuid.uuid4()),
    )
    return pe.patch(emb, pe.load(path))


def diffed(kind, emb):
    later = pe.with_rows(emb, "b", torch.tensor([2, 9]), WEIGHTS["a"][:2])
    return pe.patch(emb, pe.diff(later, since=emb))


OPERATIONS = {
    "lookup": lambda kind, emb: kind.computed(lambda each: pe.lookup(each, kind.bags, joined=True), emb),
    "update": changing(lambda kind, emb: kind.each(kind.step)(emb)),
    "make_step": changing(train),
    "value_and_grad": changing(with_computed_weights),
    "jit": lambda kind, emb: kind.last(pe.jit(kind.each(lambda each: pe.lookup(each, kind.bags)))(emb)),
    "scan": changing(lambda kind, emb: pe.scan(lambda each, _: (train(kind, each), None), emb, torch.ones(4))[0]),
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
    ("lerp", "global decay"): "has global decay",
    ("convert.to_torch", "keyed"): "which no torch module is",
    ("convert.to_torch", "padded"): "padding ids outside the table",
    ("convert.to_torch", "stacked"): "stack of states",
    **{
        (each, "sharded"): "A sharded state cannot"
        for each in ("load(mmap=True)", "pickle", "convert.to_torch", "torch.export")
    },
}


def title(operation, traits):
    return f"{operation}: {', '.join(traits) or 'plain'}"


def refusals_of(operation, traits):
    if "global decay" in traits and not {"frozen", "quantized"}.isdisjoint(traits):
        # Freezing applies the decay, which then goes on in the trainer alone.
        return ["changes every row"] if operation == "patch" else refusals_of(operation, set(traits) - {"global decay"})
    return [REFUSALS[operation, trait] for trait in traits if (operation, trait) in REFUSALS]


def assert_composes(operation, traits, folder, mesh=None):
    kind = BufferName(traits, folder, mesh)
    plain = BufferName(tuple(trait for trait in traits if trait in OF_THE_VALUES), folder)
    emb = kind.served(kind.trained(1))
    before = kind.contents(emb)
    if messages := refusals_of(operation, traits):
        with pytest.raises(ValueError, match="|".join(messages)):
            OPERATIONS[operation](kind, emb)
    else:
        want = OPERATIONS[operation](plain, plain.served(plain.trained(1)))
        assert_same(OPERATIONS[operation](kind, emb), want, 1e-5)
    assert_same(kind.contents(emb), before)


# A loss gets a gradient through these, and the second kind make copies, which are detached. It refuses the others.
READING_IN_A_LOSS = ("lookup", "jit", "sparse.norm", "sparse.rows", "retrieval.top_k", "copy.deepcopy")
DETACHING = ("freeze", "pickle", "torch.export")


def total(result):
    return sum(leaf.sum() for leaf in leaves(result) if leaf.is_floating_point())


def slope_in_a_loss(operation, kind, emb):
    """Returns how fast the operation's result changes along its gradient, by that gradient and by differences."""
    _, grads = pe.value_and_grad(lambda taped: total(OPERATIONS[operation](kind, taped)))(emb)
    plain = pe.rebuild(emb, optimizer=pe.sgd(1e-2))
    ahead, behind = (total(OPERATIONS[operation](kind, pe.apply_gradients(plain, way * grads))) for way in (-1, 1))
    return pe.sparse.norm(emb, grads.embeddings).square().float(), (ahead - behind).float() / 2e-2


def gradient_of_a_run(kind, emb, meanwhile):
    """Calls `meanwhile` on the first state and on the last, before the backward pass."""
    lr = torch.tensor(0.1, requires_grad=True)
    last, _ = pe.scan(SCANNED, pe.TrainState(pe.with_hyper(emb, lr=lr)), [pe.Batch(kind.bags)] * 3)
    outcome = total(pe.lookup(last, kind.bags))
    with torch.no_grad():
        meanwhile(emb)
        meanwhile(last.embeddings)
    outcome.backward()
    return lr.grad


SCANNED = pe.make_step(lambda _, rows, __: sum(each.square().mean() for each in rows.values()))
