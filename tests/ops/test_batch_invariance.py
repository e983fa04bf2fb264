"""`batch_invariant=True` on a CPU and in plain PyTorch, and what it refuses anywhere."""

import pytest
import torch
from invariance_support import assert_invariant, bits, differing_batches, mixture, tokens
from support import BF16, CPU, EAGER, FP16, FP32, gaussian, ints, offset_copy, on
from torch.utils.flop_counter import FlopCounterMode

import narrowgemm as ng
from narrowgemm.enums import ACTIVATIONS

SITES = [*CPU, *EAGER]
# Each side of the limits of the C kernels' loops, tiles and blocks.
SIZES = (1, 1, 2, 3, 4, 5, 7, 12, 13, 32, 33, 49, 66)
M = 70


@on(SITES)
@pytest.mark.parametrize(
    ("kind", "k"), [("nvfp4", 2112), ("fp8_128x128", 1100), ("mxfp6_e3m2", 70), (BF16, 1025)]
)
def test_a_token_has_the_same_bits_in_any_batch(site, kind, k):
    x, weight, bias = tokens(M, k, FP32), gaussian(kind, 53, k), torch.randn(53)
    assert_invariant(lambda at: site.gemm(x[at], weight, bias=bias, batch_invariant=True), M, SIZES)
    y = site.gemm(x, weight, bias=bias, batch_invariant=True)
    ng.testing.assert_gemm_close(y.cpu(), x, weight, bias=bias)


def test_the_default_is_not_invariant():
    """Or the tests here could not fail."""
    x, weight = tokens(M, 2112, FP32), gaussian("nvfp4", 53, 2112)
    assert {1, 4} <= {*differing_batches(lambda at: ng.gemm(x[at], weight), M, SIZES)}


@on(EAGER)
def test_float64_sums_have_one_order_too(site):
    """Large terms cancel, so that the order shows even after the sum is rounded to fp32."""
    large, weight = tokens(M, 256, FP32) * 2.0**45, torch.randn(53, 256)
    x, weight = torch.cat([large, tokens(M, 256, FP32), -large], 1), weight.repeat(1, 3)
    assert_invariant(lambda at: site.gemm(x[at], weight, batch_invariant=True), M, SIZES)


@on(SITES)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_strides_alignment_and_leading_axes_change_nothing(site, dtype):
    x, weight = tokens(12, 192, dtype), gaussian("nvfp4", 53, 192)
    expected = bits(site.gemm(x, weight, batch_invariant=True))
    for view in (offset_copy(x), x.T.contiguous().T, x.repeat(1, 2)[:, :192], x.view(3, 4, 192)):
        y = site.gemm(view, weight, batch_invariant=True)
        assert torch.equal(bits(y.view(12, 53)), expected)
    assert torch.equal(bits(site.gemm(x[5], weight, batch_invariant=True)), expected[5])


@on([CPU[0], EAGER[0]])
@pytest.mark.parametrize(
    "activation",
    [*ACTIVATIONS, ng.Gated(), ng.Gated("silu", layout="interleaved", alpha=1.702, limit=7.0)],
    ids=str,
)
def test_an_activation_has_no_scalar_tail(site, activation):
    x, weight, c = tokens(M, 64, FP32), gaussian("nvfp4", 54, 64), torch.randn(M, 54)

    def run(at):
        epilogue = ng.Epilogue(0.3, beta=0.7, c=c[at], activation=activation)
        return site.gemm(x[at], weight, epilogue=epilogue, batch_invariant=True)

    assert_invariant(run, M, SIZES)
    epilogue = ng.Epilogue(0.3, beta=0.7, c=c, activation=activation)
    expected = ng.reference.gemm(x, weight, epilogue=epilogue).float()
    torch.testing.assert_close(run(torch.arange(M)), expected, rtol=1e-4, atol=1e-4)


@on([CPU[0], EAGER[0]])
def test_the_number_of_threads_changes_nothing(site):
    x, weight = tokens(301, 64, FP32), gaussian("nvfp4", 331, 64)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            epilogue = ng.Epilogue(activation="silu")
            results.append(bits(site.gemm(x, weight, epilogue=epilogue, batch_invariant=True)))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@on(SITES)
def test_a_group_is_multiplied_alike_whatever_its_size(site):
    """Past 512 rows, the C kernels take one group at a time."""
    m, owners = 520, torch.randint(3, (520,))
    x, weight, bias = tokens(m, 96, FP32), gaussian("nvfp4", 3, 22, 96), torch.randn(3, 22)
    options = {"bias": bias, "epilogue": ng.Epilogue(activation="gelu"), "batch_invariant": True}

    def run(at):
        order = owners[at].argsort()
        groups = ng.Groups.from_sizes(owners[at].bincount(minlength=3))
        return site.grouped_gemm(x, weight, groups, gather=at[order], **options)[order.argsort()]

    assert_invariant(run, m, (1, 5, 40))
    whole, first = bits(run(torch.arange(m))), [(owners == i).nonzero()[:4, 0] for i in range(3)]
    stacked = torch.stack([x[at] for at in first])
    masked = site.grouped_gemm(stacked, weight, ng.Groups.masked(ints(4, 1, 3)), **options)
    options["bias"] = list(bias)
    lists = site.grouped_gemm(list(stacked), [weight[i] for i in range(3)], **options)
    for i, count in enumerate((4, 1, 3)):
        assert torch.equal(bits(masked[i, :count]), whole[first[i][:count]])
        assert torch.equal(bits(lists[i]), whole[first[i]])


