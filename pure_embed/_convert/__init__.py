"""Modules and tables from and to `torch.nn`, FBGEMM and TorchRec."""
