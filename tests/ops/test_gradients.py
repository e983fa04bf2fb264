"""The gradients of the products, against float64 autograd through the reference."""

import dataclasses
import weakref

import pytest
import torch
import torch.utils._pytree as pytree
from support import (
    BF16,
    CPU,
    DEVICES,
    E4M3,
    EAGER,
    FP16,
    FP32,
    INTERPRETED,
    NAMES,
    TRITON,
    UNNAMED,
    assert_same,
    gaussian,
    integers,
    ints,
    on,
    on_each_device,
    replaced,
)
from torch.autograd import forward_ad

import narrowgemm as ng
from narrowgemm.enums import ACTIVATIONS
from narrowgemm.passes import pieces
from narrowgemm.passes.activations import activation_gradient

GPT_OSS = ng.Gated("silu", layout="interleaved", alpha=1.702, limit=1.5, up_offset=1.0)
each_activation = pytest.mark.parametrize(
    "activation",
    [*ACTIVATIONS, ng.Gated(), ng.Gated("relu", limit=1.0), GPT_OSS],
    ids=str,
)
# Norm-wise. A 16-bit gradient is rounded at most three times: after the activation, the product,
# and the sum over a gather.
TOLERANCE = {FP32: 2e-5, BF16: 2.0**-8, FP16: 2.0**-11}
LAYOUTS = {
    "dense": ((2, 5, 40), (24, 40), None),
    "vector": ((40,), (24, 40), None),
    "batched": ((3, 7, 40), (3, 24, 40), None),
    "m_grouped": ((19, 40), (3, 24, 40), ng.Groups.from_starts(ints(2, 9, 9), 17)),
    "masked": ((3, 7, 40), (3, 24, 40), ng.Groups.masked(ints(7, 0, 3))),
    "k_grouped": ((7, 40), (24, 40), ng.Groups.from_starts(ints(3, 20, 20), 37, "k")),
}


def product(module, a, b, groups=None, *, bias=None, gather=None, backend=None, **epilogue):
    options = {"bias": bias, "epilogue": ng.Epilogue(**epilogue)}
    options |= {"backend": backend} if module is ng else {}
    if groups is None and not isinstance(a, list):
        return module.gemm(a, b, **options)
    return module.grouped_gemm(a, b, groups, gather=gather, **options)


def gradients(function, inputs, incoming):
    """Of every plain floating-point tensor among the inputs."""
    inputs = pytree.tree_map(
        lambda x: x.detach().requires_grad_() if is_wide(x) else x, inputs, is_leaf=is_packed
    )
    leaves = [x for x in pytree.tree_leaves(inputs, is_leaf=is_packed) if is_wide(x)]
    return torch.autograd.grad(function(**inputs), leaves, incoming, materialize_grads=True)


def is_packed(value):
    return isinstance(value, ng.ScaledTensor)


def is_wide(value):
    return isinstance(value, torch.Tensor) and value.dtype in (BF16, FP16, FP32, torch.float64)


def assert_gradients_match(inputs, device="cpu", backend=None, function=product, dtype=FP32):
    """The reference takes float64 operands, and the rest in fp32, whose rounding is negligible."""

    def widened(name, x):
        return x if not is_wide(x) else x.double() if name in ("a", "b") else x.float()

    def truth(**given):
        return product(ng.reference, **given)

    exact = {
        name: pytree.tree_map(lambda x, name=name: widened(name, x), value, is_leaf=is_packed)
        for name, value in inputs.items()
    }
    incoming = pytree.tree_map(lambda y: torch.randn(y.shape).to(dtype), truth(**exact))
    expected = gradients(truth, exact, pytree.tree_map(torch.Tensor.double, incoming))
    inputs, incoming = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(device), (inputs, incoming)
    )
    found = gradients(lambda **given: function(ng, backend=backend, **given), inputs, incoming)
    for actual, wanted in zip(found, expected, strict=True):
        miss = (actual.cpu().double() - wanted).norm()
        assert miss <= TOLERANCE[dtype] * wanted.norm()


