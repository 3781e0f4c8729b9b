"""Names the source code that something was compiled from, for the keys of caches on disk."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

KERNELS = Path(__file__).parent


@functools.cache
def source_digest(*places: Path) -> str:
    """Of the Python files among `places`, and of those under the folders among them."""
    files = [file for place in places for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:20]
