"""The same step in plain JAX, in the quickest form that was found: the state is donated, so no old one stays valid."""

from __future__ import annotations

import importlib.util
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

import pure_embed as pe

from .workloads import RATE, Workload

_EPS = 1e-8


def is_installed() -> bool:
    return importlib.util.find_spec("jax") is not None


class Stack(NamedTuple):
    """Some tables of one width, end to end."""

    weights: Any
    accumulator: Any
    marks: Any  # for each row, one of the places where it was last used. Sorting, as `jnp.unique` does, is slower


def _step_of_stack(stack: Stack, ids: Any, grad: Any) -> tuple[Stack, Any]:
    """`ids` is `[tables, bags, length]`, and `grad` and the pooled rows are `[tables, bags, dim]`."""
    import jax
    import jax.numpy as jnp

    tables, _, length = ids.shape
    rows = (ids + len(stack.weights) // tables * jnp.arange(tables)[:, None, None]).reshape(-1)
    pooled = stack.weights[rows].reshape(*ids.shape, -1).sum(2)
    # A real gradient depends on the pooled rows. Without that, XLA copies the table so as to read it later.
    pooled = jax.lax.optimization_barrier(pooled)
    grad = grad + 0 * pooled

    places = jnp.arange(len(rows))
    marks = stack.marks.at[rows].set(places)
    each_grad = jnp.repeat(grad.reshape(-1, grad.shape[-1]), length, axis=0)
    sums = jnp.zeros_like(each_grad).at[marks[rows]].add(each_grad)
    owned = jnp.where(marks[rows] == places, rows, len(marks))
    accumulator = stack.accumulator.at[owned].add(jnp.square(sums).mean(-1), mode="drop")
    change = -RATE / (jnp.sqrt(accumulator[rows]) + _EPS)[:, None] * sums
    return Stack(stack.weights.at[owned].add(change, mode="drop"), accumulator, marks), pooled


class Jax:
    """With `stacked`, the tables of one width share an array. Otherwise the step loops over the tables."""

    def __init__(self, work: Workload, like: pe.Embeddings, stacked: bool) -> None:
        import jax
        import jax.numpy as jnp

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
            stack, rows = _step_of_stack(stack, ids[np.array(group)], jnp.stack([grads[table] for table in group]))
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
