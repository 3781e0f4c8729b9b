"""Converts modules and tables from `torch.nn`, FBGEMM and TorchRec, and back to `torch.nn`."""
