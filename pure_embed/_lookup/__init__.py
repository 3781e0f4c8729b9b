"""The lookup, the update, and the sparse gradient between them."""
