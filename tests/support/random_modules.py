"""Random modules and losses, each a function of a seed. Building one twice gives two that share nothing."""

import copy
import functools
import random
import types
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, DIM, BAGS, LENGTH = 11, 4, 5, 3
PARTS = {}  # by name: the class, and whether it runs under a transform


def part(eager_only=False):
    def register(kind):
        PARTS[kind.__name__] = kind, eager_only
        return kind

    return register


class GroupPlan(nn.Module):
    """`forward(x, ids)` gives the next `x`. It may use the table and the layer that all parts of a module can share."""

    def __init__(self, table, layer):
        super().__init__()
        self.table, self.layer = table, layer
        self.prepare()

    def prepare(self):
        pass


@part()
class Plain(GroupPlan):
    def forward(self, x, ids):
        return self.layer(x) + self.table(ids).mean(1)


@part()
class Bag(GroupPlan):
    def prepare(self):
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="sum")

    def forward(self, x, ids):
        return self.bag(ids, per_sample_weights=x[:, :LENGTH].softmax(-1)) + self.bag.weight[ids[:, 0]]


@part()
class TiedBag(GroupPlan):
    def prepare(self):
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=self.table.padding_idx)
        self.bag.weight = self.table.weight

    def forward(self, x, ids):
        return x + self.bag(ids.flatten(), torch.arange(BAGS, device=ids.device) * LENGTH)


@part()
class TiedHead(GroupPlan):
    def prepare(self):
        self.head = nn.Linear(DIM, ROWS)
        self.head.weight = self.table.weight

    def forward(self, x, ids):
        return self.head(x).softmax(-1) @ self.table.weight + (x @ self.table.weight.T)[:, :DIM]


@part()
class Indexed(GroupPlan):
    def forward(self, x, ids):
        weight = self.table.weight
        rows = weight[ids - 4].sum(1) + weight[2] + torch.index_select(weight, 0, ids[:, 1])
        rows = rows + weight[[1, 2]].sum(0) + F.embedding(ids[:, 0], weight, padding_idx=5)
        return x * rows + weight[ids[:, 0], 1:2] + F.embedding(ids[:, 2], weight) + weight.detach()[ids[:, 0]]


@part()
class TiedLayer(GroupPlan):
    def prepare(self):
        self.other = nn.Linear(DIM, DIM)
        self.other.weight = self.layer.weight

    def forward(self, x, ids):
        return self.other(self.layer(x).tanh())


@part()
class Norm(GroupPlan):
    def prepare(self):
        self.norm = nn.BatchNorm1d(DIM)

    def forward(self, x, ids):
        return self.norm(x) + x


@part()
class Averages(GroupPlan):
    def prepare(self):
        for name in ("written", "replaced", "through_a_view"):
            self.register_buffer(name, torch.rand(DIM))
        self.listed = [self.written]

    def forward(self, x, ids):
        mean = x.detach().mean(0)
        self.listed[0].mul_(0.5).add_(mean)
        self.replaced = self.replaced / 2 + mean
        self.through_a_view[1:].copy_(mean[1:])
        return x + self.written + self.replaced + self.through_a_view


@part()
class LargeBuffer(GroupPlan):
    def prepare(self):
        self.register_buffer("features", torch.rand(40_000, DIM))
        self.register_buffer("queue", torch.rand(40_000, DIM))

    def forward(self, x, ids):
        head = self.queue[:BAGS]
        before = x * head.clone()
        self.queue[:BAGS] = x.detach()
        return before + head.sin() + self.features[ids].sum(1)


@part()
class Frozen(GroupPlan):
    def prepare(self):
        self.fixed = nn.Linear(DIM, DIM).requires_grad_(False)
        self.rows = nn.Embedding.from_pretrained(torch.rand(ROWS, DIM))

    def forward(self, x, ids):
        return self.fixed(x) + self.rows(ids).sum(1) + self.rows.weight.cos().mean(0)


@part()
class Listed(GroupPlan):
    def prepare(self):
        self.penalized = [self.layer.weight, {"table": (self.table.weight,)}]
        self.constant = torch.rand(DIM)

    def forward(self, x, ids):
        return x * self.constant + self.penalized[0].square().mean() + self.penalized[1]["table"][0][ids].sum(1)


@part()
class Filtered(GroupPlan):
    def prepare(self):
        self.scale = nn.Parameter(torch.rand(DIM))
        self.scale.is_marked = True

    def forward(self, x, ids):
        chosen = [each for each in self.layer.parameters() if isinstance(each, nn.Parameter)]
        return x * self.scale ** (2 if getattr(self.scale, "is_marked", False) else 1) + sum(map(torch.mean, chosen))


@part()
class Partial(GroupPlan):
    def prepare(self):
        self.project = functools.partial(F.linear, weight=self.layer.weight)
        self.read = functools.partial(F.embedding, weight=self.table.weight)

    def forward(self, x, ids):
        return self.project(x) + self.read(ids).sum(1)