def everything(layout, dtype=FP32, activation=None):
    a_shape, b_shape, groups = LAYOUTS[layout]
    a, b = gaussian(dtype, *a_shape), gaussian(dtype, *b_shape) / 4
    each = () if layout in ("dense", "vector") else (3,)
    return {
        "a": a,
        "b": b,
        "groups": groups,
        "bias": torch.randn(*each, 24),
        "c": torch.randn(product(ng, a, b, groups).shape),
        "alpha": torch.rand(each) + 0.5,
        "beta": torch.randn(each),
        "activation": activation,
    }


@on([CPU[0], *EAGER, *TRITON])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_input_of_every_layout(site, layout):
    assert_gradients_match(everything(layout), site.device, site.kernel)


@on_each_device
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@each_activation
def test_activations(activation, dtype, device):
    for layout in ("dense", "m_grouped", "masked"):
        assert_gradients_match(everything(layout, dtype, activation), device, dtype=dtype)


@pytest.mark.sanitized
@pytest.mark.parametrize("device", DEVICES[0 if INTERPRETED else 1 :])
@each_activation
def test_the_activations_kernel_agrees_with_plain_pytorch(activation, device):
    incoming = gaussian(BF16, 2, 2, 520)
    inputs = 3 * torch.randn(2, 2, 1040 if isinstance(activation, ng.Gated) else 520)
    inputs[0, 0, :4] = torch.tensor([0, 1.5, -50, 50])
    found = activation_gradient(inputs.to(device), incoming.to(device), activation, FP32, True)
    torch.testing.assert_close(found.cpu(), activation_gradient(inputs, incoming, activation, FP32))


@pytest.mark.parametrize("layout", ["batched", "m_grouped", "masked", "k_grouped"])
def test_addends_that_all_groups_share(layout):
    shared = {"bias": torch.randn(24), "alpha": torch.rand(1), "beta": torch.randn(())}
    assert_gradients_match(everything(layout) | shared)
    assert_gradients_match(everything(layout) | {"alpha": 0.5, "beta": -2.0})


@on_each_device
@pytest.mark.parametrize("kind", [FP32, "nvfp4", E4M3], ids=str)
def test_gather_repeats_skips_and_leaves_the_range(kind, device):
    inputs = everything("m_grouped") | {"a": gaussian(kind, 6, 40)}
    gather = torch.tensor([0, 1, -1, 4, 4, 9, 2, 0, 4, 1] * 2)[:19]
    assert_gradients_match(inputs | {"gather": gather}, device)


def test_lists():
    shapes = [(3, 8, 32), (0, 4, 16), (5, 6, 48)]
    inputs = {
        "a": [gaussian(FP32, m, k) for m, _, k in shapes],
        "b": [gaussian("mxfp4" if m == 3 else FP32, n, k) for m, n, k in shapes],
        "bias": [torch.randn(n) for _, n, _ in shapes],
        "c": [torch.randn(m, n) for m, n, _ in shapes],
    }
    assert_gradients_match(inputs | {"alpha": torch.rand(3), "beta": 2.0, "activation": "silu"})


@on_each_device
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("format", [*NAMES, *UNNAMED], ids=str)
def test_a_packed_weight_passes_gradients_through_its_exact_values(
    format, dtype, device, monkeypatch
):
    """Requantising the transpose would miss by per cents. Here each piece is one block."""
    monkeypatch.setattr(pieces, "PIECE_VALUES", {"other": 1})
    for shape, groups in (((24, 300), None), ((3, 24, 300), LAYOUTS["m_grouped"][2])):
        inputs = {"a": gaussian(dtype, 19, 300), "b": gaussian(format, *shape), "groups": groups}
        assert_gradients_match(inputs | {"alpha": 0.5}, device, dtype=dtype)


