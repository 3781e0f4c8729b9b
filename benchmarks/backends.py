"""Whole steps of four models with many dense layers, compiled by the library's own compiler and by Inductor."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pure_embed as pe
from pure_embed.examples import _dlrm, _histories, sequences

from . import modules
from .measuring import interleaved, show
from .workloads import SHAPES, Workload


class Model(NamedTuple):
    name: str
    step: Callable[[Any, Any], tuple[Any, Tensor]]
    state: pe.TrainState
    batches: list[Any]


def dlrm(batch: int) -> Model:
    work = Workload(SHAPES["criteo"]._replace(batch=batch))
    inputs = torch.rand(batch, 13), (torch.rand(batch) < 0.25).float()
    state = pe.TrainState(work.state(), pe.dense.init(_dlrm.new_params(13, 26, 0.25), pe.adam(1e-3)))
    batches = [pe.Batch(columns, inputs) for columns in work.columns]
    return Model(f"DLRM, batch of {batch:,}", pe.make_step(_dlrm.loss_fn, joined=True), state, batches)


def deep_fm() -> Model:
    def loss_fn(state: pe.TrainState, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.binary_cross_entropy_with_logits(apply(state, batch[0]), batch[1])

    state, apply = pe.convert.split(modules.DeepFM(), pe.adagrad(0.05, eps=1e-6), pe.adam(1e-3))
    return Model("DeepFM", pe.make_step(loss_fn, takes_state=True), state, modules.some_clicks(50))


def sasrec() -> Model:
    data = _histories.synthetic()
    settings = sequences.Settings.suiting(data)
    batches = sequences.in_batches(data.without_last(2), settings.length, 0, torch.device("cpu"))
    module, state = sequences.new_model(data, settings)
    step = sequences.new_step(module, data.item_count, settings.negatives)
    return Model("SASRec", step, state, pe.unstack(batches))


def memory_layer() -> Model:
    def loss_fn(state: pe.TrainState, text: Tensor) -> Tensor:
        return F.cross_entropy(apply(state, text).flatten(0, 1), text[:, 2:].flatten())

    state, apply = pe.convert.split(modules.LanguageModel(), pe.rowwise_adagrad(1.0), pe.adam(1e-3))
    return Model("the memory layer", pe.make_step(loss_fn, takes_state=True), state, modules.some_texts(50))


def models() -> Iterator[Model]:
    yield from map(dlrm, (256, 2048))
    yield from (make() for make in (deep_fm, sasrec, memory_layer))


def measure(model: Model) -> list[object]:
    own = modules.Trainer(pe.jit(model.step), copy.deepcopy(model.state), model.batches)
    inductor = modules.Trainer(pe.jit(model.step, backend="inductor"), copy.deepcopy(model.state), model.batches)
    start = time.perf_counter()
    own(0)
    wait = time.perf_counter() - start
    inductor(0)
    ours, theirs = interleaved({"own": own, "inductor": inductor}, rounds=60).values()
    torch.testing.assert_close(own.losses[:3], inductor.losses[:3], atol=1e-3, rtol=1e-3)
    return [model.name, ours, theirs, ours / theirs, wait]


def main() -> None:
    torch.manual_seed(0)
    columns = ["model", "ms", "under Inductor", "ours over that", "compiling, s"]
    show("A step by each back end", columns, map(measure, models()))
