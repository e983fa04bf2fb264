"""`narrowgemm check`: what it covers, and that it catches a broken kernel and goes on."""

import json
import os
import re
import time
from unittest import mock

import pytest
import torch
from support import NAMES, replaced
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm import dispatch
from narrowgemm.backends import eager
from narrowgemm.bench.serving_set import DrawnLayer, Projection
from narrowgemm.bench.setup import Setup
from narrowgemm.cli import check as command
from narrowgemm.cli import check_speed
from narrowgemm.cli.app import app
from narrowgemm.diagnostics import coverage, functions, isolation
from narrowgemm.diagnostics.privacy import anonymized
from narrowgemm.diagnostics.specs import Arrangement, Size
from narrowgemm.diagnostics.trials import EPILOGUES
from narrowgemm.formats.format import MXFP4, NVFP4
from narrowgemm.hardware.architectures import ARCHITECTURES
from narrowgemm.ops import execution, gradients

HOPPER, CPU = ng.Target("sm_90"), torch.device("cpu")


def check(*arguments, device="cpu"):
    return CliRunner().invoke(app, ["check", "--device", device, *arguments])


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(coverage, "_SIZES", (Size(9, 32, 64), Size(5, 22, 45)))


def test_a_general_kernel_meets_every_format_layout_size_and_epilogue():
    trials = coverage.cover("triton.portable", HOPPER).trials
    products = [trial.product for trial in trials]
    assert {str(kind) for each in products for kind in each[:2]} >= set(NAMES)
    assert {each.layout for each in products} == set(Arrangement)
    assert {each.scale_layout for each in products} == {"linear", "swizzled"}
    assert {each.size for each in products} == {*coverage._SIZES, coverage._GPU_SIZE}
    assert {trial.epilogue for trial in trials} == set(EPILOGUES)
    assert len(trials) <= 20


def test_a_particular_kernel_meets_all_that_it_serves():
    trials = coverage.cover("cuda.wgmma", HOPPER).trials
    assert {trial.product.layout for trial in trials} == set(Arrangement) - {Arrangement.k_grouped}
    assert {trial.epilogue for trial in trials} == set(EPILOGUES)
    assert {1, 2050} < {trial.product.size.m for trial in trials}
    # Each trial is a compilation, so one for each pair of operands must do.
    assert len(trials) == len({(*trial.product[:2], trial.precision) for trial in trials})


@pytest.mark.parametrize("kernel", dispatch.KERNELS, ids=lambda kernel: kernel.name)
def test_every_kernel_has_trials_on_some_target(kernel):
    assert any(coverage.cover(kernel.name, ng.Target(arch)).trials for arch in ARCHITECTURES)


def test_a_right_kernel_passes(small):
    done = check("--backend", "eager", "-f", "nvfp4", "--json")
    report = json.loads(done.stdout)
    trials = report["kernels"]["eager.tiles"]["trials"]
    assert (done.exit_code, report["passed"], list(report["kernels"])) == (0, True, ["eager.tiles"])
    assert len(trials) >= len(EPILOGUES)
    assert all("nvfp4" in each["trial"] and each["status"] == "right" for each in trials)


class Broken(eager.EagerTiles):
    name = "eager.broken"

    def __init__(self, spoil):
        self.spoil = spoil

    def prepare(self, problem, target, device):
        launch = super().prepare(problem, target, device)
        return lambda call: launch(self.spoil(call))


def swapped_nibbles(call):
    return call._replace(b=replaced(call.b, data=call.b.data << 4 | call.b.data >> 4))


def rounded_tokens(call):
    """Right on small integers."""
    return call._replace(a=call.a.to(torch.float8_e4m3fn)) if torch.is_tensor(call.a) else call


def forgotten_bias(call):
    return call._replace(bias=None)


