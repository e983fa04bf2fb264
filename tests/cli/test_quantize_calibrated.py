"""`narrowgemm quantize --calibrate`, and `--calibration-data`."""

import json
import math
import random
import re
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from calibration_support import divergence
from family_support import float_folder, quantized
from hub_support import files_of, save_tokenizer
from safetensors.torch import load_file, save_file
from support import ROOT, on_each_device
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.calibration import generation, observing, run
from narrowgemm.checkpoint.shards import Stored, tensors_in
from narrowgemm.cli.app import app
from narrowgemm.integrations.transformers import streaming

SHORT = ("--calibrate", "--calibration-tokens", "128", "--device", "cpu")


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(generation, "LENGTH", 8)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    folder = float_folder(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", num_hidden_layers=3)
    save_tokenizer(folder)
    return folder


def invoke(source, output, *options):
    return CliRunner().invoke(app, ["quantize", str(source), "-o", str(output), *options])


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("family", "format", "activations"),
    [
        ("LlamaForCausalLM", "nvfp4", "nvfp4"),
        ("GPT2LMHeadModel", "mxfp4", None),
        ("MambaForCausalLM", "mxfp8", None),
        ("Gemma3ForConditionalGeneration", "fp8_row", None),
        ("MixtralForCausalLM", "fp8_tensor", "fp8_tensor"),
        ("GraniteMoeForCausalLM", "nvfp4", "nvfp4"),
        ("GptOssForCausalLM", "mxfp4", None),
        ("Llama4ForCausalLM", "nvfp4", None),
        ("NemotronHForCausalLM", "nvfp4", None),
    ],
)
def test_it_writes_the_bytes_of_quantize_model(tmp_path, family, format, activations):
    source = float_folder(tmp_path / "float", family)
    options = ["-f", format, "--seed", "3", *["--activations", activations] * bool(activations)]
    report = quantized(source, tmp_path / "command", *SHORT, *options)["calibration"]
    model = getattr(transformers, family).from_pretrained(source)
    own = ng.quantize_model(
        model, format, activations, calibration="generated", calibration_tokens=128, seed=3
    )
    ng.save_pretrained(model, tmp_path / "saved")
    assert weights_of(tmp_path / "command") == weights_of(tmp_path / "saved")
    assert report["kl"] == own.kl != {}
    assert report["uncalibrated"] == own.uncalibrated
    assert sorted(each.name for each in tmp_path.iterdir()) == ["command", "float", "saved"]


def test_the_checkpoint_is_an_ordinary_one_and_a_better_one(tmp_path, llama):
    text = tmp_path / "data.jsonl"
    draw = random.Random(0)
    lines = [" ".join(f"w{draw.randrange(20, 48)}" for _ in range(9 + i % 9)) for i in range(200)]
    text.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    report = quantized(llama, tmp_path / "own", "--calibration-data", str(text))
    assert report["calibration"]["tokens"] == sum(len(line.split()) for line in lines)
    quantized(llama, tmp_path / "plain")
    own, plain = [files_of(tmp_path / name) for name in ("own", "plain")]
    assert [name for name in own | plain if own[name] != plain[name]] == ["model.safetensors"]
    own, plain = [load_file(tmp_path / name / "model.safetensors") for name in ("own", "plain")]
    assert {k: (v.dtype, v.shape) for k, v in own.items()} == {
        k: (v.dtype, v.shape) for k, v in plain.items()
    }
    assert all(torch.equal(own[name], plain[name]) for name in own if "_proj" not in name)
    ids, reference = torch.randint(20, 48, (16, 12)), ng.from_pretrained(llama)
    own, plain = [
        divergence(ng.from_pretrained(tmp_path / name), reference, ids) for name in ("own", "plain")
    ]
    assert own < 0.6 * plain


