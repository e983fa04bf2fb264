"""The table of vendor features: its answers, what it reads, and what torch really does."""

import ctypes
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch_probes
from support import NAMES, python_command, python_environment

import narrowgemm as ng
from narrowgemm.hardware import target as hardware
from narrowgemm.hardware import toolchain, torch_build
from narrowgemm.hardware.architectures import ARCHITECTURES
from narrowgemm.hardware.offers import FEATURES

ARCHS = [*ARCHITECTURES, "sm_130", "gfx90a", "mps"]
COLUMNS = "sm_80 sm_89 sm_90 sm_100 sm_103 sm_110 sm_120 sm_121 gfx942 gfx950 gfx1201 cpu"
# y runs, ? runs unconfirmed, Z runs in FNUZ, T traps, . does not run.
GRID = """
torch.scaled_mm.fp8_tensor          . y y y y y y y Z y y y
torch.scaled_mm.fp8_row             . y y y y ? y y Z y . ?
torch.scaled_mm.fp8_1x128           . . y . . . . . . . . .
torch.scaled_mm.fp8_128x128         . . y . . . . . . . . .
torch.scaled_mm.mxfp8               . . . y y y y y . y . .
torch.scaled_mm.nvfp4               . . . y y y y y . . . .
torch.scaled_mm.mxfp4               . . . y y . . . . y . .
torch.scaled_grouped_mm.fp8_row     . . y T T . . . Z ? . .
torch.scaled_grouped_mm.mxfp8       . . T y ? . . . . . . .
torch.scaled_grouped_mm.mxfp4       . . T y ? . . . . . . .
torch.scaled_grouped_mm.nvfp4       . . T y ? . . . . . . .
torch.grouped_mm.bf16               y y y y y y y y y y y y
torch.grouped_mm.fp16               y y y y y y y y y y y y
torch.grouped_mm.fp32               y y y y y y y y y y y y
torch.grouped_mm_cublaslt.bf16      . . y y y y . . . . . .
torch.grouped_mm_cublaslt.fp16      . . y y y y . . . . . .
cublas.matmul.fp8_tensor            . y y y y y y y . . . .
cublas.matmul.fp8_row               . . y . . . . . . . . .
cublas.matmul.fp8_1x128             . . y . . . . . . . . .
cublas.matmul.fp8_128x128           . . y . . . . . . . . .
cublas.matmul.mxfp8                 . . . y y y y y . . . .
cublas.matmul.nvfp4                 . . . y y y y y . . . .
cublas.grouped.bf16                 . . y y y y . . . . . .
cublas.grouped.fp8_tensor           . . y y y y . . . . . .
cublas.grouped.fp8_1x128            . . y . . . . . . . . .
cublas.grouped.fp8_128x128          . . y . . . . . . . . .
cublas.grouped.mxfp8                . . . y y y . . . . . .
cublas.grouped.nvfp4                . . . y y y . . . . . .
"""


def ask(feature, arch, **facts):
    return ng.supports(feature, ng.Target(arch, **facts))


def mark(answer):
    if not answer:
        return "T" if answer.traps else "."
    return "Z" if answer.fnuz else "y" if answer.confirmed else "?"


def test_every_cell():
    rows = {line.split()[0]: line.split()[1:] for line in GRID.strip().splitlines()}
    answers = {name: [mark(ask(name, arch)) for arch in COLUMNS.split()] for name in FEATURES}
    assert answers == dict.fromkeys(FEATURES, ["."] * 12) | rows


def test_every_format_has_an_answer_in_any_letter_case():
    for path in ("torch.scaled_mm", "torch.scaled_grouped_mm", "cublas.grouped"):
        for name in NAMES:
            assert ask(f"{path}.{name.upper()}", "sm_100") == ask(f"{path}.{name}", "sm_100")


def test_reasons_say_what_the_flags_say():
    for feature in FEATURES:
        for arch in ARCHS:
            answer = ask(feature, arch)
            assert feature in answer.reason and f"on {arch}" in str(answer)
            assert answer.traps == ("loses the CUDA context" in answer.reason)
            assert answer.fnuz == ("e4m3fnuz" in answer.reason)
            assert answer.confirmed != bool(re.search("unconfirmed|not known", answer.reason))


