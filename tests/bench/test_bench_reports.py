"""`narrowgemm bench --report` and `--plot`."""

import json
import sys
from xml.etree import ElementTree

import pytest
from bench_support import SMALL, bench, brief, report  # noqa: F401

from narrowgemm.bench import dense

pytestmark = pytest.mark.usefixtures("brief")

# Only the keys that the first release wrote.
ROW = {"name": "", "format": "nvfp4", "activations": "bfloat16", "experts": None, "m": 1, "n": 8}
ROW |= {"k": 32, "kernel": "cuda.mma", "bits_per_weight": 4.5, "quantization_error": 0.1}
ROW |= {"product_error": 0, "microseconds": 2, "plain_microseconds": 6.0, "speedup": 3}
HEAD = {"narrowgemm": "0.1.0", "torch": "2.11", "device": "a card", "plain_dtype": "bfloat16"}


def show(tmp_path, content, *arguments):
    path = tmp_path / "report.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return bench("--report", path, *arguments, device=None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(SMALL, "geometric mean"), (["--suite", "quantize", *SMALL[:2], "-f", "nvfp4"], "a copy")],
)
def test_a_saved_report_reads_back(tmp_path, arguments, words):
    saved = report(*arguments)
    assert json.loads(show(tmp_path, saved, "--json").stdout) == saved
    assert words in show(tmp_path, saved).stdout


def test_a_report_of_the_first_release_is_shown(tmp_path):
    lines = show(tmp_path, HEAD | {"results": [ROW]}).stdout.splitlines()
    assert lines[0].startswith("a card") and lines[5].split()[-1] == "3.00x"


def test_an_svg_is_small_repeatable_and_keeps_text_as_text(tmp_path):
    name, peers = r"$\nonsense$ <b>", {"Humming": {"status": "timed", "microseconds": 3}}
    saved = HEAD | {"results": [ROW | {"name": name, "m": m, "peers": peers} for m in (1, 64)]}
    paths = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for path in paths:
        assert "1.50x" in show(tmp_path, saved, "--plot", path).stdout
    assert paths[0].read_bytes() == paths[1].read_bytes() and paths[0].stat().st_size < 20_000
    texts = set(ElementTree.parse(paths[0]).getroot().itertext())
    assert {name, "narrowgemm nvfp4", "Humming nvfp4", "64"} <= texts


def test_a_run_is_plotted(tmp_path):
    assert report(*SMALL, "--plot", tmp_path / "speed.PNG")["results"]
    assert (tmp_path / "speed.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("speed.pdf", "ends in .svg or .png"),
        ("absent/speed.svg", "cannot write"),
        ("folder.svg", "cannot write"),
        ("kept.svg", "pip install matplotlib"),
    ],
)
def test_a_plot_is_refused_before_measuring(tmp_path, monkeypatch, name, message):
    (tmp_path / "folder.svg").mkdir()
    (tmp_path / "kept.svg").write_text("kept")
    monkeypatch.delattr(dense, "gemm")
    if name == "kept.svg":
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = bench(*SMALL, "--plot", tmp_path / name)
    assert done.exit_code == 2 and message in done.stderr
    assert (tmp_path / "kept.svg").read_text() == "kept"


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ('{"narrowgemm"', [], "cannot be read as the output of --json"),
        ([], [], "report is a list"),
        (HEAD, [], "report has no 'results'"),
        (HEAD | {"results": []}, [], "it has no results"),
        (HEAD | {"results": [ROW | {"m": "1"}]}, [], "results[0].m is a str"),
        (HEAD | {"results": [ROW | {"microseconds": 0}]}, [], "expected a positive number"),
        (HEAD | {"results": [ROW]}, ["--peers"], "takes no --peers"),
    ],
)
def test_bad_reports(tmp_path, content, arguments, message):
    done = show(tmp_path, content, *arguments)
    assert done.exit_code == 2 and message in done.stderr
