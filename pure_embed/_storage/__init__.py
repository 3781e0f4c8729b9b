"""States on disk, for serving, and from other libraries."""
