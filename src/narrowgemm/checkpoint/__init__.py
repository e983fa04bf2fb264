"""Quantised checkpoints in safetensors, read and written without transformers."""

from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.reader import load, stream
from narrowgemm.checkpoint.saving import save

__all__ = ["CheckpointError", "load", "save", "stream"]