@pytest.mark.parametrize(
    ("feature", "arch", "library", "too_old", "needed"),
    [
        ("cublas.grouped.fp8_tensor", "sm_90", "cublas", "13.4.9", "13.5"),
        ("cublas.grouped.bf16", "sm_90", "cublas", "13.1.0.3", "13.4"),
        ("cublas.grouped.fp8_128x128", "sm_90", "cublas", "13.3.1", "13.4"),
        ("cublas.grouped.fp8_tensor", "sm_100", "cublas", "13.2", "13.3"),
        ("cublas.grouped.bf16", "sm_100", "cublas", "13.2", "13.3"),
        ("cublas.grouped.mxfp8", "sm_103", "cublas", "13.2", "13.3"),
        ("cublas.grouped.nvfp4", "sm_110", "cublas", "13.3", "13.4"),
        ("cublas.matmul.fp8_tensor", "sm_89", "cublas", "12.1.0", "12.1.3"),
        ("cublas.matmul.fp8_row", "sm_90", "cublas", "12.8.4", "12.9"),
        ("cublas.matmul.nvfp4", "sm_120", "cublas", "12.6", "12.8"),
        ("torch.scaled_mm.fp8_1x128", "sm_90", "cublas", "12.8.4", "12.9"),
        ("torch.scaled_mm.fp8_128x128", "sm_90", "cuda", "12.8", "12.9"),
        ("torch.scaled_mm.nvfp4", "sm_100", "cuda", "12.6", "12.8"),
        ("torch.scaled_mm.fp8_row", "gfx950", "rocm", "7.0.51831-a3e329ad8", "7.1"),
        ("torch.scaled_mm.fp8_tensor", "gfx950", "rocm", "6.4", "6.5"),
        ("torch.scaled_mm.fp8_tensor", "gfx1200", "rocm", "6.3", "6.5"),
        ("torch.scaled_mm.mxfp4", "gfx950", "rocm", "6.5", "7.0"),
        ("torch.scaled_mm.mxfp8", "gfx1250", "rocm", "7.2", "7.14"),
        ("torch.scaled_mm.mxfp4", "gfx1250", "torch", "2.13.0+rocm7.14", "2.14"),
        ("torch.grouped_mm_cublaslt.bf16", "sm_90", "torch", "2.9.1", "2.14"),
        ("torch.grouped_mm_cublaslt.fp16", "sm_100", "cuda", "13.0", "13.3"),
    ],
)
def test_version_gates(feature, arch, library, too_old, needed):
    refusal = ask(feature, arch, **{library: too_old})
    assert not refusal and all(word in refusal.reason for word in (arch, too_old, needed))
    assert ask(feature, arch, **{library: needed}) and ask(feature, arch, **{library: "100.0"})


def test_a_refusal_names_all_that_would_help():
    both = ask("torch.grouped_mm_cublaslt.bf16", "sm_90", torch="2.11.0", cuda="13.0").reason
    assert "CUDA 13.3 or later" in both and "torch 2.14 or later" in both
    assert "runs on sm_100, sm_103, gfx950" in ask("torch.scaled_mm.mxfp4", "sm_120").reason
    assert "takes nvfp4, mxfp4, mxfp8" in ask("torch.scaled_mm.mxfp6_e2m3", "sm_100").reason


def test_architectures_match_exactly():
    assert ask("torch.scaled_mm.fp8_row", "gfx942:sramecc+:xnack-", rocm="7.0")
    assert not ask("torch.scaled_mm.fp8_row", "gfx950:sramecc+:xnack-", rocm="7.0")
    for arch in ("gfx95", "gfx9500", "gfx120", "sm_10", "sm_1000", "sm_900"):
        assert not any(ask(feature, arch) for feature in FEATURES)


def test_the_mslk_build_option_counts():
    refusal = ask("torch.scaled_mm.mxfp4", "sm_100", mslk=False)
    assert not refusal and "USE_MSLK" in refusal.reason
    assert not ask("torch.scaled_grouped_mm.fp8_row", "gfx942", mslk=False)
    assert ask("torch.scaled_grouped_mm.mxfp8", "sm_100", mslk=True)
    assert ask("torch.scaled_mm.mxfp4", "gfx950", mslk=False)


