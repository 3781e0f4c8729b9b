"""Words errors and warnings, and takes the library's frames out of tracebacks."""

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
_LIBRARY_MODULES = ("pure_embed._", "pure_embed_kernels.")
_PROTECTION_MODULE = "pure_embed._purity.protection"  # every call of torch in a loss passes through it


class PerformanceWarning(UserWarning):
    """A step on a large table costs O(table), not O(touched rows). The message says why."""


def warn_if_large(buffer: Tensor, message: str) -> None:
    if buffer.numel() * buffer.element_size() >= _LARGE_BYTES:
        # Python shows a message once for each line that warns, so all warnings are attributed to this line.
        warnings.warn(message, PerformanceWarning, stacklevel=1)


def listed(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more


def unknown(what: str, name: object, known: Iterable[str], where: str = "") -> ValueError:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The choices are: {listed(names) or 'none'}."
    return ValueError(f"There is no {what} {name!r}{where}. {hint}")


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
            if _module_of(frame).startswith(_LIBRARY_MODULES):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_users_frame(frame: FrameType) -> bool:
    return not _module_of(frame).startswith((*_LIBRARY_MODULES, "torch"))


def _is_wrapper_frame(frame: FrameType) -> bool:
    return _module_of(frame).startswith((*_LIBRARY_MODULES, "torch._functorch.", "torch.nn.utils.stateless"))


def tidy_traceback(error: BaseException) -> None:
    """Drops the library's frames that only lead to the user's code, from an error that leaves a step."""
    release_frames(error)
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    last_of_user = max((index for index, entry in enumerate(entries) if _is_users_frame(entry.tb_frame)), default=0)
    shortened = None
    for index, entry in reversed(list(enumerate(entries))):
        frame = entry.tb_frame
        only_forwards_a_call = _module_of(frame) == _PROTECTION_MODULE and entry.tb_next is not None
        leads_to_user = index < last_of_user and _is_wrapper_frame(frame)
        if not only_forwards_a_call and not leads_to_user:
            line = entry.tb_lineno or frame.f_code.co_firstlineno  # Ctrl-C can come in a jump that has no line number
            shortened = TracebackType(shortened, frame, entry.tb_lasti, line)
    error.__traceback__ = shortened