@on_each_device
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row", "fp8_tensor"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_either_operand_may_be_the_packed_one(layout, format, device, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_VALUES", {"other": 1})
    *shapes, groups = LAYOUTS[layout]
    if layout == "k_grouped":
        groups = dataclasses.replace(groups, total=150)
    for kinds in ((format, BF16), (BF16, format)):
        a, b = [gaussian(kind, *shape[:-1], 160) for kind, shape in zip(kinds, shapes, strict=True)]
        assert_gradients_match({"a": a, "b": b, "groups": groups}, device, dtype=BF16)


def test_swizzled_scales_and_a_global_scale_for_each_row():
    b = ng.cat([ng.quantize(size * torch.randn(8, 64), "nvfp4") for size in (1, 0.3, 7)])
    inputs = {"a": gaussian(BF16, 9, 64), "b": b.with_scale_layout("swizzled")}
    assert_gradients_match(inputs, dtype=BF16)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row", "fp8_128x128"])
def test_a_16_bit_gradient_is_the_exact_one_rounded(format):
    """Rounding the weight to bf16 first would change about half of these."""
    a, b = gaussian(BF16, 64, 128), gaussian(format, 96, 128)
    incoming = gaussian(BF16, 64, 96)
    (found,) = gradients(ng.gemm, {"a": a, "b": b}, incoming)
    exact = incoming.double() @ ng.reference.dequantize(b)
    assert (found != exact.to(BF16)).float().mean() < 0.01


@pytest.mark.parametrize("format", ["fp8_row", "fp8_128x128"])
def test_terms_in_bf16_add_up_to_each_exact_value(format):
    b = gaussian(format, 40, 128)
    (piece,) = pieces.plain_pieces(b, BF16, False)
    assert_same(sum(term.double() for term in (piece.values, *piece.remainders)), b.dequantize())


def test_a_16_bit_result_of_fp32_tokens_gives_them_an_fp32_gradient():
    a, b, incoming = gaussian(FP32, 9, 64), gaussian("fp8_row", 32, 64), gaussian(BF16, 9, 32)
    (found,) = gradients(ng.gemm, {"a": a, "b": b, "out_dtype": BF16}, incoming)
    exact = incoming.double() @ ng.reference.dequantize(b)
    assert (found - exact).norm() <= TOLERANCE[FP32] * exact.norm()


def test_a_frozen_layer_keeps_only_its_packed_weight():
    b, saved = gaussian("nvfp4", 32, 64), []
    hidden = 2 * gaussian(BF16, 9, 64).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = ng.gemm(hidden, b, bias=torch.ones(32, requires_grad=True))
    alive = weakref.ref(hidden)
    del hidden
    assert sum(x.nbytes for x in saved) == b.nbytes and alive() is None
    result.sum().backward()


def test_a_packed_weight_is_widened_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_VALUES", {"other": 64 * 256})
    sizes = [x.values.numel() for x in pieces.plain_pieces(gaussian("nvfp4", 64, 600), BF16, False)]
    assert sizes == [64 * 256, 64 * 256, 64 * 88]


@on_each_device
def test_experts_without_tokens_get_exactly_zero(device):
    a = torch.ones(96, 64, dtype=BF16, device=device)
    b = torch.ones(4, 32, 64, dtype=BF16, device=device)
    inputs = {"a": a, "b": b, "groups": ng.Groups.from_sizes(ints(32, 0, 64, 0).to(device))}
    torch.full_like(b, torch.nan)  # dirties the allocator
    _, of_b, of_bias = gradients(
        ng.grouped_gemm, inputs | {"bias": b[..., 0]}, torch.ones_like(a[:, :32])
    )
    expected = torch.tensor([32, 0, 64, 0])
    assert_same(of_b, expected[:, None, None].expand(b.shape))
    assert_same(of_bias, expected[:, None].expand(4, 32))


