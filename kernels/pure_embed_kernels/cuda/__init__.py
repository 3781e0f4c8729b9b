"""Triton kernels. Nothing here waits for the device, so bad ids are masked and counted, not raised."""