@part()
class Closure(GroupPlan):
    def prepare(self):
        bias = self.layer.bias
        self.activation = lambda x, ids: self.layer(x).sin() * bias + self.table(ids).sum(1)

    def forward(self, x, ids):
        return self.activation(x, ids)


@part()
class MethodHook(GroupPlan):
    def prepare(self):
        self.inner, self.caught = nn.Linear(DIM, DIM), None
        self.inner.register_forward_hook(self.catch)
        self.inner.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)

    def catch(self, _, inputs, output):
        self.caught = output
        return output + self.layer.bias

    def forward(self, x, ids):
        return self.inner(x) * self.caught


@part(eager_only=True)
class ClosureHook(GroupPlan):
    def prepare(self):
        self.inner, self.outputs = nn.Linear(DIM, DIM), []
        self.inner.register_forward_hook(lambda _, __, output: self.outputs.append(output))

    def forward(self, x, ids):
        self.outputs.clear()
        self.inner(x)
        return x + self.outputs[0]


@part()
class Keeping(GroupPlan):
    def prepare(self):
        self.attention, self.last, self.notes = None, torch.zeros(()), {}

    def forward(self, x, ids):
        self.attention = x.softmax(-1)
        self.last, self.fresh, self.notes["rows"] = x.detach(), self.table(ids), x
        return self.attention * self.fresh.sum(1) + self.notes["rows"]


@part()
class Holder(GroupPlan):
    def prepare(self):
        self.parts = types.SimpleNamespace(layer=self.layer, bias=self.layer.bias)
        self.parent = [self]

    def forward(self, x, ids):
        return self.parts.layer(x) * self.parts.bias + self.parent[0].table(ids[:, 0])


@part()
class Parametrized(GroupPlan):
    def prepare(self):
        self.new = nn.utils.parametrizations.weight_norm(nn.Linear(DIM, DIM))
        self.weights = nn.ParameterList([torch.rand(DIM), torch.rand(DIM)])

    def forward(self, x, ids):
        return self.new(x) + torch.stack(list(self.weights)).prod(0)


@part(eager_only=True)
class SpectralHook(GroupPlan):
    def prepare(self):
        self.old = nn.utils.spectral_norm(nn.Linear(DIM, DIM))

    def forward(self, x, ids):
        return self.old(x)


