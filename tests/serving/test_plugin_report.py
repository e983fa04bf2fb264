"""`narrowgemm quantize` says whether the plugin opens its output, and vLLM bears that out."""

import json

import pytest
import torch
from exporter_support import varied_model
from serving_support import assert_served, import_vllm
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli.app import app

OPENS = "vLLM opens it with --quantization narrowgemm"
REFUSED = "Does not open in vLLM with --quantization narrowgemm: "
on_each_case = pytest.mark.parametrize(
    ("architecture", "options", "line"),
    [
        ("llama", ["--no-share-scales"], OPENS),
        ("gpt_oss", [], OPENS),
        ("qwen3_moe", ["-f", "fp8_1x128", "--skip", "k_proj"], OPENS),
        ("gpt2", ["-f", "fp8_row"], REFUSED + "it transposes"),
        ("qwen3_moe", [], None),
    ],
)


def quantize(folder, architecture, *options):
    changes = {"activation_function": "relu"} if architecture == "gpt2" else {}
    varied_model(architecture, **changes).to(torch.bfloat16).save_pretrained(folder / "float")
    words = ["quantize", str(folder / "float"), "-o", str(folder / "out"), *options]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@on_each_case
def test_the_report_has_a_line_on_the_plugin(tmp_path, architecture, options, line):
    report = quantize(tmp_path, architecture, *options)
    assert line in report if line else "--quantization narrowgemm" not in report


@on_each_case
def test_the_plugin_does_as_the_report_says(tmp_path, architecture, options, line):
    import_vllm()
    report = json.loads(quantize(tmp_path, architecture, *options, "--json"))
    if report["vllm_plugin_refusal"] is None:
        assert_served(tmp_path / "out")
    else:
        with pytest.raises(ng.UnsupportedError):
            assert_served(tmp_path / "out")
