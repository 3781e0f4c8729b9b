"""The specification, in plain torch: differentiable, runs on any device, and costs O(table)."""
