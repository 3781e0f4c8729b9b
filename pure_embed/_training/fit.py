"""A training loop for notebooks and small programs."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._tables.check import check

State = TypeVar("State")
_COMPILING = "compiling the first step, which can take a minute"


class Fit(NamedTuple, Generic[State]):
    state: State
    losses: Tensor  # `[steps]`, or `[steps, members]` for a stack
    interrupted: bool


def fit(
    step: Callable[[State, Any], tuple[State, Any]], state: State, batches: Iterable[Any], *, progress: bool = True
) -> Fit[State]:
    """Runs `state, loss = step(state, batch)` over `batches`. On Ctrl-C it returns the last whole state.

    Args:
        progress: Show a progress bar with the latest loss (for a stack, the lowest).
    """
    from tqdm import tqdm

    losses: list[Tensor] = []
    done, interrupted = 0, False
    # A donating step has no earlier state to fall back on, so it is left to finish.
    shield = _deferring_interrupts if getattr(step, "_donates", False) else contextlib.nullcontext
    total = len(batches) if isinstance(batches, Sized) else None
    try:
        with tqdm(total=total, postfix=_COMPILING, disable=not progress) as bar:
            for batch in batches:
                with shield():
                    later, result = step(state, batch)
                    losses.append((result[0] if isinstance(result, tuple) else result).detach())
                    state, done = later, len(losses)
                if done == 1:
                    bar.set_postfix_str("")
                if bar.update():  # a few times a second, as reading from a GPU waits for it
                    check(state)
                    bar.set_postfix(loss=float(losses[-1].nan_to_num(torch.inf).min()), refresh=False)
    except KeyboardInterrupt:
        interrupted = True
    check(state)
    return Fit(state, torch.stack(losses[:done]).cpu() if done else torch.empty(0), interrupted)


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)
