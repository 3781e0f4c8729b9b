"""The same step in plain JAX, in the quickest forms found. The state is donated, so no old one stays valid."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import pure_embed as pe

from .workloads import RATE, Workload

_EPS = 1e-8
_ROWS_AT_ONCE = 1024


def is_installed() -> bool:
    return importlib.util.find_spec("jax") is not None


class Stack(NamedTuple):
    """Some tables of one width, end to end."""

    weights: Any
    accumulator: Any
    marks: Any  # for each row, one of the places where it was last used. Sorting, as `jnp.unique` does, is slower


def _rows_in(stack: Stack, ids: Any) -> Any:
    import jax.numpy as jnp

    tables = len(ids)
    return ids + len(stack.weights) // tables * jnp.arange(tables)[:, None, None]


def _after(pooled: Any, grad: Any) -> Any:
    """A real gradient depends on the pooled rows. Without that, XLA copies the table so as to read it later."""
    return grad + 0 * pooled


def _adagrad(stack: Stack, rows: Any, is_used: Any, sums: Any) -> Stack:
    import jax.numpy as jnp

    written = jnp.where(is_used, rows, len(stack.weights))
    accumulator = stack.accumulator.at[written].add(jnp.square(sums).mean(-1), mode="drop")
    change = -RATE / (jnp.sqrt(accumulator[rows]) + _EPS)[:, None] * sums
    return Stack(stack.weights.at[written].add(change, mode="drop"), accumulator, stack.marks)


def at_once(stack: Stack, ids: Any, grad: Any) -> tuple[Stack, Any]:
    """`ids` is `[tables, bags, length]`, and `grad` and the pooled rows are `[tables, bags, dim]`."""
    import jax
    import jax.numpy as jnp

    rows = _rows_in(stack, ids).reshape(-1)
    pooled = jax.lax.optimization_barrier(stack.weights[rows].reshape(*ids.shape, -1).sum(2))
    places = jnp.arange(len(rows))
    marks = stack.marks.at[rows].set(places)
    each_grad = jnp.repeat(_after(pooled, grad).reshape(-1, grad.shape[-1]), ids.shape[-1], axis=0)
    sums = jnp.zeros_like(each_grad).at[marks[rows]].add(each_grad)
    return _adagrad(stack._replace(marks=marks), rows, marks[rows] == places, sums), pooled


def in_loops(stack: Stack, ids: Any, grad: Any) -> tuple[Stack, Any]:
    """Does what `at_once` does, a table at a time.

    XLA maps its temporary arrays afresh in each step unless they are small, and long bags make them large.
    """
    import jax

    return jax.lax.scan(lambda stack, table: _step_of_table(stack, *table), stack, (_rows_in(stack, ids), grad))


def _step_of_table(stack: Stack, bags: Any, grad: Any) -> tuple[Stack, Any]:
    import jax
    import jax.numpy as jnp

    pooled, _ = jax.lax.scan(lambda total, rows: (total + stack.weights[rows], None), jnp.zeros_like(grad), bags.T)
    pooled = jax.lax.optimization_barrier(pooled)
    grad = _after(pooled, grad)
    rows = bags.reshape(-1)
    places = jnp.arange(len(rows))
    marks = stack.marks.at[rows].set(places)
    zeros = jnp.zeros((len(rows), grad.shape[-1]))
    sums, _ = jax.lax.scan(lambda sums, marked: (sums.at[marked].add(grad), None), zeros, marks[bags.T])

    # Only the distinct rows are updated, so their places are gathered at the front.
    is_marked = marks[rows] == places
    distinct = is_marked.sum()
    chunk = min(_ROWS_AT_ONCE, len(rows))
    room = len(rows) + chunk
    marked = jnp.zeros(room, int).at[jnp.where(is_marked, is_marked.cumsum() - 1, room)].set(places, mode="drop")

    def update_chunk(number: Any, stack: Stack) -> Stack:
        at = jax.lax.dynamic_slice(marked, [number * chunk], [chunk])
        return _adagrad(stack, rows[at], number * chunk + jnp.arange(chunk) < distinct, sums[at])

    return jax.lax.fori_loop(0, -(-distinct // chunk), update_chunk, stack._replace(marks=marks)), pooled


class Jax:
    """With `stacked`, the tables of one width share an array. Otherwise each has its own."""

    def __init__(
        self, work: Workload, like: pe.Embeddings, form: Callable[[Stack, Any, Any], tuple[Stack, Any]], stacked: bool
    ) -> None:
        import jax
        import jax.numpy as jnp

        self.form = form
        self.names = list(like.tables)
        self.widths = list(work.shape.widths().values())
        kinds = self.widths if stacked else range(len(self.names))
        self.groups = [[table for table, its in enumerate(kinds) if its == kind] for kind in dict.fromkeys(kinds)]
        self.state = []
        for group in self.groups:
            weights = jnp.array(torch.cat([like.table(self.names[table]) for table in group]).numpy())
            self.state.append(Stack(weights, jnp.zeros(len(weights)), jnp.zeros(len(weights), jnp.int32)))
        self.all_ids = jnp.array(work.flat.int().numpy())
        self.ids = list(self.all_ids)
        self.grad = jnp.array(work.grad.numpy())
        self.compiled_step = jax.jit(self._step, donate_argnums=0)
        self.compiled_scan = jax.jit(self._scan, donate_argnums=0)

    def _step(self, state: list[Stack], ids: Any, grad: Any) -> tuple[list[Stack], Any]:
        import jax.numpy as jnp

        grads = jnp.split(grad, list(itertools.accumulate(self.widths))[:-1], axis=1)
        later = []
        pooled: dict[int, Any] = {}
        for stack, group in zip(state, self.groups, strict=True):
            stack, rows = self.form(stack, ids[np.array(group)], jnp.stack([grads[table] for table in group]))
            later.append(stack)
            pooled.update(zip(group, rows, strict=True))
        return later, jnp.concatenate([pooled[table] for table in range(len(grads))], axis=1)

    def _scan(self, state: list[Stack], all_ids: Any, grad: Any) -> tuple[list[Stack], Any]:
        import jax

        def body(state: list[Stack], ids: Any) -> tuple[list[Stack], Any]:
            later, pooled = self._step(state, ids, grad)
            return later, pooled.sum()

        return jax.lax.scan(body, state, all_ids)

    def __call__(self, number: int) -> None:
        self.state, self.pooled = self.compiled_step(self.state, self.ids[number], self.grad)
        self.pooled.block_until_ready()

    def scan(self, _number: int) -> None:
        self.state, sums = self.compiled_scan(self.state, self.all_ids, self.grad)
        sums.block_until_ready()

    def assert_agrees_with(self, emb: pe.Embeddings) -> None:
        for stack, group in zip(self.state, self.groups, strict=True):
            ours = torch.cat([emb.table(self.names[table]) for table in group])
            torch.testing.assert_close(ours, torch.from_numpy(np.array(stack.weights)), atol=2e-3, rtol=2e-3)