def test_servers_open_a_mix_with_quantised_inputs(tmp_path, llama):
    options = ("--activations", "nvfp4", "--bits", "5.5", "--for", "vllm")
    report = quantized(llama, tmp_path / "out", *SHORT, *options)
    assert {"vllm", "sglang"} <= set(report["opens_in"])
    assert {each["format"] for each in report["quantized"]} == {"nvfp4", "fp8_row"}
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    stored = sum(
        t.nbytes for name, t in tensors.items() if "_proj" in name and "global" not in name
    )
    count = sum(each["shape"][0] * each["shape"][1] for each in report["quantized"])
    assert 5.3 < report["calibration"]["bits"] == 8 * stored / count <= 5.5


def test_the_report_ranks_layers_and_names_those_that_fell_back(tmp_path):
    source = float_folder(tmp_path / "float", "MixtralForCausalLM", num_local_experts=16)
    result = invoke(source, tmp_path / "out", *SHORT)
    assert result.exit_code == 0, result.output
    for words in ("rounded to nearest", "it saw fewer than 32 tokens", "estimated KL"):
        assert words in result.stdout
    assert "4.50 bits each.\nCalibrated on 128 tokens with seed 0." in result.stdout


def test_it_holds_one_block_at_a_time(tmp_path, llama, monkeypatch):
    alive, most, read = weakref.WeakKeyDictionary(), [0], Stored.read

    def counted(stored):
        tensor = read(stored)
        if "_proj" in stored.name:
            alive[tensor.untyped_storage()] = stored.name.split(".")[2]
            most.append(len(set(alive.values())))
        return tensor

    monkeypatch.setattr(Stored, "read", counted)
    quantized(llama, tmp_path / "out", *SHORT)
    assert max(most) == 1


@pytest.mark.gpu
def test_a_gpu_holds_one_block_at_a_time(tmp_path, monkeypatch):
    sizes, advance, held = {"hidden_size": 256, "intermediate_size": 4096}, run._Run._advance, []

    def measured(self):
        held.append(torch.cuda.memory_allocated())
        advance(self)

    def most_between_steps(depth):
        source = float_folder(
            tmp_path / f"float{depth}", "LlamaForCausalLM", num_hidden_layers=depth, **sizes
        )
        held.clear()
        quantized(source, tmp_path / f"out{depth}", *SHORT, "--device", "cuda")
        return max(held)

    monkeypatch.setattr(run._Run, "_advance", measured)
    shallow, block_bytes = most_between_steps(2), 2 * 3 * math.prod(sizes.values())
    assert most_between_steps(6) - shallow < block_bytes


