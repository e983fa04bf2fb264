"""Times `narrowgemm quantize --calibrate` on a few random blocks of Llama-3-8B's shape.

    python tools/time_calibration.py --device cuda

It runs two depths, and extrapolates the line through them to 32 blocks. Other arguments go to the
command.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

_BLOCKS = 32
_SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def seconds_for(blocks: int, options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "float"), Path(folder, "packed")
        config = LlamaConfig(num_hidden_layers=blocks, **_SIZES)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
        command = [sys.executable, "-m", "narrowgemm", "quantize", str(source), "-o", str(output)]
        start = time.perf_counter()
        subprocess.run([*command, "--calibrate", *options], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs=2, default=[1, 4], help="the two depths")
    arguments, options = parser.parse_known_args()
    few, more = arguments.blocks
    short, long = seconds_for(few, options), seconds_for(more, options)
    each = (long - short) / (more - few)
    print(f"{few} blocks: {short:.0f} s; {more} blocks: {long:.0f} s; {each:.1f} s for each block")
    print(f"{_BLOCKS} blocks: {(long + each * (_BLOCKS - more)) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
