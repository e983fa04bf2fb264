"""Formats as data, with their codecs, scale rules and scale layouts in plain PyTorch."""
