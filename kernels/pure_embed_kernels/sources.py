"""Names the source code that something was compiled from, for the keys of caches on disk."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

KERNELS = Path(__file__).parent


@functools.cache
def source_digest(*paths: Path) -> str:
    """Returns a hash of the Python files in `paths`, and of those under the folders in `paths`."""
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:20]
