"""`scan`: a compiled loop over batches, and its gradient."""
