"""The public functions, and how a call reaches its kernel: directly, or through torch.library."""