@on([CPU[0], *EAGER])
@pytest.mark.parametrize("input_format", [None, "mxfp8", "fp8_1x128", "fp8_row"])
def test_moe(site, input_format):
    x, (gate_up, down, ids, weights) = tokens(M, 160, FP32), mixture("nvfp4", 4, 160, 45, M)
    options = {"input_format": input_format, "batch_invariant": True}
    assert_invariant(
        lambda at: site.moe(x[at], gate_up, down, ids[at], weights[at], **options), M, (1, 3, 33)
    )


@pytest.mark.parametrize(("format", "scale"), [("mxfp8", None), ("fp8_row", None), ("nvfp4", 0.1)])
def test_a_quantised_result(format, scale):
    x, weight = tokens(M, 64), gaussian("nvfp4", 64, 64)
    epilogue = ng.Epilogue(out_format=format, out_global_scale=scale)
    assert_invariant(
        lambda at: ng.gemm(x[at], weight, epilogue=epilogue, batch_invariant=True), M, SIZES
    )


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("nvfp4", "its global scale is taken over the whole batch"),
        ("fp8_tensor", "its one scale is taken over the whole batch"),
        ("fp8_128x128", "each of its blocks spans 128 tokens"),
    ],
)
def test_a_scale_that_tokens_share_is_refused(format, cause):
    x, (gate_up, down, ids, weights) = tokens(4, 64), mixture("nvfp4", 2, 64, 32, 4)
    message = f" is {format}, which cannot be batch-invariant, since {cause}; expected .*'mxfp8'"
    for function in (ng.gemm, ng.explain):
        with pytest.raises(ValueError, match=f"out_format{message}"):
            function(x, gate_up[0], epilogue=ng.Epilogue(out_format=format), batch_invariant=True)
    a = ng.quantize(x, format)
    epilogue = ng.Epilogue(out_format=format)
    results = [ng.gemm(x, gate_up[0], epilogue=epilogue)]
    with FlopCounterMode(display=False):  # so that it goes through the operator
        results.append(ng.gemm(x, gate_up[0], epilogue=epilogue))
    joined = ng.cat([a[:0], a]), ng.stack([a, a])
    for each in (a, a[:], a.to("cpu"), a.narrow(1, 0, 64), *joined, *results):
        with pytest.raises(ValueError, match=f"a{message}"):
            ng.gemm(each, gate_up[0], batch_invariant=True)
    with pytest.raises(ValueError, match=f"a{message}"):
        ng.grouped_gemm([a], [gate_up[0]], batch_invariant=True)
    with pytest.raises(ValueError, match=f"input_format{message}"):
        ng.moe(x, gate_up, down, ids, weights, input_format=format, batch_invariant=True)


def test_tokens_under_a_calibrated_scale_are_taken():
    x, weight, scale = tokens(M, 64), gaussian("nvfp4", 53, 64), torch.tensor(0.05)
    quantizers = [
        lambda x: ng.quantize(x, "nvfp4", global_scale=0.01),
        lambda x: ng.cat(
            [ng.quantize(each, "nvfp4", global_scale=0.01) for each in (x[:1], x[1:])]
        ),
        lambda x: ng.ScaledTensor(ng.encode(x.float() / scale, "e4m3"), scale, "fp8_tensor"),
    ]
    for quantize in quantizers:
        assert_invariant(
            lambda at, f=quantize: ng.gemm(f(x[at]), weight, out_dtype=FP32, batch_invariant=True),
            M,
            SIZES,
        )


def test_a_sum_over_tokens_and_a_value_that_is_no_bool_are_refused():
    x, groups = tokens(4, 64), ng.Groups.from_sizes(ints(32, 32), axis="k")
    with pytest.raises(ValueError, match="groups divide K, so the product sums over tokens"):
        ng.grouped_gemm(x, x.clone(), groups, batch_invariant=True)
    with pytest.raises(TypeError, match=r"batch_invariant is .*; expected a bool"):
        ng.gemm(x, x.clone(), batch_invariant="no")


def test_a_gradient_leaves_the_result_invariant_and_is_right():
    x, weight = tokens(M, 192, FP32).requires_grad_(), gaussian("nvfp4", 53, 192)
    epilogue = ng.Epilogue(activation="silu")
    y = ng.gemm(x, weight, epilogue=epilogue, batch_invariant=True)
    alone = ng.gemm(x.detach()[:1], weight, epilogue=epilogue, batch_invariant=True)
    assert torch.equal(bits(y[:1]), bits(alone))
    (expected,) = torch.autograd.grad(torch.nn.functional.silu(x @ weight.dequantize().T).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected, rtol=1e-3, atol=1e-3)


def test_an_exported_or_compiled_program_stays_invariant():
    x, layer = tokens(M, 192, FP32), ng.nn.Linear(192, 53, batch_invariant=True)
    program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for run in (program.module(), compiled):
        for m in (2, M):
            assert torch.equal(bits(run(x[:m])), bits(layer(x)[:m]))
    compiled(x).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((53,), float(M)))