def no_masks(call):
    if call.groups is not None and call.groups.kind == "counts":
        raise ng.CompileError("no \x1b[2Jmasks")
    return call


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (swapped_nibbles, ["WRONG  eager.broken: bf16 x nvfp4", "On integers", "worst is at ["]),
        (rounded_tokens, ["On Gaussian values"]),
        (forgotten_bias, ["FAILS 1 of", "bias, alpha, beta and c"]),
        (no_masks, ["FAILS 1 of", "FAILED  eager.broken", "CompileError: no \\x1b[2Jmasks"]),
    ],
)
def test_a_broken_kernel_is_reported_and_the_rest_still_run(spoil, words, small, monkeypatch):
    first, last = dispatch.KERNELS[0], dispatch.KERNELS[-1]
    monkeypatch.setattr(dispatch, "KERNELS", (first, Broken(spoil), last))
    monkeypatch.setattr(dispatch, "BACKEND_NAMES", (*dispatch.BACKEND_NAMES, Broken.name))
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(coverage, "_ALIGNED", Size(9, 32, 64))
    monkeypatch.setattr(command, "function_trials", lambda formats: [])
    done = check("-f", "nvfp4")
    text = done.stdout
    assert done.exit_code == 1 and all(word in text for word in words), text
    assert re.search(f"{first.name} +not run: needs .*\n.*\n{last.name} +right in all", text)
    assert f"torch {torch.__version__}" in text and "Please report" in text


@pytest.mark.parametrize("trial", functions.function_trials(), ids=lambda t: f"{t.subject} {t}")
def test_right_functions_pass(trial):
    assert trial.fault(CPU) is None


def one_code_off(x, format, **options):
    packed = ng.quantize(x, format, **options)
    packed.data.view(torch.uint8)[7, 3] ^= 2
    return packed


def huge_scales(x, format, **options):
    """Each value is the nearest under its scale: zero."""
    packed = ng.quantize(x * 64, format, **options)
    return replaced(packed, data=torch.zeros_like(packed.data))


def dropped_choice(x, gate_up, down, ids, weights):
    ids = ids.clone()
    ids[1, 1] = -1
    return ng.moe(x, gate_up, down, ids, weights)


def kept_bad_id(x, gate_up, down, ids, weights):
    return ng.moe(x, gate_up, down, ids.clamp(min=0), weights)


def halved_gradient_of_weights(x, gate_up, down, ids, weights):
    return ng.moe(x, gate_up, down, ids, (weights + weights.detach()) / 2)


@pytest.mark.parametrize(
    ("trial", "name", "broken", "words"),
    [
        (functions.QuantizeTrial(NVFP4), "quantize", one_code_off, "worst is at [7, 6]"),
        (functions.QuantizeTrial(NVFP4), "quantize", huge_scales, "of their norm"),
        (functions.MoeTrial(MXFP4, 150), "moe", dropped_choice, "In the result"),
        (functions.MoeTrial(NVFP4, 3), "moe", kept_bad_id, "In the result"),
        (functions.MoeTrial(MXFP4, 9, True), "moe", dropped_choice, "gradient of x"),
        (functions.MoeTrial(MXFP4, 9, True), "moe", halved_gradient_of_weights, "topk_weights"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_function_is_caught(trial, name, broken, words, monkeypatch):
    monkeypatch.setattr(functions, name, broken)
    assert words in trial.fault(CPU)


def test_bytes_that_differ_from_a_cpus_are_caught(monkeypatch):
    """The first call stands for a GPU whose quantiser follows another rule."""
    rules = iter(["four_over_six", "amax"])
    monkeypatch.setattr(
        functions, "quantize", lambda x, format, **_: ng.quantize(x, format, scale_rule=next(rules))
    )
    fault = functions.QuantizeTrial(NVFP4).fault(CPU)
    assert "A CPU writes other bytes for the codes and scales" in fault


@pytest.mark.parametrize(
    ("name", "operand"), [("gradient_of_a", "a"), ("gradient_of_b", "b"), ("sum_by_matrix", "bias")]
)
def test_a_broken_gradient_is_caught(name, operand, monkeypatch):
    right = getattr(gradients, name)
    monkeypatch.setattr(gradients, name, lambda *given: right(*given) * 1.01)
    assert f"gradient of {operand}," in functions.GradientTrial(torch.bfloat16, 9).fault(CPU)


@pytest.fixture
def brief(monkeypatch):
    """No products' trials, and a small layer to time."""
    monkeypatch.setattr(
        command, "cover", lambda kernel, *_: coverage.Coverage(kernel, [], "unasked")
    )
    monkeypatch.setitem(check_speed._LAYERS, "cpu", DrawnLayer(Projection("", 64, 128), (3,)))
    monkeypatch.setattr(Setup, "limit", lambda *_: 1.0)


def test_the_report_is_fenced_and_ends_with_the_speeds(brief):
    done = check("-f", "nvfp4")
    before, report, after = done.stdout.split("```")
    assert (done.exit_code, before) == (0, "") and "paste" in after
    assert re.search(r"quantize +right in all 2\nmoe +right in all 1\ngradients +right", report)
    assert re.search(r"64 x 128.*\n.*\nnvfp4 +3 +[\d.]+ +[\d.]+x  (cpu|eager)", report)
    assert json.loads(check("-f", "nvfp4", "--no-speed", "--json").stdout)["speed"] == []


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, 1), (torch.OutOfMemoryError, 0)])
def test_a_failure_in_the_timing_is_reported(error, status, brief, monkeypatch):
    monkeypatch.setattr(check_speed, "measure", mock.Mock(side_effect=error("no luck")))
    done = check("-f", "fp8_row")
    assert done.exit_code == status and f"{error.__name__}: no luck" in done.stdout


