"""The skips of `ng.testing`, under pytest and under unittest."""

import asyncio
import unittest

import pytest
from support import run_python

import narrowgemm as ng
from narrowgemm.testing import requires, requires_arch, skip_on, skips

pytest_plugins = ["pytester"]

NVFP4 = "torch.scaled_mm.nvfp4"


@pytest.fixture
def move_to(monkeypatch):
    def move(arch, **facts):
        monkeypatch.setattr(skips, "default_target", lambda: ng.Target(arch, **facts))

    return move


@pytest.mark.parametrize(
    ("arch", "rocm", "skipped"),
    [
        ("gfx950", "7.0.2", True),
        ("gfx950:sramecc+:xnack-", "6.10", True),
        ("gfx950", "7.1", False),
        ("gfx950", "7.10", False),
        ("gfx950", None, False),
        ("gfx942", "7.0", False),
        ("gfx95", "7.0", False),
        ("gfx9500", "7.0", False),
    ],
)
def test_a_skip_is_for_one_architecture_below_one_version(arch, rocm, skipped):
    reason = skip_on("gfx950", rocm_below="7.1", target=ng.Target(arch, rocm=rocm)).reason()
    assert reason == (f"needs ROCm 7.1 on gfx950, and this is ROCm {rocm}" if skipped else None)


def test_reasons(move_to):
    move_to("sm_120", cuda="12.8", cublas="12.8.4")
    assert skip_on("sm_90", "SM_120a", reason="hangs").reason() == "hangs: not for sm_120"
    assert "cuBLAS 12.8.4" in skip_on("sm_120", cuda_below="12.8", cublas_below="13").reason()
    assert requires_arch("sm_12", "sm_121").reason() == "needs sm_12 or sm_121, and this is sm_120"
    assert "needs CUDA 12.9" in requires_arch("sm_120", cuda="12.9").reason()
    assert requires_arch("sm_120", cuda="12.8").reason() is requires(NVFP4).reason() is None
    assert "mxfp4 does not run on sm_120" in requires(NVFP4, "torch.scaled_mm.mxfp4").reason()


def test_a_function_is_decided_each_time_it_runs(move_to):
    @requires(NVFP4)
    def plain(x):
        return x

    @requires(NVFP4)
    async def awaited(x):
        return x

    move_to("sm_100")
    assert plain(1) == asyncio.run(awaited(1)) == 1
    move_to("sm_90")
    for call in (lambda: plain(1), lambda: asyncio.run(awaited(1))):
        with pytest.raises(unittest.SkipTest, match="does not run on sm_90"):
            call()


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_unittest_classes(arch, move_to):
    steps = []

    @requires(NVFP4)
    class Base(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            steps.append(cls.__name__)

        def setUp(self):
            steps.append("setUp")

    @skip_on("sm_80")
    class Derived(Base):
        def test(self):
            steps.append("test")

    move_to(arch)
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Derived).run(result)
    Derived("test").run(result)
    assert result.wasSuccessful()
    ran = ["Derived", "setUp", "test", "setUp", "test"]
    assert (steps, len(result.skipped)) == ((ran, 0) if arch == "sm_100" else ([], 2))


@pytest.mark.parametrize(("arch", "outcome"), [("sm_90", "skipped"), ("sm_100", "passed")])
def test_pytest_skips_before_any_fixture(arch, outcome, pytester, move_to, monkeypatch):
    move_to(arch)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    header = f"""
import unittest, pytest
from narrowgemm.testing import requires
needed = requires({NVFP4!r})
@pytest.fixture(scope="module")
def card():
    assert needed.reason() is None
"""
    pytester.makepyfile(
        test_whole=header + "pytestmark = needed\ndef test(card): pass",
        test_each=header
        + """
@needed
@pytest.mark.parametrize("x", [1, 2])
def test_function(card, x): pass
@pytest.mark.parametrize("x", [pytest.param(1, marks=[needed])])
def test_parameter(card, x): pass
@needed
class TestPlain:
    def test(self, card): pass
@needed
class Case(unittest.TestCase):
    def test(self): pass
""",
    )
    result = pytester.runpytest_inprocess("-rs")
    result.assert_outcomes(**{outcome: 6})
    assert ("nvfp4 does not run on sm_90" in result.stdout.str()) == (outcome == "skipped")


def test_they_need_no_pytest_and_read_no_device_at_import():
    code = f"""
import sys, unittest, torch
sys.meta_path.insert(0, type("NoPytest", (), {{
    "find_spec": lambda name, *_: sys.exit("pytest was imported") if name == "pytest" else None
}}))
asked = []
torch.cuda.is_available = lambda: asked.append(1)
import narrowgemm as ng
class Case(unittest.TestCase):
    @ng.testing.requires({NVFP4!r})
    def test(self): pass
print(list(asked), Case("test").run().skipped[0][1])
"""
    assert run_python(code).startswith(f"[] {NVFP4} does not run on cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: requires("torch.scaled_mm.nvfp"), ValueError, f"Did you mean '{NVFP4}'"),
        (lambda: requires(NVFP4, target="sm_90"), TypeError, "target is a str"),
        (lambda: requires(NVFP4)(3), TypeError, "test is a int"),
        (lambda: skip_on(), ValueError, "archs is empty"),
        (lambda: skip_on("sm90"), ValueError, "arch is 'sm90'"),
        (lambda: skip_on("gfx950", rocm_below=(7, 1)), TypeError, "rocm is a tuple"),
        (lambda: requires_arch(["sm_90"]), TypeError, "arch is a list"),
    ],
)
def test_slips_fail_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