def test_versions_move_what_is_confirmed():
    def confirmed(feature, arch, library, *versions):
        return [ask(feature, arch, **{library: each}).confirmed for each in versions]

    assert confirmed("torch.scaled_mm.fp8_row", "cpu", "torch", "2.11", "2.13") == [False, True]
    assert confirmed("torch.scaled_mm.mxfp4", "gfx950", "rocm", "7.2", "7.13") == [True, False]
    assert confirmed("torch.scaled_mm.mxfp8", "gfx950", "rocm", "7.13", "7.14") == [True, False]
    old = ("2.9.1", "2.10.0+cu130", "2.10.0.dev20251014", "2.8.0a0+abc.nv25.06", "2.0.0.nv23.05")
    assert not any(confirmed("torch.scaled_mm.nvfp4", "sm_100", "torch", *old))


def test_torchs_grouped_product_says_whether_it_loops():
    assert "fused" in ask("torch.grouped_mm.bf16", "sm_103").reason
    assert "loop" in ask("torch.grouped_mm.bf16", "sm_120").reason
    assert "loop" in ask("torch.grouped_mm.fp16", "sm_90").reason


@pytest.mark.parametrize(
    ("call", "nearest"),
    [
        (lambda: ng.supports("torch.scaled_mm.nvpf4"), "'torch.scaled_mm.nvfp4'"),
        (lambda: ng.supports("cublas.group.bf16"), "'cublas.grouped.bf16'"),
        (lambda: ng.supports("nvfp4"), "'torch.scaled_mm.nvfp4'"),
        (lambda: ng.quantize(torch.ones(32), "nv_fp4"), "'nvfp4'"),
        (lambda: ng.Epilogue(activation="SiLU"), "'silu'"),
    ],
)
def test_unknown_names_get_near_matches(call, nearest):
    with pytest.raises(ValueError, match=f"expected .*Did you mean {nearest}"):
        call()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"feature is 'zzz'; expected a path .*cublas\.grouped$"):
        ng.supports("zzz")
    with pytest.raises(TypeError, match="feature is a NoneType"):
        ng.supports(None)
    with pytest.raises(TypeError, match="target is a str; expected a Target"):
        ng.supports("cublas.grouped.bf16", "sm_90")


@pytest.mark.parametrize("arch", ARCHS)
def test_whatever_is_refused_still_has_a_plan(arch):
    target = ng.Target(arch, cuda="12.6", cublas="12.6", rocm="6.4", mslk=False)
    groups = ng.Groups.from_sizes(torch.empty(4, dtype=torch.int32, device="meta"))
    refused = [feature for feature in FEATURES if not ng.supports(feature, target)]
    assert refused
    for name, grouped in {(each.rpartition(".")[2], "grouped" in each) for each in refused}:
        shapes = (1024, 512), (4, 512, 512) if grouped else (512, 512)
        plain = torch_probes.PLAIN.get(name)
        a, b = [torch.empty(shape, dtype=plain, device="meta") for shape in shapes]
        operands = (a, b) if plain else (ng.quantize(a, name), ng.quantize(b, name))
        plan = ng.explain(*operands, groups if grouped else None, target=target)
        assert plan.kernel not in plan.rejected and all(plan.rejected.values())


def test_cublas_is_the_copy_that_torch_is_linked_to(tmp_path, monkeypatch):
    def library(name, source, *flags):
        command = [
            *toolchain.c_compiler(),
            "-shared",
            "-fPIC",
            "-x",
            "c",
            "-",
            "-x",
            "none",
            *flags,
        ]
        subprocess.run([*command, "-o", tmp_path / name], input=source.encode(), check=True)
        return str(tmp_path / name)

    getter = "unsigned long cublasLtGetVersion(void)"
    ctypes.CDLL(library("libcublasLt.so.13", getter + "{ return 130100; }"))
    linked = library("linked.so", getter + "{ return 130501; }")
    caller = getter + "; int use(void) { return cublasLtGetVersion(); }"
    monkeypatch.setattr(torch._C, "__file__", library("extension.so", caller, linked))
    assert torch_build.cublas_version() == "13.5.1"
    monkeypatch.setattr(torch._C, "__file__", library("cpu_only.so", "int unrelated;"))
    assert torch_build.cublas_version() is None

    (tmp_path / "lib").mkdir()
    library("lib/cublasLt64_12.dll", getter + "{ return 120901; }")
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert torch_build.cublas_version() == "12.9.1"


