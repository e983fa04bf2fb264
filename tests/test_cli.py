import json

import pytest
import torch
from safetensors.torch import save_file
from support import BF16, on_each_device
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.bench import checks, dense, timing
from narrowgemm.cli.app import app

SMALL = ["--shape", "64x128", "-m", "3"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 3)
    monkeypatch.setattr(timing, "_LEAST_ROUNDS", 1)


def bench(*arguments, device="cpu"):
    return CliRunner().invoke(app, ["bench", "--device", device, *map(str, arguments)])


def results(*arguments, **options):
    done = bench("--json", *arguments, **options)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)["results"]


@pytest.fixture
def model(tmp_path):
    tensors = {f"layers.{i}.up": torch.randn(48, 70, dtype=BF16) for i in range(3)}
    tensors |= {
        "[bold]\x1b[2Jhead": torch.randn(16, 32),
        "norm": torch.ones(8),
        "ids": torch.ones(2, 2).int(),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@on_each_device
def test_json(device):
    nvfp4, mxfp4 = results(*SMALL, device=device)
    assert [nvfp4[key] for key in ("format", "m", "n", "k")] == ["nvfp4", 3, 64, 128]
    assert nvfp4["kernel"].startswith(device)
    assert (round(nvfp4["bits_per_weight"], 2), mxfp4["bits_per_weight"]) == (4.5, 4.25)
    assert 0.08 < nvfp4["quantization_error"] < mxfp4["quantization_error"] < 0.13
    assert 0 < nvfp4["product_error"] < (1e-6 if device == "cpu" else 3e-3)
    assert nvfp4["speedup"] == nvfp4["plain_microseconds"] / nvfp4["microseconds"]


def test_the_table():
    lines = bench(
        *SMALL, "-f", "FP8_ROW", "--activations", "mxfp8", "--backend", "eager"
    ).stdout.splitlines()
    assert "mxfp8 tokens" in lines[0]
    assert lines[5].split()[:4] == ["fp8_row", "3x64x128", "eager.tiles", "8.25"]


@on_each_device
def test_the_grouped_suite(device):
    rows = results("--suite", "grouped", "--quick", "-f", "mxfp4", "-m", 4, device=device)
    assert [row["name"] for row in rows] == ["uniform", "skewed", "moe top 8"]
    assert all(row["experts"] and 0 < row["product_error"] < 5e-3 for row in rows)


def test_a_models_layers_are_gathered_by_role(model):
    rows = results("--weights", model, "--match", "layers.*", "--quick", "-f", "nvfp4")
    assert [(row["name"], row["n"], row["k"]) for row in rows] == [("layers.*.up (3)", 48, 70)]


def test_names_are_printed_as_text(model):
    done = bench("--weights", model, "--quick")
    assert "[bold]\\x1b[2Jhead" in done.stdout and "\x1b" not in done.output
    assert "Left out: 2" in done.stderr


def test_a_wrong_result_is_never_timed(monkeypatch):
    def off_in_one_place(*arguments, **options):
        result = ng.gemm(*arguments, **options)
        result[2, 5] += 0.05
        return result

    monkeypatch.setattr(dense, "gemm", off_in_one_place)
    done = bench(*SMALL)
    assert (done.exit_code, done.stdout) == (1, "")
    assert "at [2, 5]" in done.stderr


def test_the_check_does_not_pass_nan():
    a, b = torch.ones(1, 32), ng.quantize(torch.ones(1, 32), "mxfp4")
    with pytest.raises(checks.WrongResultError):
        checks.check_product(checks.RelativeError(), torch.full((1, 1), torch.nan), a, b, "kernel")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "int4"], "--format is 'int4'"),
        (["--shape", "64"], "--shape is '64'; expected NxK"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--backend", "fast"], "--backend is 'fast'"),
        (["--match", "x"], "--match picks"),
        ([*SMALL, "--suite", "grouped"], "give one"),
        ([*SMALL, "--backend", "cuda"], "needs an NVIDIA GPU"),
    ],
)
def test_bad_options(arguments, message):
    done = bench(*arguments)
    assert done.exit_code and message in done.stderr


def test_bad_files(model):
    assert "no bf16, fp16 or fp32 matrix" in bench("--weights", model, "--match", "norm").stderr
    save_file({"w": torch.full((2, 32), torch.nan)}, model)
    assert "holds NaN or Inf" in bench("--weights", model).stderr
    model.write_bytes(model.read_bytes()[:-9])
    done = bench("--weights", model)
    assert done.exit_code == 2 and "cannot be read as safetensors" in done.stderr


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"{ng.__version__}\n"
