"""Random steps that close over states and tensors, compiled and scanned several times, beside the eager loop."""

import builtins
import contextlib
import copy
import random
import types
import warnings

import numpy as np
import torch

import pure_embed as pe
from helpers import assert_same, copied, tree_map

ROWS, DIM, EXAMPLES = 12, 4, 3
TRAIN = pe.make_step(lambda params, rows, target: (rows["f"] @ params - target).square().mean())


def rows_of(state, ids):
    return pe.lookup(state, {"f": ids})["f"]


def trained(state, ids, target):
    return TRAIN(state, pe.Batch({"f": ids}, target))[0]


class Counting(torch.nn.Module):
    calls = 0.0

    def forward(self, x):
        self.calls += 1.0
        return x * min(self.calls, 5.0) / 5


class World:
    """All that a step reads beside its arguments. At first, many names stand for one object."""

    def __init__(self, keyed):
        table = pe.Table(4 if keyed else ROWS, DIM, keyed=keyed)
        emb = pe.init({"t": table}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        self.teacher = pe.TrainState(emb, pe.dense.init(torch.linspace(-1, 1, DIM), pe.sgd(0.1)))
        self.tensor = torch.linspace(0, 1, EXAMPLES)
        self.start = {"student": self.teacher, "other": self.teacher, "total": self.tensor}
        self.number, self.is_on, self.array = 0.5, True, np.linspace(1, 2, EXAMPLES, dtype=np.float32)
        self.nest = {"states": [self.teacher]}
        self.layer, self.counting, self.log = torch.nn.Threshold(0.1, 0.0), Counting(), []
        self.globals = {"TEACHER": self.teacher, "TENSOR": self.tensor, "rows_of": rows_of, "__builtins__": builtins}
        self.of_globals = types.FunctionType(_of_globals.__code__.replace(), self.globals)
        teacher = self.teacher
        self.of_closure = lambda ids: rows_of(teacher, ids).sum(-1)


def _of_globals(ids):
    return rows_of(TEACHER, ids).sum(-1) + TENSOR  # noqa: F821


def _logged(world, state, ids):
    world.log.append(state["total"].sum())
    return len(world.log) / 10


def _by_branch(world, state, ids):
    return 1.0 if state["total"].sum() > 2 else -1.0


# Each gives a term of the target.
TRACEABLE_READS = {
    "a global": lambda world, state, ids: world.of_globals(ids),
    "a closure": lambda world, state, ids: world.of_closure(ids),
    "an attribute": lambda world, state, ids: rows_of(world.teacher, ids) @ world.teacher.dense.params,
    "a nest": lambda world, state, ids: rows_of(world.nest["states"][0], ids).mean(-1),
    "a tensor": lambda world, state, ids: world.tensor,
    "a number": lambda world, state, ids: world.number * (2 if world.is_on else -1),
    "an array": lambda world, state, ids: torch.from_numpy(world.array),
    "a layer": lambda world, state, ids: world.layer(state["total"]) / 4,
    "the other state": lambda world, state, ids: rows_of(state["other"], ids).sum(-1),
}
READS = TRACEABLE_READS | {
    "a counter": lambda world, state, ids: world.counting(torch.ones(EXAMPLES)),
    "a log": _logged,
    "a branch": _by_branch,
    "a whole table": lambda world, state, ids: state["student"].embeddings.table("t").sum() / 10,
}
# Each gives the next `other`, from the states before and after the student's update.
OTHERS = {
    "stays": lambda world, before, after, ids, target: before["other"],
    "trains": lambda world, before, after, ids, target: trained(before["other"], ids, -target),
    "lags": lambda world, before, after, ids, target: before["student"],
    "follows": lambda world, before, after, ids, target: after,
    "leads": lambda world, before, after, ids, target: trained(after, ids, target),
    "branches": lambda world, before, after, ids, target: trained(before["student"], ids, -target),
    "is the teacher": lambda world, before, after, ids, target: world.teacher,
}
OUTPUTS = {
    "nothing": lambda before, after, ids: None,
    "the old rows": lambda before, after, ids: rows_of(before["student"], ids),
    "the old total": lambda before, after, ids: {"total": before["total"], "ids": ids},
    "the parameters": lambda before, after, ids: (after.dense.params, after.step),
}


def _set_teacher(world, state):
    world.teacher = world.globals["TEACHER"] = world.nest["states"][0] = state["student"]


def _set_tensor(world, state):
    world.tensor = world.globals["TENSOR"] = state["total"]


def _set_numbers(world, state):
    world.number, world.is_on = world.number + 0.25, not world.is_on


CHANGES = {
    "nothing": lambda world, state: None,
    "the teacher": _set_teacher,
    "the tensor": _set_tensor,
    "the numbers": _set_numbers,
    "the array": lambda world, state: world.array.__imul__(0.5),
    "the layer": lambda world, state: setattr(world.layer, "threshold", world.layer.threshold + 0.3),
    "a hook": lambda world, state: world.layer.register_forward_hook(lambda _, __, output: output + 1),
}


def step_in(world, reads, other, output, swaps):
    def step(state, batch):
        ids, target = batch
        for name in reads:
            target = target + READS[name](world, state, ids)
        student = trained(state["student"], ids, target.tanh())
        pair = student, OTHERS[other](world, state, student, ids, target.tanh())
        later = {"student": pair[int(swaps)], "other": pair[1 - swaps], "total": state["total"] / 2 + target.tanh()}
        return later, OUTPUTS[output](state, student, ids)

    return step


def looped(step, state, batches):
    outputs = []
    for batch in zip(*batches, strict=True):
        state, output = step(state, batch)
        outputs.append(copied(output))
    return state, tree_map(lambda *column: torch.stack(column), *outputs)


def contents(state):
    """A table may have grown further under one way of running than under another."""
    states = state["student"], state["other"]
    return [(rows_of(each, torch.arange(ROWS)), each.dense.params, each.step) for each in states], state["total"]


def check(seed, _folder=None):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    keyed = choose.random() < 0.25
    reads = choose.sample(list(READS if choose.random() < 0.3 else TRACEABLE_READS), choose.randint(1, 4))
    parts = reads, choose.choice(list(OTHERS)), choose.choice(list(OUTPUTS)), choose.random() < 0.2
    print(keyed, parts)
    ours, theirs = World(keyed), World(keyed)
    step, eager_step = step_in(ours, *parts), step_in(theirs, *parts)
    compiled = pe.jit(step)
    ways = {
        "jit": lambda state, batches: looped(compiled, state, batches),
        "scan": lambda state, batches: pe.scan(step, state, batches),
        "scan of a list": lambda state, batches: pe.scan(step, state, list(zip(*batches, strict=True))),
    }
    way = choose.choice(list(ways))
    pairs = [(ours.start, copy.deepcopy(theirs.start))]
    for _ in range(5):
        state, eager_state = choose.choice([pairs[0], pairs[-1], choose.choice(pairs)])
        steps, change = choose.choice([1, 2, 6]), choose.choice(list(CHANGES))
        print(way, "of", steps, "steps, and then a change of", change)
        batches = torch.randint(ROWS, (steps, EXAMPLES)), torch.randn(steps, EXAMPLES)
        with _allowing_eager_runs(not set(reads) <= TRACEABLE_READS.keys()):
            last, outputs = ways[way](state, batches)
        eager_last, eager_outputs = looped(eager_step, copy.deepcopy(eager_state), batches)
        assert_same((contents(last), outputs), (contents(eager_last), eager_outputs), 1e-4)
        assert_same(
            (ours.log, torch.tensor(ours.counting.calls)), (theirs.log, torch.tensor(theirs.counting.calls)), 1e-4
        )
        CHANGES[change](ours, last)
        CHANGES[change](theirs, copy.deepcopy(eager_last))
        pairs.append((last, eager_last))
    for state, eager_state in pairs:
        assert_same(contents(state), contents(eager_state), 1e-4)


@contextlib.contextmanager
def _allowing_eager_runs(is_allowed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if is_allowed else "error", pe.PerformanceWarning)
        yield
