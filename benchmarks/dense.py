"""The dense optimizers on 200 tensors, beside torch.optim's `foreach=True`."""

from __future__ import annotations

from typing import Any

import torch

import pure_embed as pe

from .measuring import interleaved, show

PAIRS: dict[str, tuple[pe.Optimizer, Any]] = {
    "SGD with momentum": (pe.sgd(0.01, momentum=0.9), lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, foreach=True)),
    "Adagrad": (pe.adagrad(0.01), lambda p: torch.optim.Adagrad(p, 0.01, eps=1e-8, foreach=True)),
    "AdamW": (pe.adam(0.01, weight_decay=0.01), lambda p: torch.optim.AdamW(p, 0.01, foreach=True)),
}


def measure(name: str, width: int) -> list[Any]:
    params = [torch.nn.Parameter(torch.randn(shape)) for _ in range(100) for shape in ((width, width), (width,))]
    grads = [torch.randn_like(param) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    state, theirs, update = [pe.dense.init(params, PAIRS[name][0])], PAIRS[name][1](params), pe.jit(pe.dense.update)
    times = interleaved(
        {"ours": lambda _: state.append(update(state.pop(), grads)), "torch": lambda _: theirs.step()}, 40
    )
    torch.testing.assert_close(state[0].params, params, atol=1e-4, rtol=1e-4)
    return [name, width, *times.values(), times["torch"] / times["ours"]]


def main() -> None:
    rows = (measure(name, width) for width in (32, 256) for name in PAIRS)
    show("100 square matrices and 100 biases, ms", ["optimizer", "width", "pure_embed", "torch", "ratio"], rows)
