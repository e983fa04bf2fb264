"""`patch_torch`, and the pytest option."""

import pytest
import torch
import torch.nn.functional as F
from compat_support import (
    case,
    operands,
    to,
    v1,
    v2,
)
from support import BF16, FP32, assert_same, on_each_device, run_python
from torch.nn.functional import scaled_grouped_mm, scaled_mm

import narrowgemm as ng

OURS = [ng.compat.scaled_mm, ng.compat.scaled_grouped_mm]
OURS += [ng.compat.functional.scaled_mm, ng.compat.functional.scaled_grouped_mm]


def in_place():
    inner = [torch._scaled_mm_v2, torch._scaled_grouped_mm_v2]
    return [torch._scaled_mm, torch._scaled_grouped_mm, F.scaled_mm, F.scaled_grouped_mm, *inner]


def test_patches_nest_and_end_even_on_an_exception():
    originals = in_place()
    with pytest.raises(KeyError), ng.compat.patch_torch():
        with ng.compat.patch_torch():
            assert in_place()[:4] == OURS
        assert in_place()[:4] == OURS
        raise KeyError
    assert in_place() == originals


def test_patches_may_end_in_the_order_that_they_began_as_on_two_threads():
    originals, first, second = in_place(), ng.compat.patch_torch(), ng.compat.patch_torch()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert in_place()[:4] == OURS
    assert in_place() == originals


@on_each_device
def test_blackwell_code_runs_unchanged_even_through_names_imported_earlier(device):
    a, b, expected = operands(("nvfp4", "nvfp4"))
    each = case("2x3", ("mxfp8", "mxfp8"), spare=32)
    with ng.compat.patch_torch():
        assert_same(torch._scaled_mm(**to(device, v1(a, b)), out_dtype=FP32), expected)
        result = torch._scaled_grouped_mm(**to(device, each.v1()), out_dtype=FP32)
        assert_same(result, each.expected())
        for dense, grouped in ((F.scaled_mm, F.scaled_grouped_mm), (scaled_mm, scaled_grouped_mm)):
            assert_same(dense(**to(device, v2(a, b)), output_dtype=FP32), expected)
            assert_same(grouped(**to(device, each.v2()), output_dtype=FP32), each.expected())


@pytest.mark.hopper
@pytest.mark.parametrize("kinds", [("tensor", "tensor"), ("1x128", "128x128")], ids="-".join)
def test_products_that_go_back_to_torch_do_not_meet_the_patch(kinds):
    a, b, expected = operands(kinds, 512, 256, 640)
    with ng.compat.patch_torch():
        assert_same(torch._scaled_mm(**to("cuda", v1(a, b)), out_dtype=BF16), expected.to(BF16))


def run_pytest(folder, test, options, afterwards, **variables):
    (folder / "test_theirs.py").write_text(test)
    arguments = [str(folder), "-p", "pytest_narrowgemm", "-p", "no:cacheprovider", *options]
    code = f"import pytest\nassert pytest.main({arguments!r}) == 0\n{afterwards}"
    return run_python(code, **variables)


THEIR_TEST = """
import torch._inductor.kernel.mm
from torch import _scaled_mm

def test_mxfp8():
    ones = torch.ones(128, 128).to(torch.float8_e4m3fn)
    twos = torch.full((512,), 2.0).to(torch.float8_e8m0fnu)
    assert (_scaled_mm(ones, ones.T, twos, twos, out_dtype=torch.bfloat16) == 512).all()
"""
TORCH_IS_ITSELF_AGAIN = """
import torch
from torch._inductor.select_algorithm import extern_kernels
assert torch._scaled_mm is torch._C._VariableFunctions._scaled_mm is extern_kernels._scaled_mm
assert torch._scaled_mm in torch._dynamo.trace_rules.get_torch_obj_rule_map()
"""


def test_the_option_patches_a_whole_run_uninstalled_and_leaves_no_trace(tmp_path):
    output = run_pytest(
        tmp_path,
        THEIR_TEST,
        ["--narrowgemm-patch"],
        TORCH_IS_ITSELF_AGAIN,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert "narrowgemm: in the place of" in output and "1 passed" in output


def test_without_the_option_the_plugin_imports_neither_torch_nor_the_package(tmp_path):
    test = "import sys\ndef test_light():\n    assert 'pytest_narrowgemm' in sys.modules\n"
    unloaded = "import sys\nassert not {'torch', 'narrowgemm'} & set(sys.modules)"
    assert "1 passed" in run_pytest(tmp_path, test, [], unloaded)
