"""Steps around a product. Each is a Triton kernel on a GPU, and plain PyTorch elsewhere."""
