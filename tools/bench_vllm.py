"""Times serving in vLLM on random NVFP4 models: narrowgemm, beside bf16 and vLLM's Humming path.

    python tools/bench_vllm.py                    # a dense model of 8B parameters, and a mixture
    python tools/bench_vllm.py --models dense --engine '{"attention_backend": "TRITON_ATTN"}'

Each contender has an engine of its own, in its own process, with the same options. The full sizes
need a GPU of 80 GB, and as much disk under TMPDIR. It prints a Markdown table for each model.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import narrowgemm as ng

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32}
_TINY = {"vocab_size": 256, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
MODELS = {
    # Qwen3-8B's sizes.
    "dense": _QWEN3
    | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_hidden_layers": 36, "num_key_value_heads": 8},
    # Qwen3-30B-A3B's.
    "mixture": _QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "tiny": _TINY
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 32}
    | {"num_experts": 4, "num_experts_per_tok": 2},
}
# The format that each one serves, and its options.
CONTENDERS = {
    "narrowgemm": ("nvfp4", {"quantization": "narrowgemm"}),
    "bf16": ("bf16", {}),
    "humming": ("nvfp4", {"linear_backend": "humming", "moe_backend": "humming"}),
    "narrowgemm-fp8": (
        "nvfp4",
        {"quantization": "narrowgemm", "additional_config": {"narrowgemm": {"precision": "fp8"}}},
    ),
}
_PREFILL_REQUESTS, _CHECKED_TOKENS = 8, 32


class Result(NamedTuple):
    """Speeds are in tokens a second. `sample` is one prompt, followed by its greedy tokens."""

    decoding: list[float]
    prefill: float
    graphs: str
    sample: list[int]


def write_checkpoint(name: str, format: str, folder: Path, device: str) -> None:
    """Each format gets the same random model."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name])
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # As in a trained model, the token then decides its route, and a prompt uses many experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    if "num_experts" in MODELS[name]:
        for block in model.model.layers:  # random attention would soon make all tokens alike
            block.self_attn.o_proj.weight.data /= 64
    if format == "bf16":
        model.save_pretrained(folder)
    else:
        ng.quantize_model(model, format, scale_rule="amax")
        ng.save_pretrained(model, folder)


def start_engine(folder: Path, options: dict[str, Any], given: argparse.Namespace) -> Any:
    from vllm import LLM

    common = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": max(*given.requests, _PREFILL_REQUESTS),
        "max_model_len": max(given.prompt + given.output, given.prefill + 1),
    }
    return LLM(str(folder), **common | options | given.engine)


def time_engine(llm: Any, given: argparse.Namespace) -> Result:
    from vllm import SamplingParams

    config, generator = llm.llm_engine.vllm_config, torch.Generator().manual_seed(0)
    vocabulary = config.model_config.get_vocab_size()

    def run(requests: int, length: int, new: int) -> tuple[float, list[int]]:
        prompts = torch.randint(vocabulary, (requests, length), generator=generator).tolist()
        greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
        return time.perf_counter() - start, prompts[0] + list(outputs[0].outputs[0].token_ids)

    def seconds(*work: int) -> float:
        return statistics.median([run(*work)[0] for _ in range(given.repeats)])

    decoding = []
    for requests in given.requests:  # a run of one token takes the prefill's time, which comes off
        took = seconds(requests, given.prompt, given.output) - seconds(requests, given.prompt, 1)
        decoding.append(requests * (given.output - 1) / took)
    prefill = _PREFILL_REQUESTS * given.prefill / seconds(_PREFILL_REQUESTS, given.prefill, 1)
    sample = run(1, given.prompt, min(given.output, _CHECKED_TOKENS))[1]
    return Result(decoding, prefill, str(config.compilation_config.cudagraph_mode), sample)


def measure(folder: Path, options: dict[str, Any], given: argparse.Namespace) -> Result:
    llm = start_engine(folder, options, given)
    time_engine(llm, argparse.Namespace(**vars(given) | {"output": 4, "repeats": 1}))  # to warm up
    result = time_engine(llm, given)
    llm.llm_engine.engine_core.shutdown()
    return result


@torch.no_grad()
def worst_gap(folder: Path, sample: list[int], prompt: int, device: str) -> float:
    """How far below the best logit of `from_pretrained` the served tokens are, at worst.

    In 16 bits two engines part at near ties, so equal tokens would be too much to ask.
    """
    model, tokens = ng.from_pretrained(folder, device=device), torch.tensor(sample, device=device)
    logits = model(tokens[None]).logits[0, prompt - 1 : -1].float()
    return float((logits.amax(-1) - logits.gather(1, tokens[prompt:, None])[:, 0]).max())


def in_new_process(function: Any, *arguments: Any) -> Any:
    """So that it finds the GPU's memory free, and leaves it so."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(name: str, given: argparse.Namespace) -> list[str]:
    """The lines of the model's table."""
    columns = [f"output tokens/s, {count} at once" for count in given.requests]
    rows = [[name, *columns, "prefill tokens/s", "CUDA graphs", "worst logit gap"]]
    rows.append(["---"] * len(rows[0]))
    with tempfile.TemporaryDirectory() as temporary:
        for contender in given.contenders:
            format, options = CONTENDERS[contender]
            if not (folder := Path(temporary) / format).exists():
                in_new_process(write_checkpoint, name, format, folder, given.device)
            result = in_new_process(measure, folder, options, given)
            gap = in_new_process(worst_gap, folder, result.sample, given.prompt, given.device)
            speeds = [f"{each:.0f}" for each in (*result.decoding, result.prefill)]
            rows.append([contender, *speeds, result.graphs, f"{gap:.3f}"])
            print(*rows[-1], flush=True)  # a later contender may fail
    return [f"| {' | '.join(row)} |" for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    several = functools.partial(parser.add_argument, nargs="+")
    several("--models", choices=MODELS, default=["dense", "mixture"])
    several("--contenders", choices=CONTENDERS, default=list(CONTENDERS))
    several("--requests", type=int, default=[1, 32, 256], help="how many run at once")
    parser.add_argument("--prompt", type=int, default=128, help="tokens before the output")
    parser.add_argument("--output", type=int, default=256, help="tokens that each request gets")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in a prompt for prefill")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each kind")
    parser.add_argument("--engine", type=json.loads, default={}, help="more keywords for vllm.LLM")
    parser.add_argument("--device", default="cuda", help="where models are made and checked")
    given = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    for name in given.models:
        print("", *compare(name, given), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
