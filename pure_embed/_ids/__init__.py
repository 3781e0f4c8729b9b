"""The containers that users give ids in, and how those are packed for the kernels."""
