"""`narrowgemm doctor` and `narrowgemm explain`."""

import json

import pytest
import torch
import typer
from support import NAMES, on_each_device
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli import options
from narrowgemm.cli.app import app


def run(line, *more):
    return CliRunner().invoke(app, [*line.split(), *more])


def as_json(line):
    done = run(line, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@on_each_device
def test_doctor_describes_this_machine(device):
    report, target = as_json(f"doctor --device {device}"), ng.Target.of(device)
    assert ng.Target(**report["target"]) == target
    assert report["device"] and report["narrowgemm"] == ng.__version__
    assert list(report["formats"]) == [*NAMES, "bf16", "fp16", "fp32"]
    x, w = torch.empty(1, 4096, dtype=torch.bfloat16), torch.empty(4096, 4096, device="meta")
    plan = ng.explain(x.to("meta"), ng.quantize(w, "nvfp4"), target=target)
    assert report["formats"]["nvfp4"]["kernels"]["bf16, 1 row"] == plan.kernel
    assert f"torch {torch.__version__}" in run(f"doctor --device {device}").stdout


def test_doctor_asks_about_another_machine():
    report = as_json("doctor --target sm_120")
    assert report["target"]["torch"] is None and "device" not in report
    offered = {
        name: each["vendor"].get("torch.scaled_mm") for name, each in report["formats"].items()
    }
    assert offered["nvfp4"]["supported"] and not offered["mxfp4"]["supported"]
    assert "does not run on sm_120" in offered["mxfp4"]["reason"]


@pytest.mark.parametrize(
    ("machine", "row", "note"),
    [
        (
            "sm_90 --cublas 13.1.0.3",
            "mxfp8 no traps no no",
            "13.5 or later, and this is cuBLAS 13.1",
        ),
        ("gfx950 --rocm 7.0", "fp8_row no yes? no no", "needs ROCm 7.1"),
        ("gfx942 --torch 2.11", "fp8_row FNUZ FNUZ no no", "in e4m3fnuz"),
        ("sm_100 --cuda 12.6", "nvfp4 no yes yes yes", "needs CUDA 12.8"),
    ],
)
def test_doctors_text(machine, row, note):
    text = run(f"doctor --target {machine}").stdout
    assert row.split() in [line.split() for line in text.splitlines()] and note in text


def meta(kind, *shape, **options):
    plain = torch.empty(shape, device="meta")
    return plain.to(kind) if isinstance(kind, torch.dtype) else ng.quantize(plain, kind, **options)


def test_explain_gives_the_librarys_plan():
    hopper, sizes = ng.Target("sm_90"), torch.empty(8, dtype=torch.int32, device="meta")
    plans = {
        "": ng.explain(meta(torch.bfloat16, 1, 4096), meta("nvfp4", 4096, 4096), target=hopper),
        "-a E4M3 -b fp8_row -m 64 -n 256 -k 100 --out fp32 --precision exact": ng.explain(
            meta(torch.float8_e4m3fn, 64, 100),
            meta("fp8_row", 256, 100),
            target=hopper,
            out_dtype=torch.float32,
            precision="exact",
        ),
        "-f mxfp4 -m 999 --groups 8 --gated --out nvfp4 --scale-layout swizzled": ng.explain(
            meta(torch.bfloat16, 999, 4096),
            meta("mxfp4", 8, 4096, 4096, scale_layout="swizzled"),
            ng.Groups.from_sizes(sizes),
            target=hopper,
            epilogue=ng.Epilogue(activation=ng.Gated(), out_format="nvfp4"),
        ),
    }
    for line, plan in plans.items():
        report = as_json(f"explain --target sm_90 {line}")
        assert report.pop("target")["arch"] == "sm_90" and ng.Plan(**report) == plan
        assert run(f"explain --target sm_90 {line}").stdout == f"On sm_90: {plan}\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("doctor --target sm120", 2, "arch is 'sm120'"),
        ("doctor --target sm_90 --cublas new", 2, "cublas is 'new'"),
        ("doctor --target sm_90 --device cpu", 2, "give one"),
        ("explain -f nvpf4", 2, "Did you mean 'nvfp4'"),
        ("explain --out bfloat16", 2, "--out is 'bfloat16'"),
        ("explain --layout masked", 2, "expected --groups too"),
        ("explain --layout dense --groups 2", 2, "expected no --groups"),
        ("explain --gated -n 3", 2, "expected an even number"),
        ("explain --target sm_90 --groups 2 --layout depth --backend cuda.wgmma", 1, "K-grouped"),
        ("check --backend trition", 2, "Did you mean 'triton'"),
        ("check -f int4", 2, "--format is 'int4'"),
        ("check --device cpu --backend cuda", 1, "nothing can run: cuda.mma needs an NVIDIA GPU"),
    ],
)
def test_bad_options(line, status, message):
    done = run(line)
    assert (done.exit_code, done.stdout) == (status, "") and message in done.stderr


def test_versions_are_printed_as_text():
    done = run("doctor --target sm_90 --cublas", "13.1[bold]:smile:\x1b[2J")
    assert "13.1[bold]:smile:\\x1b[2J" in done.stdout and "\x1b" not in done.output


@pytest.mark.parametrize(("alias", "layout"), [("rows", "m_grouped"), ("depth", "k_grouped")])
def test_a_layout_may_be_spelt_in_two_ways(alias, layout):
    command = ["explain", "--target", "sm_90", "--groups", "2", "--layout"]
    first, second = [CliRunner().invoke(app, [*command, name]) for name in (alias, layout)]
    assert (first.exit_code, first.stdout) == (0, second.stdout)


def test_help_lists_the_formats_wherever_one_is_taken():
    helps = {
        (name, option.opts[0]): option.help
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        if {"--format", "--activations"} & set(option.opts) and not option.is_flag
    }
    assert {name for name, _ in helps} >= {"bench", "check", "explain", "quantize"}
    for (name, option), text in helps.items():
        # A checkpoint cannot hold every format, so `quantize` lists those that it can.
        listed = "One of nvfp4, mxfp4," if name == "quantize" else options.FORMATS
        assert listed in text, (name, option)
