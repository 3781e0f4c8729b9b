"""Where tensors lie: allocation, tables outside the device's memory, and CUDA streams."""