@pytest.fixture
def only_card(monkeypatch):
    def install(**properties):
        card = SimpleNamespace(multi_processor_count=100, **properties)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr(hardware, "_read", hardware._read.__wrapped__)

    return install


def test_the_default_target_is_read_from_the_machine(only_card, monkeypatch):
    only_card(major=9, minor=0)
    monkeypatch.setattr(torch_build, "cublas_version", lambda: "13.1.0")
    assert ng.supports("cublas.grouped.fp8_tensor").reason == (
        "cublas.grouped.fp8_tensor on sm_90 needs cuBLAS 13.5 or later, and this is cuBLAS 13.1.0"
    )


@pytest.mark.parametrize(
    ("hip", "rocm", "read"),
    [("7.1.25421-32f9fa6ca5", None, "7.1"), ("7.0.51831", None, "7.0"), ("7.16.1", "10.1", "10.1")],
)
def test_reading_rocm(hip, rocm, read, only_card, monkeypatch):
    only_card(gcnArchName="gfx950:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "rocm", rocm)
    assert (ng.Target.of("cuda").arch, ng.Target.of("cuda").rocm) == ("gfx950", read)
    assert bool(ng.supports("torch.scaled_mm.fp8_row")) == (read != "7.0")


@pytest.mark.parametrize(
    ("flags", "built"), [("-DUSE_MSLK -O2", True), ("-O2", False), ("USE_MSLK=OFF,", False)]
)
def test_reading_mslk(flags, built, only_card, monkeypatch):
    only_card(major=10, minor=0)
    monkeypatch.setattr(torch.__config__, "show", lambda: flags)
    assert bool(ng.supports("torch.scaled_mm.mxfp4")) == built


PROBED = [feature for feature in FEATURES if feature.rpartition(".")[0] in torch_probes.PROBES]


def test_the_table_agrees_with_torch_on_a_cpu():
    answers = {feature: ng.supports(feature, ng.Target.of("cpu")) for feature in PROBED}
    claims = {name: bool(answer) for name, answer in answers.items() if answer.confirmed}
    assert {name: torch_probes.outcome(name, "cpu")[0] == "right" for name in claims} == claims


@pytest.mark.hopper
def test_the_table_agrees_with_torch_on_hopper(tmp_path):
    answers = {feature: ng.supports(feature) for feature in PROBED}
    batches = [[feature] for feature in PROBED if answers[feature].traps]
    batches.append([feature for feature in PROBED if not answers[feature].traps])
    files = [tmp_path / f"{i}.json" for i in range(len(batches))]
    children = [
        subprocess.Popen(
            python_command(f"import torch_probes as p; p.write_outcomes({batch}, {str(file)!r})"),
            env=python_environment(),
            stdout=subprocess.DEVNULL,
        )
        for batch, file in zip(batches, files, strict=True)
    ]
    try:
        for child in children:
            child.wait(timeout=120)
    finally:
        for child in children:
            child.kill()
    seen = {name: each for file in files for name, each in json.loads(file.read_text()).items()}

    def expected(answer):
        if answer.traps:
            certain = answer.confirmed and ng.Target.of("cuda").mslk
            return ("lost",) if certain else ("lost", "refused", "wrong")
        return ("right",) if answer else ("refused",)

    assert not {name: seen[name] for name in PROBED if seen[name][0] not in expected(answers[name])}
    # Refused for the card, and not for a fault in the probe's own arguments.
    for name in ("mxfp8", "nvfp4"):
        assert "CUBLAS_STATUS_NOT_SUPPORTED" in seen[f"torch.scaled_mm.{name}"][1]
    assert "B200" in seen["torch.scaled_mm.mxfp4"][1]


@pytest.mark.gpu
def test_cublas_is_the_copy_in_this_process():
    mapped = re.findall(r"/\S*nvidia\S*libcublasLt\.so\S*", Path("/proc/self/maps").read_text())
    if not mapped:
        pytest.skip("needs a torch whose cuBLAS comes from a wheel")
    library = ctypes.CDLL(mapped[0])
    major, minor, patch = map(int, ng.Target.of("cuda").cublas.split("."))
    assert library.cublasLtGetVersion() == major * 10000 + minor * 100 + patch
    if ng.supports("cublas.grouped.bf16"):
        assert hasattr(library, "cublasLtGroupedMatrixLayoutCreate")