def test_it_resumes_and_writes_the_same_bytes(tmp_path, llama, monkeypatch):
    quantized(llama, tmp_path / "whole", *SHORT)
    finish, blocks, stop_at = observing.Observer.finish, [], [1]

    def watched(observer, targets):
        if [len(blocks)] == stop_at:
            raise KeyboardInterrupt
        blocks.append(targets[0].name.split(".")[2])
        return finish(observer, targets)

    monkeypatch.setattr(observing.Observer, "finish", watched)
    output = tmp_path / "out"
    assert invoke(llama, output, *SHORT, "--seed", "1").exit_code != 0
    stop_at[0] = 2
    assert invoke(llama, output, *SHORT).exit_code != 0
    assert not output.exists()
    stop_at.clear()
    monkeypatch.delattr(generation, "generate")
    assert quantized(llama, output, *SHORT)["calibration"]["resumed"]
    assert blocks == ["2", "2", "1", "0"]  # the work for another seed was not taken up
    assert files_of(output) == files_of(tmp_path / "whole")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out", "whole"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--calibration-data", "empty.txt"], "empty.txt holds no text"),
        (["--calibration-data", "missing.txt"], "missing.txt"),
        (["--calibration-data", "."], "Is a directory"),
        (["--bits", "5"], "--bits needs --calibrate or --calibration-data"),
        (["--calibrate", "--bits", "4"], "expected at least the 4.5"),
        (["--calibrate", "--calibration-tokens", "0"], "--calibration-tokens is 0"),
    ],
)
def test_bad_options_write_nothing(tmp_path, llama, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    result = invoke(llama, "out", *options)
    assert result.exit_code in (1, 2)
    assert message in " ".join(result.stderr.split())
    assert [each.name for each in tmp_path.iterdir()] == ["empty.txt"]


def test_nan_in_an_activation_is_named(tmp_path):
    source = float_folder(tmp_path / "float", "LlamaForCausalLM")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.post_attention_layernorm.weight"][0] = torch.nan
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    result = invoke(source, tmp_path / "out", *SHORT)
    assert result.exit_code == 1
    assert "input of model.layers.0.mlp.gate_proj holds NaN" in " ".join(result.stderr.split())
    assert [each.name for each in tmp_path.iterdir()] == ["float"]


@on_each_device
@pytest.mark.parametrize("piece_bytes", [1, 40, 1000])
def test_matrices_that_are_read_in_pieces_are_whole(tmp_path, monkeypatch, piece_bytes, device):
    tensors = {name: torch.randn(7, 9).bfloat16() for name in "abc"}
    save_file(tensors, tmp_path / "weights")
    stored = tensors_in(tmp_path / "weights")
    monkeypatch.setattr(streaming, "_PIECE_BYTES", piece_bytes)
    plain, transposed = (torch.zeros(size, device=device).bfloat16() for size in ((7, 9), (9, 7)))
    with ThreadPoolExecutor(3) as pool:
        streaming._fill([(plain, stored["b"]), (transposed.T, stored["c"])], pool)
    assert torch.equal(plain.cpu(), tensors["b"]) and torch.equal(transposed.cpu(), tensors["c"].T)


def test_the_timing_tools_stages_add_up(tmp_path, capsys):
    tool = runpy.run_path(str(ROOT / "tools" / "time_calibration.py"))
    source = float_folder(tmp_path, "LlamaForCausalLM", num_hidden_layers=2)
    seconds = tool["time_command"](source, 2, "cpu", ["--calibration-tokens", "32"])
    *stages, _ = re.findall(r"([\d.]+) s  (.*)", capsys.readouterr().out)
    names = [name.split()[0] for _, name in stages]
    assert names == ["Opening", "Writing", "Running", "Rounding", "Rounding", "Writing"]
    assert sum(float(each) for each, _ in stages) == pytest.approx(seconds, abs=0.35)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["LlamaForCausalLM", "Qwen3MoeForCausalLM"])
def test_on_a_gpu_it_is_repeatable_and_gains(tmp_path, family):
    source = float_folder(tmp_path / "float", family, num_hidden_layers=2)
    options = ("--calibrate", "--calibration-tokens", "8192", "--activations", "nvfp4")
    for name in ("first", "again"):
        quantized(source, tmp_path / name, *options, "--device", "cuda")
    model = getattr(transformers, family).from_pretrained(source).cuda()
    ng.quantize_model(model, "nvfp4", "nvfp4", calibration="generated", calibration_tokens=8192)
    ng.save_pretrained(model, tmp_path / "saved")
    assert len({weights_of(tmp_path / name) for name in ("first", "again", "saved")}) == 1
    quantized(source, tmp_path / "plain")
    ids, reference = torch.randint(48, (64, 8)), ng.from_pretrained(source)
    own, plain = [
        divergence(ng.from_pretrained(tmp_path / name), reference, ids)
        for name in ("first", "plain")
    ]
    assert own < 0.7 * plain


def test_a_layer_that_text_never_reaches_is_named_when_it_needs_an_input_scale(tmp_path):
    source = float_folder(tmp_path / "float", "Gemma3ForConditionalGeneration")
    options = ("--activations", "nvfp4", "--include", "towers")
    result = invoke(source, tmp_path / "out", *SHORT, *options)
    assert result.exit_code == 1
    assert re.search(r"vision_tower\S+ has none", " ".join(result.output.split()))
