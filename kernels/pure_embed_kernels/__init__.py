"""The operators and kernels behind `pure_embed`. They know tensors, not states, and none of this is public."""
