"""CUDA graphs, streams, threads and torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    BF16,
    E4M3,
    EAGER,
    FP32,
    MMA,
    MULTISTAGE,
    TRITON,
    WGMMA,
    WIDEN,
    assert_same,
    assert_same_bytes,
    gaussian,
    integers,
    on,
    on_each_device,
    ones,
)
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgemm as ng

ON_GPU = [TRITON[0], MMA, MULTISTAGE, WGMMA, WIDEN, EAGER[1]]


def captured(function):
    """Capturing fails if anything reads back to the host."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.gpu
@on(ON_GPU)
def test_a_graph_sees_updated_weights_and_outlives_other_calls(site):
    a, b = site.put(ones(BF16, 1, 64)), site.put(ones("nvfp4", 64, 64))
    graph, result = captured(lambda: site.gemm(a, b))
    site.gemm(ones(BF16, 4096, 64), b)
    sentinels = [torch.full((size,), 7.0, device="cuda") for size in (16, 1024, 2**18) * 4]
    b.data.copy_(ng.encode(torch.full((64, 64), 2.0), "e2m1"))
    graph.replay()
    assert (result == 128).all() and all((each == 7).all() for each in sentinels)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("site", "layout"),
    [
        pytest.param(*site.values, layout, marks=site.marks, id=f"{site.id}-{layout}")
        for site in ON_GPU
        for layout in ("m_grouped", "masked", "k_grouped")
        if layout != "k_grouped" or site not in (MULTISTAGE, WGMMA)
    ],
)
def test_a_graph_replays_with_new_group_sizes(site, layout):
    sizes = torch.tensor([32, 32, 64], dtype=torch.int32, device="cuda")
    a = site.put(integers(BF16, *[3] * (layout == "masked"), 128, 128))
    b = site.put(integers("nvfp4", *[3] * (layout != "k_grouped"), 48, 128))
    groups = (
        ng.Groups.masked(sizes)
        if layout == "masked"
        else ng.Groups.from_sizes(sizes, "k" if layout == "k_grouped" else "m")
    )
    graph, result = captured(lambda: site.grouped_gemm(a, b, groups, out_dtype=FP32))
    sizes.copy_(torch.tensor([0, 127, 1]))
    graph.replay()
    assert_same(result, ng.reference.grouped_gemm(a, b, groups))


@pytest.mark.gpu
@pytest.mark.parametrize("input_format", [None, "nvfp4", "fp8_tensor"])
def test_a_graph_replays_a_layer_with_new_routing(input_format):
    weights = gaussian("nvfp4", 4, 128, 64).to("cuda"), gaussian("nvfp4", 4, 64, 64).to("cuda")
    x, ids, gains = (
        gaussian(BF16, 9, 64).cuda(),
        torch.randint(4, (9, 2)).cuda(),
        torch.rand(9, 2).cuda(),
    )
    graph, result = captured(lambda: ng.moe(x, *weights, ids, gains, input_format=input_format))
    ids.copy_(torch.randint(-1, 3, (9, 2)))
    graph.replay()
    assert torch.equal(result, ng.moe(x, *weights, ids, gains, input_format=input_format))