@pytest.mark.parametrize("options", [[], ["--json"]], ids=str)
def test_a_failed_function_is_reported_without_the_users_name(options, brief, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/ada l")
    monkeypatch.setenv("LOGNAME", "ada")
    error = OSError("no /srv/people/ada l/.cache/x.so, nor /tmp/torchinductor_ada/y")
    monkeypatch.setattr(functions, "moe", mock.Mock(side_effect=error))
    done = check("-f", "nvfp4", *options)
    assert done.exit_code == 1 and "microseconds" not in done.stdout
    assert "OSError: no ~/.cache/x.so, nor /tmp/torchinductor_USER/y" in done.stdout


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch 2.11 in '/opt/torch/lib'", "torch 2.11 in '/opt/USER/lib'"),
        ("/home/bob/a and /Users/eve", "~/a and ~"),
        (r"'C:\\Users\\bob\\a.dll'", r"'~\\a.dll'"),
        ("/usr/lib/libtorch.so", "/usr/lib/libtorch.so"),
    ],
)
def test_names_are_hidden_only_in_paths(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/")
    monkeypatch.setenv("LOGNAME", "torch")
    assert anonymized({"trials": [text, 3]}) == {"trials": [expected, 3]}


class Stunt:
    """In the place of a trial."""

    def __init__(self, act):
        self.act = act

    def fault(self, device):
        if self.act == "die":
            os._exit(9)
        if self.act == "hang":
            time.sleep(600)
        if self.act == "trap":
            print("device-side assert", flush=True)
            torch.ones = lambda *_, **__: torch.empty(-1)
            raise RuntimeError("illegal instruction")
        return None if torch.ones(1).item() == 1 else "a context was used after its loss"


def test_a_lost_context_a_hang_and_a_crash_each_cost_one_trial(monkeypatch, capfd):
    outcomes = []

    def note(outcome):
        # Impatient only for the hang, once its process has started.
        outcomes.append(outcome)
        monkeypatch.setattr(isolation, "_PATIENCE_SECONDS", 0.2 if len(outcomes) == 2 else 120)

    isolation.run_trials([Stunt(act) for act in ("trap", "", "hang", "die")], CPU, 1, note)
    assert [(each.status, each.message) for each in outcomes] == [
        ("failed", "RuntimeError: illegal instruction"),
        ("right", ""),
        ("failed", "It had not ended after 0.2 s."),
        ("failed", "Its process died, with status 9."),
    ]
    assert "device-side assert" not in capfd.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize(
    "formats", [["-f", "nvfp4"], ["-f", "fp8_row", "--no-speed"], ["--no-speed"]], ids=str
)
def test_every_kernel_of_this_gpu_passes(formats):
    done = check(*formats, device="cuda")
    assert done.exit_code == 0, done.output
    assert "triton.portable" in done.stdout and done.stdout.count("right in all") >= 2
