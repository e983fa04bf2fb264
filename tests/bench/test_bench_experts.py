"""`narrowgemm bench --suite experts`."""

import json
import statistics

import pytest
from bench_support import bench, brief, report, results  # noqa: F401

from narrowgemm.bench import expert_set, grouped, layers
from narrowgemm.bench.expert_set import LAYERS, DrawnExperts, ExpertShape, draw

pytestmark = pytest.mark.usefixtures("brief")

EXPERTS = ["--suite", "experts", "-f", "mxfp4"]


@pytest.fixture
def tiny_layer(monkeypatch):
    layer = DrawnExperts(ExpertShape("tiny", experts=4, hidden=128, inner=64, top_k=2), [1, 100])
    monkeypatch.setattr(expert_set, "draw", lambda seed: [layer])


def test_a_seed_always_draws_the_same_cells():
    assert [(shape.name, tokens) for shape, tokens in draw(0)] == [
        ("Qwen3 235B 1/2", [3, 11, 43, 344, 1522]),
        ("Mixtral 8x22B 1/8", [1, 12, 73, 665, 1797]),
        ("Phi-3.5 MoE", [3, 15, 42, 667, 3981]),
        ("MiniMax-M2 1/4", [5, 9, 93, 655, 2421]),
    ]


def test_draws_cover_every_layer_and_all_token_counts():
    drawn = [layer for seed in range(200) for layer in draw(seed)]
    assert {layer.shape for layer in drawn} == set(LAYERS)
    counts = [count for layer in drawn for count in layer.tokens]
    assert min(counts) == 1 and 4000 < max(counts) <= 4096
    assert statistics.geometric_mean(counts) == pytest.approx(64, rel=0.1)


@pytest.mark.usefixtures("tiny_layer")
def test_the_limit_is_the_live_experts_bytes_or_the_operations(tmp_path):
    found = report(*EXPERTS, "--peaks", 1e-3, 1e-2)
    weights_of_expert = 3 * 128 * 64
    limits = [2 * weights_of_expert * 17 / 32 / 1e3, 2 * 100 * 2 * weights_of_expert / 1e4]
    assert [row["limit_microseconds"] for row in found["results"]] == pytest.approx(limits)
    shares = [row["share_of_limit"] for row in found["results"]]
    (summary,) = [each for each in found["summary"] if each["against"] == "limit"]
    assert (summary["case"], summary["worst"]) == ("layers", min(shares))
    assert summary["geometric_mean"] == pytest.approx(statistics.geometric_mean(shares))
    (saved := tmp_path / "saved.json").write_text(json.dumps(found))
    assert "The limit is as given: 1 GB/s" in bench("--report", saved, device=None).stdout


def with_last_row_off(right):
    def spoilt(*given, **options):
        result = right(*given, **options)
        result[-1] *= 1.001
        return result

    return spoilt


@pytest.mark.usefixtures("tiny_layer")
def test_a_layer_with_one_wrong_row_is_never_timed(monkeypatch):
    monkeypatch.setattr(layers, "moe", with_last_row_off(layers.moe))
    done = bench(*EXPERTS)
    assert done.exit_code == 1 and "a row of moe on" in done.stderr and not done.stdout


def test_a_grouped_product_with_one_wrong_row_is_never_timed(monkeypatch):
    monkeypatch.setattr(grouped, "grouped_gemm", with_last_row_off(grouped.grouped_gemm))
    monkeypatch.setattr(grouped, "check_product", lambda *given: None)
    done = bench("--suite", "grouped", "--routing", "uniform", "-m", 50, "-f", "mxfp4")
    assert done.exit_code == 1 and "a row of a mxfp4 product" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*EXPERTS, "-m", 3], "give --suite grouped"),
        ([*EXPERTS, "--peaks", 3, 0], "two positive numbers"),
        (["--suite", "host", "--peaks", 3, 800], "takes no --peaks"),
    ],
)
def test_options_that_do_not_fit(arguments, message):
    done = bench(*arguments)
    assert done.exit_code == 2 and message in " ".join(done.stderr.split())


@pytest.mark.gpu
@pytest.mark.usefixtures("tiny_layer")
def test_layers_are_timed_in_graphs():
    assert [row["m"] for row in results(*EXPERTS, device="cuda")] == [1, 100]
