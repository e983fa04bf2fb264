"""`narrowgemm bench --peers`, with modules that take the peers' arguments and multiply on a CPU."""

import itertools
import json
import statistics
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from bench_support import bench, brief, report, results  # noqa: F401

import narrowgemm as ng
from narrowgemm.bench import expert_set, peers
from narrowgemm.bench.expert_set import DrawnExperts, ExpertShape
from narrowgemm.bench.peers import deepgemm

pytestmark = pytest.mark.usefixtures("brief")

FP4 = ["--peers", "--dtype", "bf16", "--backend", "eager"]
FP8 = [*FP4, "-f", "fp8_128x128", "--activations", "fp8_1x128"]
DENSE = ["--shape", "256x128", "-m", 3]
GROUPED = ["--suite", "grouped", "--routing", "uniform", "--routing", "skewed", "-m", 7]


class Config:
    def to_str(self):
        return "layer"


class Layer(torch.nn.Module):
    def __init__(self, *, shape_n, shape_k, weight_config, input_config, num_experts, torch_dtype):
        super().__init__()
        self.format = {16: "nvfp4", 32: "mxfp4", 128: "fp8_128x128"}[weight_config["group_size"]]
        self.inputs = input_config and {0: "fp8_row", 128: "fp8_1x128"}[input_config["group_size"]]
        assert (self.format, self.inputs) not in [("nvfp4", "fp8_row"), ("fp8_128x128", None)]
        self.stack, self.humming_config = (num_experts,) if num_experts else (), Config()

    def load_from_tensors(self, tensors):
        assert tensors["weight"].dtype == torch.int32
        second = tensors.get("weight_scale_2")
        self.values = ng.ScaledTensor(
            tensors["weight"].view(torch.uint8),
            tensors["weight_scale"],
            self.format,
            global_scale=None if second is None else second.view(self.stack),
        ).dequantize()

    def transform(self):
        print("Built a launcher")

    def forward(self, x, *, compute_config, tuning_config, expert_layout=None):
        assert json.loads(tuning_config) == json.loads(compute_config) | {"shape_m": len(x)}
        x = ng.quantize(x, self.inputs).dequantize() if self.inputs else x
        if expert_layout is None:
            return (x.float() @ self.values.T).bfloat16()
        spans = zip(self.values, itertools.pairwise(expert_layout), strict=True)
        return torch.cat([x[start:end].float() @ w.T for w, (start, end) in spans]).bfloat16()


def values(a, b):
    assert a[0].dtype == b[0].dtype == torch.float8_e4m3fn
    pairs = (a, "fp8_1x128"), (b, "fp8_128x128")
    return [ng.ScaledTensor(*operand, format).dequantize() for operand, format in pairs]


def dense(a, b, out, compiled_dims):
    x, w = values(a, b)
    out.copy_(x @ w.T)


def contiguous(a, b, out, expert_of_row):
    x, w = values(a, b)
    assert expert_of_row.dtype == torch.int32
    for tile, expert in enumerate(expert_of_row[::128]):
        rows = slice(128 * tile, 128 * tile + 128)
        out[rows] = x[rows] @ w[expert].T


def masked(a, b, out, sizes, usual_size):
    x, w = values(a, b)
    assert sizes.dtype == torch.int32
    for expert, size in enumerate(sizes):
        out[expert, :size] = x[expert, :size] @ w[expert].T


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    fakes = {
        "humming": SimpleNamespace(__version__="1.2"),
        "humming.kernel.humming": SimpleNamespace(HummingKernel=SimpleNamespace()),
        "humming.forward": SimpleNamespace(may_process_input=lambda config, x: None),
        "humming.layer": SimpleNamespace(HummingLayer=Layer),
        "humming.tune": SimpleNamespace(get_heuristics_config=lambda _, **options: options),
        "deep_gemm": SimpleNamespace(
            __version__="3.4",
            get_mn_major_tma_aligned_tensor=lambda scales: scales.mT.contiguous().mT,
            fp8_gemm_nt=dense,
            m_grouped_fp8_gemm_nt_contiguous=contiguous,
            m_grouped_fp8_fp4_gemm_nt_masked=masked,
        ),
    }
    for name, module in fakes.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(peers, "_DEVICE_TYPE", "cpu")
    return fakes


@pytest.mark.parametrize("cells", [DENSE, GROUPED], ids=["dense", "grouped"])
@pytest.mark.parametrize(("peer", "formats"), [("Humming", FP4), ("DeepGEMM", FP8)])
def test_a_peer_is_checked_and_timed_on_our_bytes(peer, formats, cells):
    found = report(*formats, *cells)
    assert list(found["peers"]) == [peer]
    for row in found["results"]:
        result = row["peers"][peer]
        assert (result["status"], result["note"]) == ("timed", "")
        assert 0 < result["product_error"] < 3e-3
        assert result["speedup"] == result["microseconds"] / row["microseconds"]
    cases = [(each["format"], each["case"]) for each in found["summary"] if each["against"] == peer]
    assert cases == [(row["format"], row["name"]) for row in found["results"]]


