"""What several modules need in order to say what went wrong."""

from __future__ import annotations

import contextlib
import difflib
import traceback
import warnings
from collections.abc import Iterable
from types import FrameType, TracebackType

from torch import Tensor

_LARGE_BYTES = 16 << 20
_NAMES_SHOWN = 12
_OWN_MODULES = ("pure_embed._", "pure_embed_kernels.")
_MODE = "pure_embed._purity.protection"  # which every call of torch in a loss passes through


class PerformanceWarning(UserWarning):
    """A step on a large table costs O(table), not O(touched rows). The message says why."""


def warn_if_large(buffer: Tensor, message: str) -> None:
    if buffer.numel() * buffer.element_size() >= _LARGE_BYTES:
        # From this one line, so that Python shows each message once.
        warnings.warn(message, PerformanceWarning, stacklevel=1)


def listed(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more


def unknown(kind: str, name: object, known: Iterable[str], where: str = "") -> ValueError:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The choices are: {listed(names) or 'none'}."
    return ValueError(f"There is no {kind} {name!r}{where}. {hint}")


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def release_frames(error: BaseException | None) -> None:
    """Drops the variables of the library's finished frames in a traceback. The user's stay, for a debugger.

    A notebook keeps its last traceback, and a view of a table in one would make the next step copy that table.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(
        (*_OWN_MODULES, "torch._functorch.", "torch.nn.utils.stateless")
    )


def tidy_traceback(error: BaseException) -> None:
    """For an error that leaves a step. It drops the library's frames that only lead to the user's code."""
    release_frames(error)
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    is_users = [
        not each.tb_frame.f_globals.get("__name__", "").startswith((*_OWN_MODULES, "torch")) for each in entries
    ]
    last_of_user = max((place for place, holds in enumerate(is_users) if holds), default=0)
    shortened = None
    for place, each in reversed(list(enumerate(entries))):
        is_mode = each.tb_frame.f_globals.get("__name__") == _MODE and each.tb_next is not None
        if not is_mode and (place >= last_of_user or not _is_plumbing(each.tb_frame)):
            line = each.tb_lineno or each.tb_frame.f_code.co_firstlineno  # Ctrl-C can come in a jump that has none
            shortened = TracebackType(shortened, each.tb_frame, each.tb_lasti, line)
    error.__traceback__ = shortened
