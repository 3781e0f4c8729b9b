"""Seeds torch's global generators from a key, for the draws of eager code that cannot be redirected."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from pure_embed_kernels.private_torch.modes import in_plain_torch
from pure_embed_kernels.private_torch.transforms import is_batched, vmap_allows_draws

from .keys import Key, for_draws

R = TypeVar("R")

_SEEDING_TORCH = 0  # as a child of a key's stream. The draws count from 1
_lock = threading.RLock()  # all threads share the generators


def _generators() -> list[torch.Generator]:
    """Those of GPUs exist only once CUDA has started."""
    return [torch.default_generator, *torch.cuda.default_generators]


def generator_states() -> list[Any]:
    """Returns something that differs after any draw from a global generator."""
    on_gpus = map(torch.Generator.get_offset, torch.cuda.default_generators)
    state = torch.default_generator.get_state()
    return [ctypes.string_at(state.data_ptr(), state.nbytes), *on_gpus]


@in_plain_torch
def _restore(states: list[Any]) -> None:
    """Takes what `generator_states` gave."""
    torch.default_generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
    for generator, offset in zip(torch.cuda.default_generators, states[1:], strict=False):
        generator.set_offset(offset)


@contextlib.contextmanager
def seeded(key: Key) -> Iterator[None]:
    """The generators get their own states back afterwards."""
    seed = for_draws(key).child(_SEEDING_TORCH).as_key()
    if is_batched(seed):
        with _refusing_draws() if vmap_allows_draws() else contextlib.nullcontext():  # or else torch refuses them
            yield
        return
    # A backward pass may draw again, as checkpointing does. On a GPU's own thread it would wait for this lock for ever.
    with _lock, torch.autograd.set_multithreading_enabled(False):
        generators = _generators()
        states = [generator.clone_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(int(seed))
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state.get_state())


@contextlib.contextmanager
def _refusing_draws() -> Iterator[None]:
    before = generator_states()
    yield
    if generator_states() != before:
        raise RuntimeError(
            "A function drew from torch's global generator, which cannot be seeded for each member of a vmap. "
            "Draw with pe.random, from the key that make_step(..., with_key=True) passes."
        )


class SeededIfNeeded:
    """Runs a loss. Seeding costs as much as a small step, so it starts once the loss is seen to need it."""

    is_needed = False

    def __call__(self, run: Callable[[], R], key: Callable[[], Key]) -> R:
        if not self.is_needed:
            before = generator_states()
            result = run()
            if generator_states() == before:
                return result
            self.is_needed = True
            _restore(before)
        with seeded(key()):
            return run()
