"""How a GPU reports a bad id or offset without being waited for.

A kernel skips the fault, and writes its feature's code to one word of the host's memory. The next call looks at that
word, which costs nothing, and raises. That clears the report.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .call.layout import Group
from .private_torch.modes import outside_inference_mode
from .reference.locate import bad_id_error

_SKIPPED = "This was in an earlier call on {}, which left it out. The states that you hold are valid."

postponing: set[int] = set()  # the threads in a call that has donated its state, which an error would lose


class _Reporter(NamedTuple):
    feature: str
    table: str
    rows: int


class Codes(NamedTuple):
    """Feature f has the code `first + 2 * f` for a bad id, which it puts in `bad_ids`, and the next for bad offsets."""

    first: int
    bad_ids: Tensor


class Reports:
    """The fault reports of one device. It is never freed, as a kernel may write to it after its call has returned."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"  # false under Triton's interpreter
        self.memory = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=self.is_gpu)
        self.address = self.memory.data_ptr()
        self.word = ctypes.c_int64.from_address(self.address)
        self.codes: dict[tuple[_Reporter, ...], Codes] = {}
        self.lock = threading.Lock()

    def codes_of(self, group: Group) -> Codes:
        tables = [group.tables[feature.table] for feature in group.features]
        # The size of a table that skips bad ids is in no message, so it needs no new codes when it grows.
        reporters = tuple(
            _Reporter(feature.name, table.name, 0 if table.skip_bad_ids else table.rows)
            for feature, table in zip(group.features, tables, strict=True)
        )
        with self.lock, outside_inference_mode():
            if reporters not in self.codes:
                bad_ids = torch.empty(len(reporters), dtype=torch.int64, device=self.device)
                self.codes[reporters] = Codes(1 + 2 * sum(map(len, self.codes)), bad_ids)
            return self.codes[reporters]

    def raise_any(self, wait: bool = False) -> None:
        if threading.get_ident() in postponing:
            return
        if self.is_gpu and (wait or self.word.value):  # so that no kernel is still writing its report
            torch.cuda.synchronize(self.device)
        code = self.word.value
        if not code:
            return
        self.word.value = 0
        for reporters, (first, bad_ids) in list(self.codes.items()):
            index, is_of_offsets = divmod(code - first, 2)
            if not 0 <= index < len(reporters):
                continue
            error: Exception = bad_id_error(*reporters[index], int(bad_ids[index]), count=1)
            if is_of_offsets:
                error = ValueError(
                    f"Feature {reporters[index].feature!r} had bad offsets: they must start at 0, never decrease, and "
                    "not pass the end of its ids."
                )
            raise type(error)(f"{error} {_SKIPPED.format(self.device)}")


by_device: dict[torch.device, Reports] = {}


@functools.cache
def reports_of(device: torch.device) -> Reports:
    return by_device.setdefault(device, Reports(device))


def raise_reported(wait: bool) -> None:
    """Raises for a fault that any device has reported or, with `wait`, has yet to report."""
    for reports in list(by_device.values()):
        reports.raise_any(wait)
