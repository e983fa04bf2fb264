"""The step of `narrowgemm quantize` that calibrates, and the folder from which it resumes."""

import contextlib
import dataclasses
import hashlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from narrowgemm.calibration import texts
from narrowgemm.calibration.batches import batches_of
from narrowgemm.calibration.scales import takes_input_scale
from narrowgemm.calibration.settings import GENERATED, CalibrationSettings, Names
from narrowgemm.calibration.store import Store
from narrowgemm.checkpoint.contents import Contents
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.checkpoint.planning import Role
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.cli.checkpoints import handling_files
from narrowgemm.cli.options import failure, parsing
from narrowgemm.nn.budget import mean_bits
from narrowgemm.nn.calibrated import Calibration
from narrowgemm.nn.options import Options, Packing

# With this in its name, a folder does not make the output count as occupied.
_WORK = ".unfinished-calibration"
_FLAGS = Names("--calibrate or --calibration-data", "--calibration-tokens", "--seed", "--bits")


@dataclass(frozen=True)
class CalibrationJob:
    """`documents` are those of the user's file. Without them, the model writes its own text."""

    settings: CalibrationSettings
    documents: list[texts.Document] | None


class Calibrated(NamedTuple):
    """`roles` have the formats that a budget of bits chose."""

    rounding: Calibration
    roles: dict[str, Role]
    report: dict[str, Any]


def calibration_job(
    is_generated: bool, file: Path | None, tokens: int, seed: int, bits: float | None
) -> CalibrationJob | None:
    """From the command's options. It reads the file, so that a fault in it shows at once."""
    settings = CalibrationSettings(tokens, seed, bits, _FLAGS)
    if not is_generated and file is None:
        settings.require_unused()
        return None
    with handling_files(), _reporting():
        documents = None if file is None else texts.read_documents(file.expanduser())
    return CalibrationJob(settings, documents)


def as_if_calibrated(contents: Contents) -> Contents:
    """With stand-ins for the input scales, for asking beforehand which loaders will open it."""
    packed = {
        name: dataclasses.replace(layer, input_scale=1.0)
        for name, layer in contents.packed.items()
        if takes_input_scale(layer.activations)
    }
    return dataclasses.replace(contents, packed=contents.packed | packed)


@contextlib.contextmanager
def calibrating(
    job: CalibrationJob,
    reader: Reader,
    tensors: Mapping[str, Stored],
    roles: Mapping[str, Role],
    view: ModelView,
    *,
    options: Options,
    device: torch.device,
    output: Path,
    tokenizer_folder: Path,
) -> Iterator[Calibrated]:
    """Write the checkpoint within it. Unless that succeeds, the work is kept for another try."""
    if (skeleton := getattr(view, "skeleton", None)) is None:
        raise CheckpointError(
            f"calibration runs the model, and transformers is not installed or lacks the "
            f"architecture of {reader.folder}. Load it yourself, and call quantize_model"
        )
    from narrowgemm.integrations.transformers.language import require_causal
    from narrowgemm.integrations.transformers.streaming import open_streamed

    if job.documents is None or skeleton.config.is_encoder_decoder:
        require_causal(skeleton.model)
    packings: dict[str, dict[int, Packing]] = {}
    for role in roles.values():
        if role.packing:
            packings.setdefault(role.module, {})[role.matrix] = role.packing
    by_layer = {
        skeleton.layers[name]: tuple(each[index] for index in sorted(each))
        for name, each in packings.items()
    }
    model, streamed = open_streamed(reader, tensors, roles, skeleton, device)
    with parsing():
        calibration = Calibration(model, by_layer, options, job.settings)
    with _reporting():
        sequences = None if job.documents is None else _sequences(job, tokenizer_folder, model)
    identity = (_sources(reader, tensors), packings, options, job.settings, sequences, device)
    with _work_folder(output, identity) as store:
        was_begun = any(store.folder.iterdir())
        source = GENERATED if sequences is None else batches_of(sequences, device)
        with _reporting():
            calibration.run(source, store, streamed, device)
        chosen = {
            name: each for layer, each in calibration.packings.items() for name in layer.names
        }
        report = {
            "seed": job.settings.seed,
            "tokens": job.settings.tokens if sequences is None else sum(map(len, sequences)),
            "resumed": was_begun,
            "bits": mean_bits(calibration.packings),
            "kl": calibration.kl,
            "uncalibrated": calibration.uncalibrated,
        }
        roles = {
            name: dataclasses.replace(role, packing=chosen[role.module][role.matrix])
            if role.packing
            else role
            for name, role in roles.items()
        }
        yield Calibrated(calibration, roles, report)


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """What is wrong with the data or the model, such as NaN, ends the command without a trace."""
    try:
        yield
    except ValueError as error:
        raise failure(error, status=1) from None


def _sequences(job: CalibrationJob, tokenizer_folder: Path, model: Any) -> list[list[int]]:
    from narrowgemm.integrations.transformers.language import context_length, load_tokenizer

    assert job.documents is not None
    length = min(texts.LENGTH, context_length(model) or texts.LENGTH)
    tokenizer, settings = load_tokenizer(tokenizer_folder), job.settings
    sequences = texts.sample_sequences(
        job.documents, tokenizer, settings.tokens, length, settings.seed
    )
    if not sequences:
        raise ValueError(f"the tokenizer finds no token in {job.documents[0].where}")
    if (highest := max(map(max, sequences))) >= model.config.get_text_config().vocab_size:
        raise ValueError(f"the tokenizer gave the token {highest}, which the model does not have")
    return sequences


def _sources(reader: Reader, tensors: Mapping[str, Stored]) -> list[Any]:
    """Changes if the model does. A tensor that an adapter is merged into is told by its values."""
    sources: list[Any] = [reader.config.entries]
    for tensor in tensors.values():
        sources.append((tensor.name, tensor.version))
        if type(tensor) is not Stored:
            values = tensor.read().double()
            sources.append((float(values.sum()), float(values.square().sum())))
    return sources


@contextlib.contextmanager
def _work_folder(output: Path, identity: object) -> Iterator[Store]:
    """Work for another `identity` is thrown away. The folder lies on the output's file system."""
    from narrowgemm import __version__

    home = output if output.is_dir() else output.parent
    root = home / f".{output.name}{_WORK}"
    digest = hashlib.sha256(repr((__version__, torch.__version__, identity)).encode()).hexdigest()
    folder = root / digest[:16]
    if not folder.is_dir():
        shutil.rmtree(root, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield Store(folder, is_resumable=True)
    except BaseException:
        if folder.is_dir() and not any(folder.iterdir()):
            shutil.rmtree(root, ignore_errors=True)
        raise
    shutil.rmtree(root, ignore_errors=True)
