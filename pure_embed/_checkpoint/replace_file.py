"""Replaces a file so that it is at every moment the old one or the whole new one, also after a power cut."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import secrets
import stat
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_MAX_STEM_LENGTH = 32  # characters, because the name of a partial file must stay under 255 bytes

if sys.platform == "win32":

    def _lock(file: BinaryIO, held: contextlib.ExitStack) -> None:
        """Windows needs no lock, because it removes no file that is open."""

else:
    import fcntl

    def _lock(file: BinaryIO, held: contextlib.ExitStack) -> None:
        """Raises if another save has the lock. A lock lasts until `held` closes or its process ends."""
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held.callback(os.close, os.dup(file.fileno()))


def replace(target: Path, fill: Callable[[BinaryIO], None]) -> None:
    """Writes a hidden file beside `target`, and renames that."""
    stem = _stem_of_partial_files(target.name)
    for earlier in target.parent.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 8}.partial"):
        _remove_if_abandoned(earlier)
    while not _replace_through(target.with_name(f"{stem}.{secrets.token_hex(4)}.partial"), target, fill):
        pass
    _sync_folder(target.parent)


def _replace_through(partial: Path, target: Path, fill: Callable[[BinaryIO], None]) -> bool:
    """Returns False, and has written nothing, if another save took the new file for an abandoned one."""
    try:
        with contextlib.ExitStack() as held:
            with open(partial, "xb") as file:
                if not _claim(file, held) or not partial.exists():
                    return False
                if target.exists():
                    partial.chmod(stat.S_IMODE(target.stat().st_mode))
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        return True
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)
        raise


def _claim(file: BinaryIO, held: contextlib.ExitStack) -> bool:
    """Locks a new partial file. Returns False if another save has locked it first, to remove it."""
    try:
        _lock(file, held)
    except OSError as error:  # where there are no locks, no other save removes the file either
        return not isinstance(error, BlockingIOError)
    return True


def _stem_of_partial_files(name: str) -> str:
    if len(name) <= _MAX_STEM_LENGTH:
        return f".{name}"
    return f".{name[:_MAX_STEM_LENGTH]}{zlib.crc32(os.fsencode(name)):08x}"


def _remove_if_abandoned(partial: Path) -> None:
    """Removes a partial file unless it is locked. A save that is killed leaves its file, and loses its lock."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        with open(partial, "r+b") as file:
            _lock(file, held)
        partial.unlink()


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents, so that they survive a power cut."""
    missing = [each for each in (folder, *folder.parents) if not each.is_dir()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync_folder(each.parent)


def _sync_folder(folder: Path) -> None:
    """A new name is on the disk only once its folder is synced. Some systems cannot open or sync a folder."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
