import pytest
import torch
from bench_support import SMALL, bench, brief, report, results  # noqa: F401
from safetensors.torch import save_file
from support import BF16, on_each_device
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.bench import checks, dense, quantizing, setup
from narrowgemm.bench.ceilings import Ceilings
from narrowgemm.cli.app import app
from narrowgemm.errors import WrongResultError
from narrowgemm.passes.relative_error import RelativeError

pytestmark = pytest.mark.usefixtures("brief")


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


def test_one_routing_runs_alone_and_counts_only_the_experts_with_rows(monkeypatch):
    monkeypatch.setattr(setup, "measure_ceilings", lambda *_: Ceilings(1e6, 1e15))
    (row,) = results("--suite", "grouped", "--routing", "uniform", "-f", "mxfp4", "-m", 1)
    n, k = row["n"], row["k"]
    assert row["name"] == "uniform"
    assert row["limit_microseconds"] == pytest.approx(n * k * 4.25 / 8 + 4 * (n + k))


@pytest.mark.parametrize(
    ("tokens", "weights", "precision", "rate"),
    [
        ("mxfp8", "mxfp4", "high", 1),
        ("mxfp8", "mxfp4", "fast", 2),
        ("fp8_row", "fp8_row", "high", 2),
        ("fp8_row", "fp8_row", "exact", 1),
    ],
)
def test_the_limit_is_of_the_cores_that_precision_allows(
    monkeypatch, tokens, weights, precision, rate
):
    monkeypatch.setattr(setup, "measure_ceilings", lambda *_: Ceilings(1e15, 1e6, 2e6))
    (row,) = results(*SMALL, "--activations", tokens, "-f", weights, "--precision", precision)
    assert row["limit_microseconds"] == pytest.approx(2 * 3 * 64 * 128 / rate)
    assert row["share_of_limit"] == row["limit_microseconds"] / row["microseconds"]


def test_precision_reaches_the_product_and_its_check(monkeypatch):
    asked = set()

    def as_on_fp8_cores(*arguments, **options):
        asked.add(options["precision"])
        return ng.gemm(*arguments, **options) + 0.05

    monkeypatch.setattr(dense, "gemm", as_on_fp8_cores)
    arguments = [*SMALL, "--activations", "mxfp8", "-f", "mxfp4"]
    assert report(*arguments, "--precision", "fast")["precision"] == "fast"
    assert asked == {"fast"}
    assert "elements are wrong" in bench(*arguments).stderr


def test_fast_allows_what_e5m2_loses_under_e4m3s_range():
    x = torch.zeros(1, 32)
    x[0, :2] = torch.tensor([57344, 0.0625])
    a, b = ng.quantize(x, "mxfp8_e5m2"), ng.quantize(torch.eye(32)[1:2], "mxfp8")
    checks.check_product(RelativeError(), torch.zeros(1, 1), a, b, "kernel", "fast")
    with pytest.raises(WrongResultError):
        checks.check_product(RelativeError(), torch.zeros(1, 1), a, b, "kernel")


def test_the_models_suite(monkeypatch):
    assert all(n % 256 == k % 128 == 0 for n, k in dense._MODEL_SHAPES.values())
    monkeypatch.setattr(dense, "_MODEL_SHAPES", {"up": (64, 32), "down": (32, 64)})
    found = report("--suite", "models", "-f", "nvfp4")
    cells = [(row["name"], row["m"]) for row in found["results"]]
    assert cells == [(name, m) for name in ("up", "down") for m in (3, 24, 100)]
    assert [(each["against"], each["cells"]) for each in found["summary"]] == [("torch", 6)]


@on_each_device
def test_the_quantize_suite(device):
    rows = results("--suite", "quantize", "--shape", "600x128", "--dtype", "bf16", device=device)
    moved = {row["format"]: row["bytes_moved"] / (600 * 128) for row in rows}
    assert len(moved) == 8 and moved["mxfp4"] == 2 + 4.25 / 8


def test_wrong_bytes_are_never_timed(monkeypatch):
    def off_in_the_last_row(x, *arguments, **options):
        packed = ng.quantize(x, *arguments, **options)
        packed.data.view(torch.uint8)[-1, 0] ^= len(x) == 600
        return packed

    monkeypatch.setattr(quantizing, "quantize", off_in_the_last_row)
    done = bench("--suite", "quantize", "--shape", "600x128")
    assert (done.exit_code, done.stdout) == (1, "")
    assert "1 bytes of the codes differ" in done.stderr


@on_each_device
def test_the_host_suite(device):
    (row,) = results("--suite", "host", "--quick", "-f", "mxfp4", device=device)
    assert row["kernel"].startswith(device)
    assert row["microseconds"] / 1e6 < row["cached_call_seconds"] < row["first_call_seconds"]
    assert 0 < row["cached_warm_up_seconds"] < row["warm_up_seconds"]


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
    with pytest.raises(WrongResultError):
        checks.check_product(RelativeError(), torch.full((1, 1), torch.nan), a, b, "kernel")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "int4"], "--format is 'int4'"),
        (["--shape", "64"], "--shape is '64'; expected NxK"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--backend", "fast"], "--backend is 'fast'"),
        (["--match", "x"], "--match picks"),
        ([*SMALL, "--suite", "grouped"], "give one"),
        (["--suite", "models", "--shape", "8x8"], "give one"),
        (["--precision", "low"], "--precision is 'low'"),
        (["--routing", "uniform"], "--routing picks"),
        (["--suite", "quantize", "-m", 1], "runs no product"),
        (["--suite", "host", "--peers"], "--suite host takes neither"),
        (["--peers"], "--peers needs an NVIDIA GPU"),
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