@on_each_device
@pytest.mark.parametrize(
    ("m", "n", "k", "count"), [(0, 8, 32, 2), (5, 0, 32, 2), (5, 8, 0, 2), (5, 8, 32, 0)]
)
def test_empty_axes(m, n, k, count, device):
    sizes = torch.full((count,), 2)
    for kind in (FP32, "nvfp4"):
        for a_shape, b_shape, groups in [
            ((count, m, k), (n, k), None),
            ((m, k), (count, n, k), ng.Groups.from_sizes(sizes)),
            ((count, m, k), (count, n, k), ng.Groups.masked(sizes)),
            ((m, k), (n, k), ng.Groups.from_sizes(sizes, "k")),
        ]:
            inputs = {"a": gaussian(FP32, *a_shape), "b": gaussian(kind, *b_shape)}
            inputs |= {"groups": groups, "bias": torch.randn(n)}
            found = gradients(
                lambda **given: product(ng, **given).sum(),
                pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs),
                None,
            )
            truth = product(ng.reference, **inputs)
            assert not found[0].any() and found[0].shape == a_shape
            torch.testing.assert_close(
                found[-1].cpu().double() @ inputs["bias"].double(), truth.sum()
            )


@on([CPU[0], *TRITON])
@pytest.mark.parametrize("layout", ["m_grouped", "masked"])
def test_nan_in_spare_rows_reaches_no_gradient(site, layout):
    inputs = everything(layout, activation=ng.Gated())
    spare = (product(ng, inputs["a"], inputs["b"], inputs["groups"]) == 0).all(-1, keepdim=True)
    incoming = torch.randn(*spare.shape[:-1], 12)

    def with_spare_rows(value):
        filled = {name: inputs[name].masked_fill(spare, value) for name in ("a", "c")}
        return gradients(
            lambda **given: product(ng, backend=site.kernel, **given),
            site.put(inputs | filled),
            site.put(incoming.masked_fill(spare, value)),
        )

    for poisoned, clean in zip(with_spare_rows(torch.nan), with_spare_rows(0), strict=True):
        assert torch.equal(poisoned, clean)


def test_one_tensor_as_both_operands_and_a_result_written_to_out():
    a = integers(FP32, 6, 32).requires_grad_()
    out = torch.zeros(6, 6)
    ng.gemm(a, a, out=out, epilogue=ng.Epilogue(beta=1.0, c=out)).sum().backward()
    assert_same(a.grad, 2 * a.detach().sum(0).expand(6, 32))


def test_an_unread_c_gets_no_gradient():
    a, c = gaussian(FP32, 3, 32).requires_grad_(), torch.ones(3, 3, requires_grad=True)
    ng.gemm(a, a, epilogue=ng.Epilogue(c=c)).sum().backward()
    assert c.grad is None


@on_each_device
@pytest.mark.parametrize("layout", ["dense", "m_grouped", "masked", "k_grouped"])
def test_compiled_gradients(layout, device):
    torch.compiler.reset()
    inputs = everything(layout, activation=GPT_OSS)
    if layout == "m_grouped":
        inputs |= {"b": gaussian("nvfp4", 3, 24, 40), "gather": torch.randint(19, (19,))}
    compiled = torch.compile(
        product, fullgraph=True, dynamic=layout == "m_grouped", backend="aot_eager"
    )
    assert_gradients_match(inputs, device, function=compiled)


def test_what_has_no_gradient_says_so():
    a, b = gaussian(FP32, 3, 64).requires_grad_(), gaussian("fp8_row", 8, 64)
    with pytest.raises(ng.UnsupportedError, match="out_format has no gradient"):
        ng.gemm(a, b, epilogue=ng.Epilogue(out_format="mxfp8"))
    with forward_ad.dual_level(), pytest.raises(ng.UnsupportedError, match="forward mode"):
        ng.gemm(forward_ad.make_dual(a.detach(), a.detach()), b)
    (first,) = torch.autograd.grad(ng.gemm(a, a).square().sum(), a, create_graph=True)
    for result in (
        ng.gemm(a, replaced(b, scale=b.scale.clone().requires_grad_())),
        ng.gemm(a.detach().to(E4M3).requires_grad_(), b),
        ng.gemm(a, b, out_dtype=E4M3),
        first,
    ):
        with pytest.raises(ng.UnsupportedError, match="no gradient"):
            result.float().sum().backward(retain_graph=True)
