"""Seeds torch's global generators from a key, for the draws of eager code that cannot be redirected."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import torch

from pure_embed_kernels.private_torch.modes import in_plain_torch
from pure_embed_kernels.private_torch.transforms import is_batched, vmap_allows_draws

from .keys import Key, stream_for_draws

R = TypeVar("R")
_GeneratorStates: TypeAlias = tuple[bytes, list[int]]  # the state of the CPU's generator, and the offset of each GPU's

_SEEDING_TORCH = 0  # the child of a key's stream that seeds torch. Redirected draws count from 1
_lock = threading.RLock()  # all threads share the generators


def _generators() -> list[torch.Generator]:
    """Returns the global generators. Those of GPUs exist only once CUDA has started."""
    return [torch.default_generator, *torch.cuda.default_generators]


def generator_states() -> _GeneratorStates:
    """Returns something that differs after any draw from a global generator."""
    gpu_offsets = [generator.get_offset() for generator in torch.cuda.default_generators]
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes), gpu_offsets


@in_plain_torch
def _restore(states: _GeneratorStates) -> None:
    cpu_state, gpu_offsets = states
    torch.default_generator.set_state(torch.frombuffer(bytearray(cpu_state), dtype=torch.uint8))
    for generator, offset in zip(torch.cuda.default_generators, gpu_offsets, strict=False):
        generator.set_offset(offset)


@contextlib.contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Seeds the global generators from `key`, and restores their states afterwards."""
    seed = stream_for_draws(key).child(_SEEDING_TORCH).as_key()
    if is_batched(seed):
        with _refusing_draws() if vmap_allows_draws() else contextlib.nullcontext():  # or else torch refuses them
            yield
        return
    # A backward pass may draw again, as checkpointing does. On autograd's GPU thread it would wait for ever for this
    # lock, so it is kept on this thread.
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
    """Runs a loss, and seeds torch for it only once it has been seen to draw from a global generator.

    Seeding costs as much as a small step.
    """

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