@pytest.mark.parametrize("cells", [DENSE, GROUPED], ids=["dense", "grouped"])
def test_at_precision_fp8_humming_rounds_its_tokens(cells):
    formats = ["-f", "mxfp4", "-f", "nvfp4", "-f", "fp8_128x128"]
    found = report(*FP4, "--precision", "fp8", *formats, *cells)
    assert list(found["peers"]) == ["Humming FP8"]
    for row in found["results"]:
        result = row["peers"]["Humming FP8"]
        assert (result["status"], result["note"]) == ("timed", "")
        # Against our NVFP4 weights, its MXFP4 ones would be off by a tenth.
        assert 0.015 < result["product_error"] < 0.035


def test_rounding_tokens_excuses_no_wrong_result(monkeypatch):
    right = Layer.forward
    monkeypatch.setattr(Layer, "forward", lambda *given, **options: right(*given, **options) * 1.1)
    (row,) = results(*FP4, "--precision", "fp8", "-f", "nvfp4", *DENSE)
    assert row["peers"]["Humming FP8"]["status"] == "wrong"


def test_the_experts_suite_times_each_layers_products_beside_the_peer(modules, monkeypatch):
    built, layer = [], DrawnExperts(ExpertShape("tiny", 4, 256, 128, 2), [3])
    modules["humming.kernel.humming"].HummingKernel.prepare_kernels = lambda _, **given: (
        built.append(json.loads(given["tuning_config"]))
    )
    monkeypatch.setattr(expert_set, "draw", lambda seed: [layer])
    found = report(*FP4, "--suite", "experts", "-f", "mxfp4")
    assert built == [{"shape_m": 6, "gemm_type": "grouped_contiguous"}] * 2
    _, *products = found["results"]
    assert [(row["m"], row["n"], row["k"]) for row in products] == [(6, 256, 256), (6, 256, 128)]
    (summary,) = [each for each in found["summary"] if each["against"] == "Humming"]
    assert (summary["case"], summary["cells"]) == ("products", 2)


def test_the_summary_leaves_out_a_shape_that_is_refused():
    found = report(*FP4, *DENSE, "-m", 9, "--shape", "64x128", "-f", "mxfp4")
    *timed, _, refused = [row["peers"]["Humming"] for row in found["results"]]
    assert refused["status"] == "refused" and "multiple of 256" in refused["note"]
    ratios, summary = [each["speedup"] for each in timed], found["summary"][1]
    assert (summary["cells"], summary["cells_left_out"], summary["worst"]) == (2, 2, min(ratios))
    assert summary["geometric_mean"] == pytest.approx(statistics.geometric_mean(ratios))


def test_hummings_kernels_for_a_suite_of_layers_are_built_first(modules):
    built = []

    def prepare_kernels(layer_config, compute_config, tuning_config, device):
        built.append((layer_config, json.loads(tuning_config)["shape_m"]))

    modules["humming.kernel.humming"].HummingKernel.prepare_kernels = prepare_kernels
    rows = results("--suite", "sweep", *FP4[:3], *DENSE, "-m", 9, "-f", "mxfp4", "-f", "mxfp8")
    assert sorted(built) == [("layer", 3), ("layer", 9)]
    assert [row["peers"]["Humming"]["status"] for row in rows[:2]] == ["timed", "timed"]


def test_the_better_mode_counts(modules):
    modules["deep_gemm"].m_grouped_fp8_gemm_nt_contiguous = lambda *arguments: (
        time.sleep(0.03),
        contiguous(*arguments),
    )
    (row,) = results(*FP8, "--suite", "grouped", "--routing", "uniform", "-m", 2)
    result = row["peers"]["DeepGEMM"]
    assert result["microseconds"] == min(result["modes"].values())
    assert result["modes"][result["mode"]] == result["microseconds"] and len(result["modes"]) == 2


def test_a_mode_that_would_pad_too_much_is_left_out(monkeypatch):
    monkeypatch.setattr(deepgemm, "_MOST_MASKED_ELEMENTS", 1000)
    result = results(*FP8, *GROUPED)[0]["peers"]["DeepGEMM"]
    assert result["mode"] == "contiguous" and "masked mode would pad 7 rows" in result["note"]


@pytest.mark.parametrize(
    ("spoil", "status", "note"),
    [
        (lambda y: y * 1.1, "wrong", "is off by"),
        (lambda y: y * torch.nan, "wrong", "is off by nan"),
        (lambda y: y[:1], "failed", "has shape (1, 256)"),
        (lambda y: 1 / 0, "failed", "raised ZeroDivisionError"),
    ],
)
def test_a_fault_stays_in_its_cell(monkeypatch, spoil, status, note):
    right = Layer.forward

    def forward(self, x, **options):
        return spoil(right(self, x, **options)) if len(x) == 3 else right(self, x, **options)

    monkeypatch.setattr(Layer, "forward", forward)
    done = bench(*FP4, *DENSE, "-m", 4, "-f", "mxfp4")
    lines = done.stdout.splitlines()
    assert done.exit_code == 0
    assert lines[5].split()[-1] == status and lines[6].split()[-1].endswith("x")
    assert lines[-1].startswith("At mxfp4 3x256x128, Humming") and note in lines[-1]


def test_a_missing_peer_is_named_with_its_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "humming", None)
    done = bench(*FP4, *DENSE, "--json")
    assert "pip install humming-kernels==" in done.stderr
    assert json.loads(done.stdout)["results"][0]["peers"]["Humming"]["status"] == "missing"


def test_formats_that_no_peer_takes():
    done = bench(*FP4, "-f", "fp8_128x128")
    assert done.exit_code == 2 and "DeepGEMM takes fp8_1x128 tokens" in done.stderr
