"""Each member of each enum works in each family of kernels, and anything else is refused."""

import itertools
import pickle

import pytest
import torch
from support import (
    BF16,
    FP4,
    FP32,
    GENERAL,
    INTERPRETED,
    assert_same,
    integers,
    ints,
    on,
    on_each_device,
    run_python,
)

import narrowgemm as ng
from narrowgemm import enums
from narrowgemm.enums import (
    ACTIVATIONS,
    GATE_LAYOUTS,
    GroupKind,
    Layout,
    ScaleLayout,
    ScaleType,
    Scaling,
    Specials,
)
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.rules import BaseRule, rules_for
from narrowgemm.kernels.cpu import compiler as c_compiler
from narrowgemm.kernels.cpu import product as c_product
from narrowgemm.operands.call import Call, layout_of
from narrowgemm.passes.activations import activated, activation_gradient
from narrowgemm.problem import operand_spec

KERNEL_DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * INTERPRETED]
PLAIN_AND_GATED = [
    *ACTIVATIONS,
    *[
        ng.Gated(name, layout=layout, limit=2.5, up_offset=0.5)
        for name, layout in itertools.product(ACTIVATIONS, GATE_LAYOUTS)
    ],
]
each_activation = pytest.mark.parametrize(
    "activation",
    PLAIN_AND_GATED,
    ids=lambda each: each if isinstance(each, str) else f"{each.activation}-{each.layout}",
)


def exact_product(site, a, b, *groups):
    product, reference = (
        (site.grouped_gemm, ng.reference.grouped_gemm) if groups else (site.gemm, ng.reference.gemm)
    )
    assert_same(product(a, b, *groups, out_dtype=FP32), reference(a, b, *groups))


def forged(value, **fields):
    """With a member that its constructor would refuse, as if an enum had just gained it."""
    for name, member in fields.items():
        object.__setattr__(value, name, member)
    return value


def test_a_member_cannot_be_told_from_its_string():
    for member in itertools.chain(*enums.Choice.__subclasses__()):
        text = member.name
        assert member == text and hash(member) == hash(text)
        assert (str(member), repr(member), f"{member}") == (text, repr(text), text)


def test_what_users_hold_is_pickled_without_enums():
    epilogue = ng.Epilogue(activation=ng.Gated(), out_format="nvfp4", out_scale_layout="swizzled")
    result = ng.gemm(torch.ones(2, 32), torch.ones(32, 32), epilogue=epilogue)
    assert b"enums" not in pickle.dumps([epilogue, result, ng.Groups.masked(ints(1))])


@on(FP4)
@each_activation
def test_each_activation(site, activation):
    a, b = integers(BF16, 5, 64), integers("nvfp4", 48, 64)
    epilogue = ng.Epilogue(0.125, activation=activation)
    torch.testing.assert_close(
        site.gemm(a, b, epilogue=epilogue, out_dtype=FP32).cpu().double(),
        ng.reference.gemm(a, b, epilogue=epilogue),
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("device", KERNEL_DEVICES)
@each_activation
def test_each_activations_gradient_is_autograds_of_the_reference(activation, device):
    x = 2 * torch.randn(6, 40)
    exact = x.double().requires_grad_()
    y = ng.reference.gemm(exact, torch.eye(40), epilogue=ng.Epilogue(activation=activation))
    incoming = torch.randn(y.shape)
    (expected,) = torch.autograd.grad(y, exact, incoming.double())
    for fused in (False, True):
        found = activation_gradient(
            x.clone().to(device), incoming.to(device), activation, FP32, fused
        )
        torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-5, atol=1e-5)


@on_each_device
@each_activation
def test_each_activation_has_a_gradient_through_a_product(activation, device):
    a, b = torch.randn(5, 64) / 4, ng.quantize(torch.randn(48, 64), "mxfp4")
    epilogue = ng.Epilogue(activation=activation)
    exact, ours = a.double().requires_grad_(), a.to(device).requires_grad_()
    ng.reference.gemm(exact, b, epilogue=epilogue).sum().backward()
    ng.gemm(ours, b.to(device), epilogue=epilogue).sum().backward()
    torch.testing.assert_close(ours.grad.cpu().double(), exact.grad, rtol=1e-4, atol=1e-4)


@on(GENERAL)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_keeps_a_nan(site, name):
    a, b = torch.full((1, 32), torch.nan), integers("mxfp4", 16, 32)
    assert site.gemm(a, b, epilogue=ng.Epilogue(activation=name)).isnan().all()


@on(GENERAL)
@pytest.mark.parametrize("layout", Layout)
def test_each_layout(site, layout):
    a_shape, b_shape, groups = {
        Layout.dense: ((9, 64), (16, 64), []),
        Layout.m_grouped: ((9, 64), (2, 16, 64), [ng.Groups.from_sizes(ints(3, 4))]),
        Layout.k_grouped: ((9, 64), (16, 64), [ng.Groups.from_sizes(ints(20, 37), "k")]),
        Layout.masked: ((2, 9, 64), (2, 16, 64), [ng.Groups.masked(ints(3, 9))]),
    }[layout]
    a, b = integers(BF16, *a_shape), integers("mxfp4", *b_shape)
    assert layout_of(Call(a, b, groups=groups[0] if groups else None)) == layout
    exact_product(site, a, b, *groups)


