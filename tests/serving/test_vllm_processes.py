"""What needs processes of its own: two ranks, the HTTP server, and a vLLM without the flag."""

import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from exporter_support import exported, exported_gpt_oss, saved, varied_model
from serving_support import ENGINE, NEW_TOKENS, PROMPTS, assert_served, import_vllm, reference
from support import ROOT, run_python

import_vllm()

TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
SHARED = {"num_experts": 3, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("split", ["tensor", "expert"])
def test_two_ranks(tmp_path, split):
    """With biases, shared experts, a KV head on both ranks, and an odd number of experts."""
    model = varied_model("qwen2_moe", moe_intermediate_size=64, **SHARED)
    folder = exported(model, tmp_path, "modelopt_nvfp4", also=["lm_head"])
    layers = assert_served(folder, enable_expert_parallel=split == "expert", **TWO_RANKS)
    assert len(layers) == 6


def test_two_ranks_take_unequal_shares_of_gpt_oss(tmp_path):
    model = varied_model("gpt_oss", intermediate_size=96, num_key_value_heads=2)
    assert_served(exported_gpt_oss(model, tmp_path), **TWO_RANKS)


def test_two_pipeline_stages(tmp_path):
    folder = exported(varied_model("qwen3_moe", num_hidden_layers=2), tmp_path, "fp8_tiles")
    options = {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}
    assert len(assert_served(folder, **options)) == 3


def test_one_request_to_the_server(tmp_path):
    folder = saved(varied_model("qwen3_moe"), tmp_path / "model", "nvfp4")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--additional-config", '{"narrowgemm": {"precision": "exact"}}']
    for name, value in ENGINE.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
    body = {"prompt": PROMPTS[0], "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    log, without_proxy = (
        tmp_path / "log",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            with without_proxy.open(request, timeout=300) as response:
                tokens = json.load(response)["choices"][0]["token_ids"]
        finally:
            server.terminate()
    logits = reference(folder)(torch.tensor([PROMPTS[0] + tokens])).logits
    assert tokens == logits[0, -NEW_TOKENS - 1 : -1].argmax(-1).tolist()
    assert "precision=exact" in log.read_text()


@pytest.mark.quick
def test_installed_but_not_asked_for_it_changes_nothing(tmp_path):
    folder = exported(varied_model("qwen3_moe"), tmp_path, "fp8_tiles")
    code = f"""
import sys
from unittest import mock
from vllm import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.models import registry

before = BaseModelLoader.load_model
with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
    config = EngineArgs({str(folder)!r}, skip_tokenizer_init=True).create_engine_config()
ours = sorted(name for name in sys.modules if name.startswith("narrowgemm.integrations.vllm."))
print("narrowgemm" in QUANTIZATION_METHODS, type(config.quant_config).__name__, *ours, end=" ")
print(BaseModelLoader.load_model is before, "narrowgemm.checkpoint" in sys.modules)
"""
    expected = "True Fp8Config narrowgemm.integrations.vllm.config True False"
    assert expected in run_python(code).splitlines()


def test_the_benchmark_runs():
    options = {name: ENGINE[name] for name in ENGINE if name != "quantization"}
    command = [sys.executable, ROOT / "tools" / "bench_vllm.py", "--engine", json.dumps(options)]
    command += ["--models", "tiny", "--contenders", "narrowgemm", "--device", "cpu"]
    command += ["--requests", "1", "3", "--prompt", "4", "--output", "24", "--prefill", "16"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr[-4000:]
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("| narrowgemm |")]
    _, *speeds, _, gap = row.strip("| ").split(" | ")
    assert len(speeds) == 3 and min(map(float, speeds)) > 0 and float(gap) < 0.05
