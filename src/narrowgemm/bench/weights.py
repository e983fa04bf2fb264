"""The matrices of a safetensors file, gathered by the part that they play in the model."""

import fnmatch
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrowgemm.bench.dense import jobs_for
from narrowgemm.bench.setup import BenchJob, Setup, Shape
from narrowgemm.nn.names import gathered

_FLOAT_TYPES = ("BF16", "F16", "F32")


class WeightsError(ValueError):
    """The file has nothing that can be measured."""


def model_jobs(
    setup: Setup, path: Path, pattern: str, tokens: Sequence[int]
) -> tuple[list[BenchJob], int]:
    """Also returns how many of the tensors that match `pattern` are not float matrices."""
    matrices: dict[str, Shape] = {}
    try:
        with safe_open(path, "pt") as file:
            names = [name for name in list(file.keys()) if fnmatch.fnmatchcase(name, pattern)]
            for name in names:
                entry = file.get_slice(name)
                shape = entry.get_shape()
                if len(shape) == 2 and all(shape) and entry.get_dtype() in _FLOAT_TYPES:
                    matrices[name] = shape[0], shape[1]
    except (SafetensorError, OSError) as error:
        raise WeightsError(f"{path} cannot be read as safetensors: {error}") from None
    if not matrices:
        raise WeightsError(
            f"{path} has no bf16, fp16 or fp32 matrix whose name matches {pattern!r}"
        )
    jobs = []
    for label, sides, members in gathered(matrices):
        jobs += jobs_for(
            setup, label, sides, functools.partial(_read, setup, path, members), tokens
        )
    return jobs, len(names) - len(matrices)


def _read(setup: Setup, path: Path, names: Sequence[str]) -> Iterator[Tensor]:
    with safe_open(path, "pt") as file:
        for name in names:
            matrix = file.get_tensor(name).to(setup.device)
            if not matrix.isfinite().all():
                raise WeightsError(
                    f"{name!r} in {path} holds NaN or Inf; leave it out with --match"
                )
            yield matrix