@on(GENERAL)
@pytest.mark.parametrize("kind", GroupKind)
def test_each_kind_of_groups(site, kind):
    groups = ng.Groups(kind.value, ints(2, 5), total=8 if kind == GroupKind.starts else None)
    a = integers(BF16, *[2] * (kind == GroupKind.counts), 9, 64)
    exact_product(site, a, integers("nvfp4", 2, 16, 64), groups)


@on(GENERAL)
@pytest.mark.parametrize("scaling", Scaling)
def test_each_scaling(site, scaling):
    kinds = (BF16, "mxfp8", "fp8_1x128", "fp8_row")
    operands = [integers(kind, 16, 256) for kind in kinds]
    b = {operand_spec(operand).scaling: operand for operand in operands}[scaling]
    exact_product(site, integers(BF16, 5, 256), b)


@on(GENERAL)
@pytest.mark.parametrize("scale", ScaleType)
def test_each_type_of_scale(site, scale):
    b = ng.testing.integer_operand(ng.Format("e2m1", 32, scale), (16, 64))
    exact_product(site, integers(BF16, 5, 64), b)


@on(GENERAL)
@pytest.mark.parametrize("layout", ScaleLayout)
def test_each_scale_layout(site, layout):
    b = ng.testing.integer_operand("nvfp4", (40, 96), scale_layout=layout.value)
    exact_product(site, integers(BF16, 5, 96), b)


@on(GENERAL)
@pytest.mark.parametrize("specials", Specials)
def test_each_kind_of_special_codes(site, specials):
    """Row i of b holds code i, and zeros."""
    element = next(each for each in ELEMENTS.values() if each.specials == specials)
    data = torch.zeros(2**element.bits, element.row_bytes(32), dtype=torch.uint8)
    data[:, 0] = torch.arange(len(data))
    b = ng.ScaledTensor(data, torch.ones(1, 1), ng.Format(element.name, "tensor", "fp32"))
    exact_product(site, torch.ones(1, 32), b)


@pytest.mark.parametrize("base", BaseRule)
def test_each_base_rule_can_be_asked_for(base):
    formats = [ng.Format("e2m1", 32, scale) for scale in ScaleType]
    format = next(each for each in formats if base in rules_for(each))
    x = torch.tensor([[4.0, -2.0, 1.0, 0.0]])
    found = ng.quantize(x, format, scale_rule=base.value).dequantize()
    torch.testing.assert_close(found, x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("field", ["activation", "layout"])
def test_the_reference_and_the_plain_passes_refuse_a_new_member(field):
    x, gated = torch.ones(2, 4), forged(ng.Gated(), **{field: "new"})
    refusals = (KeyError, ValueError, NotImplementedError)
    with pytest.raises(refusals, match="'new'"):
        ng.reference.gemm(x, x, epilogue=ng.Epilogue(activation=gated))
    with pytest.raises(refusals, match="'new'"):
        activated(x, gated)
    with pytest.raises(refusals, match="'new'"):
        activation_gradient(x, x[:, :2], gated, FP32, fused=False)


def test_the_codecs_refuse_a_new_type_of_scale():
    operand = integers("mxfp4", 2, 32)
    forged(operand, format=forged(ng.Format("e2m1", 32, "e8m0"), scale="new"))
    with pytest.raises(ValueError, match="'new'"):
        ng.reference.dequantize(operand)
    with pytest.raises(NotImplementedError, match="'new'"):
        operand.dequantize()
    with pytest.raises(NotImplementedError, match="'new'"):
        ng.quantize(torch.ones(32), operand.format)


@pytest.mark.parametrize("fields", [{"kind": "lengths"}, {"axis": "n"}], ids=str)
def test_groups_refuse_a_new_member(fields):
    with pytest.raises(ValueError, match="expected one of"):
        ng.Groups(**{"kind": "sizes", "values": ints(1)} | fields)


def test_the_triton_product_does_not_build_with_a_new_member():
    pytest.importorskip("triton")
    refusals = run_python("import offline_triton; offline_triton.build_with_new_members()")
    assert refusals.splitlines() == [
        "activate lacks an activation",
        "the epilogue lacks a gate layout",
        "the scheduler lacks a layout",
        "the scheduler lacks a kind of groups",
        "decode_scale lacks a type of scale",
    ]


@pytest.mark.parametrize(
    ("macro", "message"),
    [("BITS=5", "lacks a width of element"), ("SPECIALS=9", "lacks a kind of special codes")],
)
def test_the_c_kernel_does_not_build_with_a_new_member(macro, message):
    if not ng.Target.of("cpu").avx2:
        pytest.skip("needs AVX2")
    options = c_product.compiler_options(operand_spec(integers("mxfp8", 2, 32)), avx2=True)
    with pytest.raises(ng.CompileError, match=message):
        c_compiler.load((*options, f"-U{macro.partition('=')[0]}", f"-D{macro}"))