@pytest.mark.gpu
def test_a_first_call_can_be_captured_but_a_list_cannot():
    a, b = integers(BF16, 3, 96).cuda(), integers("mxfp4", 37, 96).to("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ng.gemm(a, b, out_dtype=FP32, epilogue=ng.Epilogue(activation="relu"))
        with pytest.raises(ng.UnsupportedError, match="cannot be captured"):
            ng.grouped_gemm([a], [b])
    graph.replay()
    assert_same(result, ng.reference.gemm(a, b).relu())


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "size"), [(1, 4096), (16, 4096), (300, 4096), (64, 16384)])
def test_each_launch_waits_for_what_the_one_before_wrote(m, size):
    """Launches overlap, and here each reads its predecessor's result. The largest take a pass."""
    order = torch.randperm(size, device="cuda")
    shuffle = ng.quantize(torch.eye(size, device="cuda", dtype=BF16)[order], "mxfp4")
    x = expected = torch.randn(m, size, device="cuda", dtype=BF16)

    def chain():
        result = x
        for _ in range(30):
            result = ng.gemm(result, shuffle)
        return result

    graph, result = captured(chain)
    graph.replay()
    for _ in range(30):
        expected = expected[:, order]
    assert torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["m_grouped", "masked", "k_grouped", "lists"])
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_each_layout_is_one_launch(backend, layout):
    sizes = torch.tensor([5, 0, 20], device="cuda")
    a, b = integers(BF16, 3, 32, 64).cuda(), integers("nvfp4", 3, 64, 64).to("cuda")
    arguments = {
        "m_grouped": (a[0], b, ng.Groups.from_sizes(sizes)),
        "masked": (a, b, ng.Groups.masked(sizes)),
        "k_grouped": (a[0], b[0], ng.Groups.from_sizes(sizes, "k")),
        "lists": ([a[0], a[1, :5]], [b[0], b[1, :32]]),
    }[layout]
    options = {
        "backend": backend,
        "epilogue": ng.Epilogue(activation=ng.Gated(), out_format="mxfp4"),
    }
    ng.grouped_gemm(*arguments, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ng.grouped_gemm(*arguments, **options)
        torch.cuda.synchronize()
    on_device = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len([name for name in on_device if not name.startswith("Memcpy HtoD")]) == 1


@on_each_device
def test_threads_and_streams_give_the_serial_results(device):
    b = ng.quantize(torch.randn(256, 8192, device=device), "nvfp4")
    tokens = [gaussian(BF16, m, 8192).to(device) for m in (1, 1, 40, 40)]
    expected = [ng.gemm(a, b).cpu() for a in tokens]

    def repeat(a):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return torch.stack([ng.gemm(a, b) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(4) as pool:
        for results, serial in zip(pool.map(repeat, tokens), expected, strict=True):
            assert (results == serial).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_operands_on_a_gpu_that_is_not_current(backend):
    a, b = integers(BF16, 3, 64).to("cuda:1"), integers("nvfp4", 8, 64).to("cuda:1")
    assert_same(ng.gemm(a, b, out_dtype=FP32, backend=backend), ng.reference.gemm(a, b))
    assert torch.cuda.current_device() == 0


@on_each_device
def test_compiled_with_a_dynamic_m_it_is_eagers_result(device):
    b = gaussian(E4M3, 32, 24).to(device).T
    compiled = torch.compile(lambda a: ng.gemm(a, b), fullgraph=True, dynamic=True)
    for m in (16, 5, 33):
        a = gaussian(E4M3, m, 32).to(device)
        with torch.compiler.set_stance("default" if m == 16 else "fail_on_recompile"):
            result, expected = compiled(a), ng.gemm(a, b)
        assert torch.equal(result, expected)
        assert (result.stride(), result.dtype) == (expected.stride(), expected.dtype)


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_argument_passes_through_a_compiled_graph(dynamic, device):
    def model(x, data, scale, experts, sizes, bias, out):
        weight = ng.ScaledTensor(data, scale, "nvfp4", global_scale=0.5)
        epilogue = ng.Epilogue(
            0.5, activation=ng.Gated(limit=7.0), out_format="nvfp4", out_scale_layout="swizzled"
        )
        hidden = ng.gemm(
            ng.quantize(x, "mxfp8"), weight, bias=bias, epilogue=epilogue, precision="exact"
        )
        groups = ng.Groups.from_starts(sizes, 7)
        ng.grouped_gemm(hidden, experts, groups, epilogue=ng.Epilogue(beta=1.0, c=out), out=out)
        scaled = ng.Epilogue(out_format="mxfp4")
        return hidden, *ng.grouped_gemm([x, hidden], [weight, experts[0]], epilogue=scaled)

    weight, experts = gaussian("nvfp4", 64, 96), gaussian("mxfp4", 2, 17, 32)
    given = (
        gaussian(BF16, 9, 96),
        weight.data,
        weight.scale,
        experts,
        torch.tensor([0, 4]),
        torch.randn(64),
    )
    given = [each.to(device) for each in given]
    outs = [torch.ones(9, 17, device=device) for _ in range(2)]
    results = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")(
        *given, outs[0]
    )
    for result, expected in zip(results, model(*given, outs[1]), strict=True):
        assert_same_bytes(result, expected)
    assert torch.equal(*outs)


@on_each_device
def test_a_compiled_layer(device):
    weights = gaussian("nvfp4", 4, 128, 64), gaussian("nvfp4", 4, 64, 64)
    given = [
        each.to(device)
        for each in (
            gaussian(BF16, 9, 64),
            *weights,
            torch.randint(-1, 4, (9, 2)),
            torch.rand(9, 2),
        )
    ]
    compiled = torch.compile(ng.moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*given, input_format="mxfp8"), ng.moe(*given, input_format="mxfp8"))


def test_tracers_see_one_operator():
    a, b = gaussian(BF16, 3, 64), gaussian("nvfp4", 8, 64)
    traced = make_fx(lambda a, b: ng.gemm(a, b), tracing_mode="fake")(a, b)
    assert torch.equal(traced(2 * a, b), ng.gemm(2 * a, b))

    class Layer(torch.nn.Module):
        def forward(self, a, b):
            return ng.gemm(ng.quantize(a, "mxfp8"), b)

    assert torch.equal(torch.export.export(Layer(), (a, b)).module()(2 * a, b), Layer()(2 * a, b))
    assert ng.gemm(a.to("meta"), b.to("meta")).shape == (3, 8)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_missing_gradient_is_an_error_not_a_zero(compiles):
    a, b = gaussian(FP32, 3, 64), gaussian("nvfp4", 8, 64)
    expected = 2 * ng.gemm(a, b)
    b.global_scale.requires_grad_()
    gemm = torch.compile(ng.gemm, fullgraph=True, backend="aot_eager") if compiles else ng.gemm
    result = gemm(a, b, epilogue=ng.Epilogue(alpha=2.0))
    assert torch.equal(result, expected)
    with pytest.raises(ng.UnsupportedError, match="no gradient"):
        result.sum().backward()


def test_an_exported_program_saves_and_loads_with_a_dynamic_m(tmp_path):
    class Experts(torch.nn.Module):
        def forward(self, a, b, groups):
            return ng.grouped_gemm(a, b, groups)

    b, groups = gaussian("nvfp4", 2, 8, 64), ng.Groups.from_starts(torch.tensor([0, 2]), 5)
    shapes = torch.export.ShapesCollection()
    shapes[a := gaussian(BF16, 6, 64)] = {0: torch.export.Dim("m")}
    program = torch.export.export(Experts(), (a, b, groups), dynamic_shapes=shapes)
    program.example_inputs = None  # they would be pickled
    torch.export.save(program, tmp_path / "experts.pt2")
    longer = gaussian(BF16, 9, 64)
    loaded = torch.export.load(tmp_path / "experts.pt2").module()
    assert torch.equal(loaded(longer, b, groups), ng.grouped_gemm(longer, b, groups))
