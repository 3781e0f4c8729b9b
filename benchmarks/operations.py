"""The public operations that have no section of their own, each beside what a user of torch would write instead."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pure_embed as pe

from .measuring import interleaved, show

_SECONDS = 0.15  # for each operation
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
_RATE = 0.05


class Size(NamedTuple):
    rows: int
    dim: int
    bags: int
    length: int


SIZES = {"small": Size(3_100, 24, 37, 3), "large": Size(710_000, 48, 5_300, 7)}


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    peer: Callable[[], object]
    compiles: bool = True
    advances: bool = False  # whether its result takes the place of its first argument


class Inputs:
    def __init__(self, size: Size) -> None:
        self.size = size
        self.tables, self.features = {"t": pe.Table(size.rows, size.dim)}, {"f": pe.Feature("t")}
        self.weights = torch.randn(size.rows, size.dim)
        self.ids = torch.randint(size.rows, (size.bags, size.length))
        self.distinct = self.ids.unique()
        self.grad = torch.randn(size.bags, size.dim)
        self.bags = pe.Jagged(self.ids.flatten(), torch.arange(size.bags + 1) * size.length)

    def state(self) -> pe.Embeddings:
        return pe.init(self.tables, self.features, pe.sgd(_RATE), weights={"t": self.weights})

    def module(self) -> nn.EmbeddingBag:
        return nn.EmbeddingBag.from_pretrained(self.weights.clone(), freeze=False, mode="sum", sparse=True)

    def sparse_gradient(self) -> Tensor:
        values = self.grad.repeat_interleave(self.size.length, 0)
        return torch.sparse_coo_tensor(self.ids.view(1, -1), values, self.weights.shape, check_invariants=False)


def lookups_and_updates(given: Inputs) -> Iterator[Operation]:
    emb, ids, weights, module = given.state(), {"f": given.ids}, given.weights.clone(), given.module()
    values, offsets, grads = given.bags.values, given.bags.offsets, {"f": given.grad}
    yield Operation("`lookup`", pe.lookup, (emb, ids), lambda: F.embedding_bag(given.ids, weights, mode="sum"))
    yield Operation(
        "`lookup` of a `Jagged`",
        pe.lookup,
        (emb, {"f": given.bags}),
        lambda: F.embedding_bag(values, weights, offsets, mode="sum", include_last_offset=True),
    )

    def add_gradient() -> None:
        weights.add_(given.sparse_gradient(), alpha=-_RATE)

    yield Operation("`update`", pe.update, (given.state(), ids, grads), add_gradient, advances=True)

    def torch_step() -> None:
        module(given.ids).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def by_value_and_grad(emb: pe.Embeddings) -> pe.Embeddings:
        _, grads = pe.value_and_grad(lambda emb: pe.lookup(emb, ids)["f"].square().mean())(emb)
        return pe.apply_gradients(emb, grads)

    optimizer = torch.optim.SGD(module.parameters(), _RATE)
    step, batch = pe.make_step(lambda _, rows, __: rows["f"].square().mean()), pe.Batch(ids)
    first = pe.TrainState(given.state())
    yield Operation("a step of `make_step`", lambda state: step(state, batch)[0], (first,), torch_step, advances=True)
    name = "`value_and_grad` and `apply_gradients`"
    yield Operation(name, by_value_and_grad, (given.state(),), torch_step, advances=True)

    grad, sparse = pe.sparse.gradient(emb, ids, grads), given.sparse_gradient()
    yield Operation("`sparse.gradient`", pe.sparse.gradient, (emb, ids, grads), given.sparse_gradient)
    yield Operation("`sparse.norm`", pe.sparse.norm, (emb, grad), lambda: sparse.coalesce().values().norm())
    yield Operation("`sparse.coalesce`", pe.sparse.coalesce, (emb, grad), sparse.coalesce)
    yield Operation("`sparse.rows`", pe.sparse.rows, (emb, grad), sparse.coalesce, compiles=False)
    yield Operation("`sparse.is_finite`", pe.sparse.is_finite, (grad,), lambda: given.grad.isfinite().all())


def whole_tables(given: Inputs) -> Iterator[Operation]:
    emb, weights, size, module = given.state(), given.weights, given.size, given.module()
    other, distinct = pe.with_weights(emb, {"t": -weights}), given.distinct
    rows, stack, tensors = weights[distinct], pe.stack([emb, other]), torch.stack([weights, -weights])
    once = functools.partial(Operation, compiles=False)
    yield once("`init`", pe.init, (given.tables, given.features, pe.sgd()), lambda: nn.Embedding(size.rows, size.dim))
    yield once("`freeze`", pe.freeze, (emb,), weights.clone)
    yield once("`quantize`", pe.quantize, (emb, 8), lambda: torch.ops.quantized.embedding_bag_byte_prepack(weights))
    yield Operation("`lerp`", pe.lerp, (emb, other, 0.1), lambda: torch.lerp(tensors[0], tensors[1], 0.1))
    yield Operation("`with_weights`", pe.with_weights, (emb, {"t": weights}), weights.clone)
    yield once(
        "`resize`", pe.resize, (emb, {"t": size.rows + 9}), lambda: torch.cat([weights, torch.randn(9, size.dim)])
    )
    adam = functools.partial(pe.rebuild, optimizer=pe.adam())
    yield once("`rebuild` for Adam", adam, (emb,), lambda: (weights.clone(), torch.zeros_like(tensors)))
    yield once("`stack`", pe.stack, ([emb, other],), lambda: torch.stack([weights, weights]))
    yield once("`take`", pe.take, (stack, 1), tensors[1].clone)
    yield once("`unstack`", pe.unstack, (stack,), lambda: [each.clone() for each in tensors])
    sweep = functools.partial(pe.sweep, lr=[0.1, 0.2])
    yield once("`sweep`", sweep, (emb,), lambda: torch.stack([weights, weights]))
    yield once("`convert.split`", pe.convert.split, (module, pe.sgd()), lambda: copy.deepcopy(module))
    state, _ = pe.convert.split(module, pe.sgd())
    yield once("`convert.merge`", pe.convert.merge, (module, state), lambda: copy.deepcopy(module))
    yield once("`convert.to_torch`", pe.convert.to_torch, (emb, "f"), given.module)
    yield once(
        "`diff`", pe.diff, (pe.with_rows(given.state(), "t", distinct, -rows), emb), lambda: weights.ne(0).any(1)
    )
    yield once(
        "`with_rows`",
        pe.with_rows,
        (given.state(), "t", distinct, rows),
        lambda: weights.index_copy_(0, distinct, rows),
        advances=True,
    )

    def renumbered() -> tuple[Tensor, Tensor]:
        used, ids = given.ids.unique(return_inverse=True)
        return weights[used], ids

    yield once("`restrict`", pe.restrict, (emb, [{"f": given.ids}]), renumbered)


def data(given: Inputs) -> Iterator[Operation]:
    count, lists = given.size.bags, given.ids.tolist()
    batch, order = pe.Batch({"f": given.ids}, given.grad), torch.randperm(count)
    matrix = scipy.sparse.csr_array((np.ones(given.ids.numel()), given.bags.values.numpy(), given.bags.offsets.numpy()))
    names = pd.Series([f"user {number}" for number in given.ids.flatten().tolist()])
    once = functools.partial(Operation, compiles=False)
    yield once("`Batch` of lists", pe.Batch, ({"f": lists},), lambda: torch.tensor(lists))
    yield once("indexing a `Batch`", batch.__getitem__, (order,), lambda: (given.ids[order], given.grad[order]))
    yield once("indexing a `Jagged`", given.bags.__getitem__, (order,), lambda: matrix[order.numpy()])
    yield once(
        "`Batch.concatenate`",
        pe.Batch.concatenate,
        ([batch] * 9,),
        lambda: (torch.cat([given.ids] * 9), torch.cat([given.grad] * 9)),
    )
    yield once("`hash_keys`", pe.hash_keys, (names,), lambda: pd.util.hash_pandas_object(names, index=False))


def draws(given: Inputs) -> Iterator[Operation]:
    key, shape, rows, logits = pe.random.key(0), given.grad.shape, given.size.rows, given.grad
    yield Operation("`random.uniform`", pe.random.uniform, (key, shape), lambda: torch.rand(shape))
    yield Operation("`random.normal`", pe.random.normal, (key, shape), lambda: torch.randn(shape))
    yield Operation("`random.randint`", pe.random.randint, (key, shape, 0, rows), lambda: torch.randint(rows, shape))
    yield Operation("`random.bernoulli`", pe.random.bernoulli, (key, 0.3, shape), lambda: torch.rand(shape) < 0.3)
    yield Operation("`random.permutation`", pe.random.permutation, (key, rows), lambda: torch.randperm(rows))
    yield Operation(
        "`random.categorical`", pe.random.categorical, (key, logits), lambda: logits.softmax(-1).multinomial(1)
    )
    yield Operation("`dropout`", pe.dropout, (logits, 0.1, key), lambda: F.dropout(logits, 0.1))


def retrieval(given: Inputs) -> Iterator[Operation]:
    queries, negatives, ranked, targets = given.grad, given.weights[:300], given.ids, given.ids[:, -1].clone()
    discounts = 1 / torch.arange(2, ranked.shape[1] + 2).log2()

    def softmax() -> Tensor:
        logits = torch.cat([(queries * queries).sum(-1, keepdim=True), queries @ negatives.T], 1)
        return -logits.log_softmax(-1)[:, 0].mean()

    yield Operation("`sampled_softmax`", pe.retrieval.sampled_softmax, (queries, queries, negatives), softmax)
    yield Operation(
        "`hit_rate`",
        pe.retrieval.hit_rate,
        (ranked, targets),
        lambda: (ranked == targets[:, None]).any(1).float().mean(),
    )
    yield Operation(
        "`ndcg`",
        pe.retrieval.ndcg,
        (ranked, targets),
        lambda: ((ranked == targets[:, None]) * discounts).amax(1).mean(),
    )


class Caller:
    def __init__(self, operation: Operation, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.advances = operation.advances
        self.function = function
        self.first, *self.others = arguments

    def __call__(self, _round: int) -> None:
        result = self.function(self.first, *self.others)
        if self.advances:
            self.first = result


def measure(operation: Operation) -> list[float | str]:
    """Returns the peer's µs, and ours over that: eagerly, and compiled."""
    ways = [operation.function, *[pe.jit(operation.function)] * operation.compiles]
    first, *others = operation.arguments
    contenders: list[Callable[[int], object]] = [lambda _: operation.peer()]
    contenders += [
        Caller(operation, way, (copy.deepcopy(first) if operation.advances else first, *others)) for way in ways
    ]
    for each in contenders:
        each(0)
    start = time.perf_counter()
    for each in contenders:
        each(0)
    rounds = min(max(int(_SECONDS / (time.perf_counter() - start)), _LEAST_ROUNDS), _MOST_ROUNDS)
    peer, *ours = interleaved(dict(enumerate(contenders)), rounds, warm_up=0).values()
    return [1e3 * peer, *(each / peer for each in ours), *[""] * (not operation.compiles)]


def rows() -> Iterator[list[object]]:
    inputs = list(map(Inputs, SIZES.values()))
    for subject in (lookups_and_updates, whole_tables, data, draws, retrieval):
        for by_size in zip(*map(subject, inputs), strict=True):
            yield [by_size[0].name, *(figure for each in by_size for figure in measure(each))]


def main() -> None:
    torch.manual_seed(0)
    columns = [column for size in SIZES for column in (f"{size}: the peer, µs", "eager", "compiled")]
    show("Each operation's time over its peer's", ["operation", *columns], rows())
