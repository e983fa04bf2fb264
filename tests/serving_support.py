"""Runs tiny checkpoints in the real vLLM, and compares it with `ng.from_pretrained`."""

import contextlib
import copy
import importlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import narrowgemm as ng

# vLLM then reports to no one, listens on the loopback only, and stays in this process if it can.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # `apply_model` sends workers a function
    "OMP_NUM_THREADS": "1",
}
PROMPTS = [[5, 9, 3, 17, 40, 8, 21], [7], [30, 4, 4, 12]]
NEW_TOKENS = 4
VOCABULARY = 48
ENGINE = {
    "quantization": "narrowgemm",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 1 << 23,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def import_vllm():
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM; `make test-vllm` runs it", allow_module_level=True)
    os.environ.update(ENVIRONMENT)
    return importlib.import_module("vllm")


@contextlib.contextmanager
def engine(folder, **options):
    """vLLM spends most of a tiny start on collecting garbage, and on asking a new process about
    the model's class. Neither is needed here."""
    from vllm import LLM, distributed
    from vllm.model_executor.models import registry

    with (
        mock.patch("gc.collect"),
        mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
        contextlib.ExitStack() as afterwards,
    ):
        afterwards.callback(distributed.destroy_distributed_environment)
        afterwards.callback(distributed.destroy_model_parallel)
        llm = LLM(str(folder), **copy.deepcopy(ENGINE) | options)
        afterwards.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def packed_layers(model):
    """The names of the layers that run on narrowgemm. `llm.apply_model` calls it in each worker."""
    methods = {name: vars(layer).get("quant_method") for name, layer in model.named_modules()}
    return [name for name, each in methods.items() if type(each).__name__.startswith("Narrowgemm")]


def generate(llm, **options):
    """For each prompt, its new tokens, and the log-probabilities of every token at each step."""
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=VOCABULARY, detokenize=False
    )
    prompts = [{"prompt_token_ids": each} for each in PROMPTS]
    outputs = [each.outputs[0] for each in llm.generate(prompts, greedy, use_tqdm=False, **options)]
    return [
        (
            list(each.token_ids),
            torch.tensor([[step[i].logprob for i in range(VOCABULARY)] for step in each.logprobs]),
        )
        for each in outputs
    ]


@torch.no_grad()
def assert_same_as(results, model, tolerance=2e-4, same_tokens=True):
    """Greedy tokens are equal, and log-probabilities agree to fp32's rounding."""
    for prompt, (tokens, actual) in zip(PROMPTS, results, strict=True):
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
        assert not same_tokens or tokens == expected.argmax(-1).tolist()


def reference(folder, **options):
    return ng.from_pretrained(folder, dtype=torch.float32, **options)


def assert_served(folder, activations=False, **options):
    """Returns the names of the first rank's packed layers."""
    if activations:
        options["additional_config"] = {"narrowgemm": {"activations": True}}
    with engine(folder, **options) as llm:
        results, layers = generate(llm), llm.apply_model(packed_layers)[0]
    assert_same_as(results, reference(folder, activations=activations))
    return layers
