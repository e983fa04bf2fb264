"""Times `narrowgemm quantize --calibrate` on a few random blocks of Llama-3-8B's shape.

    python tools/time_calibration.py --device cuda

It runs two depths, and extrapolates the line through them to 32 blocks. Imports are not timed.
Other arguments go to the command.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from narrowgemm.cli.app import app

_BLOCKS = 32
_SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def write_model(blocks: int, folder: Path, device: str) -> None:
    config = LlamaConfig(num_hidden_layers=blocks, **_SIZES)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def seconds_for(source: Path, device: str, options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        command = ["quantize", str(source), "-o", output, "--calibrate", "--device", device]
        start = time.perf_counter()
        if status := app([*command, *options], standalone_mode=False):
            raise SystemExit(status)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs=2, default=[1, 3], help="the two depths")
    parser.add_argument("--device", default="cpu")
    given, options = parser.parse_known_args()
    few, more = sorted(given.blocks)
    times = []
    for blocks in (more, few):  # so that what only a first run pays for raises the estimate
        with tempfile.TemporaryDirectory() as source:
            write_model(blocks, Path(source), given.device)
            times.append(seconds_for(Path(source), given.device, options))
    long, short = times
    each = (long - short) / (more - few)
    print(f"{few} blocks: {short:.1f} s; {more} blocks: {long:.1f} s; {each:.1f} s for each block")
    print(f"{_BLOCKS} blocks: {(long + each * (_BLOCKS - more)) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