class Sign(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


@part(eager_only=True)
class StraightThrough(GroupPlan):
    def forward(self, x, ids):
        return x @ Sign.apply(self.layer.weight) / DIM


@part()
class Decorated(GroupPlan):
    @torch.no_grad()
    def target(self, ids):
        return self.layer(self.table(ids[:, 0]))

    @torch.enable_grad()
    def forward(self, x, ids):
        return self.layer(x) - self.target(ids)


@part(eager_only=True)
class Keyed(GroupPlan):
    def prepare(self):
        self.factors, self.skipped = {self.layer: 3.0}, {self.layer.bias}

    def forward(self, x, ids):
        penalty = sum(each.square().mean() for each in self.layer.parameters() if each not in self.skipped)
        return self.layer(x) * self.factors.get(self.layer, 1.0) + penalty


@part(eager_only=True)
class Weak(GroupPlan):
    def prepare(self):
        self.inner = nn.Identity()
        vars(self.inner).update(parent=weakref.proxy(self), reference=weakref.ref(self))

    def forward(self, x, ids):
        self.mask = ids[:, :1] > 4
        return self.inner.parent.layer(x) * self.inner.reference().mask


@part(eager_only=True)
class Substituted(GroupPlan):
    def forward(self, x, ids):
        doubled = torch.func.functional_call(self.table, {"weight": 2 * self.table.weight}, ids[:, 0])
        self.table.requires_grad_(False)
        fixed = self.table(ids[:, 1]) + copy.deepcopy(self.table)(ids[:, 2])
        self.table.requires_grad_(True)
        return x + doubled + fixed


@part()
class Attention(GroupPlan):
    def prepare(self):
        self.block = nn.TransformerEncoderLayer(DIM, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, x, ids):
        return self.block(self.table(ids) + x.unsqueeze(1))[:, -1]


@part(eager_only=True)
class Recurrent(GroupPlan):
    def prepare(self):
        self.lstm = nn.LSTM(DIM, DIM, batch_first=True)

    def forward(self, x, ids):
        self.lstm.flatten_parameters()
        packed = nn.utils.rnn.pack_padded_sequence(self.table(ids), [3, 1, 2, 3, 1], True, enforce_sorted=False)
        return x + self.lstm(packed)[1][0][0]


@part(eager_only=True)
class Checkpointed(GroupPlan):
    def block(self, x, ids):
        return self.layer(x).sin() * self.table(ids).sum(1) + self.table.weight[ids[:, 0]]

    def forward(self, x, ids):
        x = checkpoint(self.block, x, ids, use_reentrant=False)
        return checkpoint(self.block, x, ids, use_reentrant=True)


class Product(torch.autograd.Function):
    """Its backward pass is not the true one, so that only calling it gives the right result."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight[:DIM]

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return -grad @ weight[:DIM].T, F.pad(2 * x.T @ grad, (0, 0, 0, len(weight) - DIM))


@part(eager_only=True)
class OwnFunction(GroupPlan):
    def forward(self, x, ids):
        return Product.apply(x, self.layer.weight) + Product.apply(x, self.table.weight)


@part(eager_only=True)
class Graph(GroupPlan):
    def prepare(self):
        self.register_buffer("edges", torch.eye(ROWS).roll(1, 0).to_sparse())
        self.loops = torch.eye(ROWS).to_sparse()

    def forward(self, x, ids):
        return x + torch.sparse.mm(self.loops, torch.sparse.mm(self.edges.t(), self.table.weight))[ids[:, 0]]


@part(eager_only=True)
class WithNumPy(GroupPlan):
    def prepare(self):
        self.shifts = np.arange(LENGTH)

    def forward(self, x, ids):
        shifted = torch.from_numpy((ids.numpy() + self.shifts) % ROWS)
        return x * float(np.abs(self.layer.bias.detach().numpy()).max()) + self.table(shifted).sum(1)


@part(eager_only=True)
class Penalty(GroupPlan):
    def forward(self, x, ids):
        (slope,) = torch.autograd.grad(self.layer(x.detach()).tanh().sum(), self.layer.weight, create_graph=True)
        ones = torch.ones_like(x, requires_grad=True)
        return slope.mean(0) + torch.autograd.grad(self.layer(x * ones).sin().sum(), ones, create_graph=True)[0] + x


class RandomModule(nn.Module):
    def __init__(self, names, rng):
        super().__init__()
        self.first = nn.Embedding(ROWS, DIM, padding_idx=rng.choice([None, None, 0, 3]))
        tables, layers = [self.first, nn.Embedding(ROWS, DIM)], [nn.Linear(DIM, DIM) for _ in range(2)]
        self.parts = nn.ModuleList(PARTS[name][0](rng.choice(tables), rng.choice(layers)) for name in names)
        self.term = None

    def encode(self, ids):
        x = self.first(ids).sum(1)
        for each in self.parts:
            x = each(x, ids).tanh()
        return x

    def forward(self, ids):
        return self.encode(ids).sum(-1)

    def with_term(self, ids):
        x = self.encode(ids)
        self.term = x.square().mean()
        return x.sum(-1)


def penalized(module, ids):
    return module(ids) + 0.01 * sum(each.square().sum() for each in module.parameters())


# Each takes `call(*args, method=...)` and ids, and gives a number for each bag.
LOSSES = {
    "forward": lambda call, ids: call(ids),
    "two calls": lambda call, ids: call(ids) * call(ids.flip(0)),
    "a method": lambda call, ids: call(ids, method="encode")[:, 0],
    "a penalty": lambda call, ids: call(ids, method=penalized),
    "a kept term": lambda call, ids: call(ids, method=lambda module, ids: module.with_term(ids) + module.term),
}
# In torch, a second call overwrites what these have saved for the first one's backward pass.
_ONLY_ONCE = {"Averages", "LargeBuffer", "SpectralHook"}


def random_case(seed, is_eager, first=None):
    """Returns a module in float64, a loss, batches, and the names of the module's parts and the loss."""
    rng = random.Random(seed)
    allowed = [name for name, (_, eager_only) in PARTS.items() if is_eager or not eager_only]
    names = [first or rng.choice(allowed), *rng.choices(allowed, k=rng.randrange(4))]
    rng.shuffle(names)
    loss = rng.choice([name for name in LOSSES if name != "two calls" or _ONLY_ONCE.isdisjoint(names)])
    torch.manual_seed(seed)
    torch.set_default_dtype(torch.float64)
    try:
        module = RandomModule(names, rng)
        batches = [(torch.randint(ROWS, (BAGS, LENGTH)), torch.randn(BAGS)) for _ in range(3)]
    finally:
        torch.set_default_dtype(torch.float32)

    def loss_fn(call, batch):
        return (LOSSES[loss](call, batch[0]) - batch[1]).square().mean()

    return module, loss_fn, batches, [*names, loss]


def called_in_torch(module):
    def call(*args, method="__call__"):
        return getattr(module, method)(*args) if isinstance(method, str) else method(module, *args)

    return call


def fingerprint(value, seen=None):
    """All that can be reached from a module: which objects, and what they hold."""
    seen = set() if seen is None else seen
    if id(value) in seen or type(value) in weakref.ProxyTypes:
        return id(value)
    if isinstance(value, torch.Tensor):
        return id(value), type(value), value.requires_grad, value.grad, value.to_dense().detach().numpy().tobytes()
    if isinstance(value, nn.Module | types.SimpleNamespace):
        seen.add(id(value))
        return id(value), fingerprint(vars(value), seen)
    if isinstance(value, dict):
        return id(value), {key: fingerprint(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return id(value), [fingerprint(item, seen) for item in value]
    return value.tobytes() if isinstance(value, np.ndarray) else value
