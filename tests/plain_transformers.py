"""Runs checkpoints in transformers' own loader, in a process that never imports narrowgemm."""

import contextlib
import subprocess
import sys
from pathlib import Path

import torch
import transformers


@torch.no_grad()
def outputs(model):
    """Whatever the model gives first, for fixed inputs."""
    tokens = torch.arange(3, 19).view(2, 8)
    if model.main_input_name == "input_features":
        shape = (2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
        inputs = {"input_features": _waves(shape).to(model.dtype)}
    elif model.main_input_name == "pixel_values":
        inputs = {"pixel_values": _waves((2, 3, *[model.config.image_size] * 2)).to(model.dtype)}
    else:
        inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model(**inputs)[0].float()


def _waves(shape):
    return torch.arange(torch.Size(shape).numel()).sin().view(shape)


@contextlib.contextmanager
def plain_loader():
    """Gives a function from a folder and a class's name to `outputs`, or to an error's text."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, __file__], text=True, **pipes) as process:

        def run(folder, class_name):
            result = Path(folder).with_suffix(".result")
            print(class_name, folder, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"
            return torch.load(result)

        yield run


def _serve():
    torch.set_num_threads(1)
    for line in sys.stdin:
        class_name, folder = line.rstrip("\n").split(" ", 1)
        with contextlib.redirect_stdout(sys.stderr):
            try:
                result = outputs(getattr(transformers, class_name).from_pretrained(folder))
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
        assert "narrowgemm" not in sys.modules
        torch.save(result, Path(folder).with_suffix(".result"))
        print("done", flush=True)


if __name__ == "__main__":
    _serve()
