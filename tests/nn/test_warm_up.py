"""`warm_up`."""

import io
import threading

import pytest
import torch
from model_support import tiny_model
from support import BF16, FP16, FP32, SM_90, gaussian, meta, offset_copy, replaced, run_python

import narrowgemm as ng
from narrowgemm import progress
from narrowgemm.dispatch import choose
from narrowgemm.kernels.cpu import compiler as c_compiler
from narrowgemm.kernels.cpu import product as c_product
from narrowgemm.kernels.cuda import compiler as cuda_compiler
from narrowgemm.kernels.cuda import driver
from narrowgemm.nn.settings import DEFAULT_SETTINGS
from narrowgemm.nn.warming import rehearsals_of
from narrowgemm.operands.call import Call, check
from narrowgemm.ops import execution, warming
from narrowgemm.ops.planning import forms_of


@pytest.fixture
def loaded(monkeypatch):
    """The options of each C library that is loaded, from an empty cache of plans."""
    options = set()
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(c_product, "load", lambda each: options.add(each) or c_compiler.load(each))
    return options


def experts(device="cpu", dtype=FP32, **options):
    return ng.nn.Experts(
        ng.nn.GroupedLinear(4, 256, 256, device=device, dtype=dtype, **options),
        ng.nn.GroupedLinear(4, 128, 256, device=device, dtype=dtype, **options),
    )


def routed(m, device="cpu", dtype=FP32):
    weights, ids = torch.rand(m, 4, device=device).topk(2)
    return torch.randn(m, 256, device=device, dtype=dtype), ids, weights


def compilations(model_or_weight, max_tokens, target=SM_90, **options):
    return {
        each
        for rehearsal in rehearsals_of(model_or_weight, max_tokens, **options)
        for found in warming.discoveries(rehearsal, target, lambda done: None)
        for each in found.compilations
    }


@pytest.mark.parametrize(
    "options",
    [{}, {"activations": "mxfp8"}, {"activations": "nvfp4", "input_scale": 0.01}],
    ids=["plain", "dynamic", "static"],
)
def test_nothing_compiles_afterwards_on_a_cpu(loaded, options):
    first, second = ng.nn.Linear(256, 256, **options), experts(weights="mxfp4", **options)
    ng.warm_up(torch.nn.ModuleList([first, second]), 200, top_k=2)
    warmed = set(loaded)
    loaded.clear()
    for m in (1, 2, 17, 200):
        x, ids, weights = routed(m)
        second(first(x), ids, weights)
    assert len(loaded) == 2 and loaded == warmed


def test_a_model_of_transformers_gives_its_own_top_k_and_dtype(loaded):
    model = tiny_model("mixtral").to(BF16)
    ng.quantize_model(model, "mxfp4")
    constants = {each.run.__self__.constants[-2:] for each in rehearsals_of(model, 8)}
    assert constants == {(DEFAULT_SETTINGS, BF16), (2, BF16)}
    ng.warm_up(model, 8)
    warmed = set(loaded)
    model(torch.zeros(1, 8, dtype=torch.int64))
    assert loaded == warmed and warmed


def test_nothing_changes_and_no_plan_is_kept(loaded):
    model = torch.nn.ModuleList([ng.nn.Linear(256, 64, activations="nvfp4"), experts()])
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("a hook ran"))
    before = {name: (x.clone(), x._version) for name, x in model.state_dict(keep_vars=True).items()}
    generator, threads = torch.get_rng_state(), threading.active_count()
    ng.warm_up(model, 300, top_k=2)
    for name, x in model.state_dict(keep_vars=True).items():
        assert torch.equal(x, before[name][0]) and x._version == before[name][1] and x.grad is None
    assert torch.equal(torch.get_rng_state(), generator) and model.training
    assert execution._plans == {} and threading.active_count() == threads
    ng.gemm(torch.ones(1, 256), model[0].packed)
    assert execution._plans


def test_each_kind_of_layer_is_looked_at_once_and_launched_on_few_tokens(monkeypatch):
    same = [ng.nn.Linear(64, 32) for _ in range(9)]
    others = [
        ng.nn.Linear(64, 32, **options)
        for options in ({"bias": False}, {"dtype": BF16}, {"activations": "mxfp8"})
    ]
    launched = []
    monkeypatch.setattr(warming, "_launch", lambda rehearsal, m: launched.append(m))
    ng.warm_up(torch.nn.ModuleList([*same, *others, torch.nn.Linear(2, 2)]), 1000)
    assert launched == [1, 2] * 4


def test_kernels_compile_at_the_same_time_and_each_only_once(monkeypatch):
    both, built = threading.Barrier(2, timeout=60), []
    load = c_compiler.load
    monkeypatch.setattr(warming, "_usable_cores", lambda: 2)
    monkeypatch.setattr(
        c_compiler, "load", lambda each: (built.append(each), both.wait(), load(each))
    )
    layers = [ng.nn.Linear(64, n, weights=format) for format in ("nvfp4", "mxfp4") for n in (8, 16)]
    ng.warm_up(torch.nn.ModuleList(layers), 4)
    assert len(built) == 2


def test_a_compilers_failure_is_raised(monkeypatch):
    def fail(options):
        raise ng.CompileError("no such header")

    monkeypatch.setattr(c_compiler, "load", fail)
    with pytest.raises(ng.CompileError, match="no such header"):
        ng.warm_up(gaussian("nvfp4", 8, 64), 4)


@pytest.mark.parametrize("is_wanted", [True, False])
def test_the_progress_bar(monkeypatch, is_wanted):
    screen, console = io.StringIO(), progress.Console
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "Console", lambda **_: console(file=screen, force_terminal=True))
    ng.warm_up(gaussian("nvfp4", 8, 64), 600, progress=is_wanted)
    assert ("600/600" in screen.getvalue()) == ("compiling" in screen.getvalue()) == is_wanted


def test_an_offloaded_model_stays_offloaded(loaded):
    model = torch.nn.Sequential(ng.nn.Linear(64, 8))
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    ng.warm_up(model, 4)
    warmed = set(loaded)
    assert all(each.is_meta for each in model.parameters())
    model(torch.ones(3, 64))
    assert loaded == warmed and warmed


def test_sharded_layers(loaded):
    from parallel_cases import fully_sharded
    from torch import distributed
    from torch.distributed.tensor.parallel import parallelize_module

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        ng.warm_up(parallelize_module(ng.nn.Linear(64, 32), mesh, ng.parallel.RowwiseParallel()), 4)
        assert len(loaded) == 1
        for layer in (
            fully_sharded(ng.nn.Linear(64, 32, weights="fp8_row"), mesh),
            parallelize_module(experts(), mesh, ng.parallel.ExpertParallel()),
        ):
            with pytest.raises(ng.UnsupportedError, match="sharded by FSDP or ExpertParallel"):
                ng.warm_up(layer, 4, top_k=2)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("shape", [(0, 64), (8, 0), (0, 8, 64)])
def test_an_empty_weight_needs_no_cuda_kernel(shape):
    weight = ng.quantize(torch.ones(shape), "mxfp4")
    ng.warm_up(weight, 3)
    assert not compilations(weight, 3, dtype=BF16)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: torch.ones(8, 64), {}, TypeError, "expected a torch.nn.Module or a ScaledTensor"),
        (lambda: torch.nn.Linear(8, 8), {}, ValueError, "Linear has no packed layer"),
        (lambda: ng.nn.Linear(64, 8, recipe="mxfp8"), {}, ValueError, "has no packed layer"),
        (lambda: gaussian("mxfp4", 64), {}, ValueError, r"expected \[N, K\] or \[E, N, K\]"),
        (lambda: meta("mxfp4", 8, 64), {}, ValueError, "weight is on the meta device"),
        (lambda: ng.nn.Linear(64, 8, device="meta"), {}, ValueError, "is on the meta device"),
        (experts, {}, ValueError, "give top_k"),
        (experts, {"top_k": 0}, ValueError, "top_k is 0"),
        (experts, {"max_tokens": 0}, ValueError, "max_tokens is 0"),
        (experts, {"max_tokens": 8.0}, TypeError, "max_tokens is a float"),
        (experts, {"max_tokens": True}, TypeError, "max_tokens is a bool"),
        (experts, {"dtype": "bf16"}, TypeError, "dtype is a str"),
        (experts, {"dtype": torch.float64}, ValueError, "dtype is torch.float64"),
        (experts, {"progress": "no"}, TypeError, "progress is a str"),
    ],
)
def test_bad_arguments(make, options, error, message):
    with pytest.raises(error, match=message):
        ng.warm_up(make(), **{"max_tokens": 4} | options)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_hoppers_variants_are_those_of_calls_at_every_m(dtype):
    """The scales are unaligned, which a variant depends on."""
    weight = gaussian("mxfp4", 4096, 256)
    weight = replaced(weight, scale=offset_copy(weight.scale))
    needed = set()
    for m in range(1, 1101):
        call = Call(torch.empty(m, 256, dtype=dtype), weight)
        forms = forms_of(call, check(call))
        needed.update(choose([forms], SM_90, None).kernel.compilations(forms.plain, SM_90))
    assert compilations(weight, 1100, dtype=dtype) == needed and len(needed) > 4


def test_hoppers_kernels_are_compiled_into_the_cache_without_a_gpu(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("NARROWGEMM_CACHE_DIR", str(tmp_path))
    weight = gaussian("nvfp4", 256, 256)
    for build, config in compilations(weight, 11, dtype=BF16):
        build(config)
    monkeypatch.setattr(cuda_compiler, "build", lambda variant: pytest.fail("NVRTC was asked"))
    for m in range(1, 12):
        call = Call(torch.empty(m, 256, dtype=BF16), weight)
        problem = forms_of(call, check(call))
        tile = choose([problem], SM_90, None).kernel.tile(problem.plain, SM_90)
        assert cuda_compiler.image_of(tile.variant([problem.plain], "sm_90", is_list=False))


def test_on_hopper_no_call_asks_for_another_cuda_or_triton_kernel():
    pytest.importorskip("triton")
    printed = run_python("import offline_hopper; offline_hopper.main(300)")
    rows = [line.split(",") for line in printed.splitlines()]
    assert len(rows) == 12 and all(int(needed) > 2 for _, needed, _ in rows)
    assert [name for name, _, missed in rows if int(missed)] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{"weights": "nvfp4"}, {"weights": "fp8_128x128", "activations": "fp8_1x128"}],
    ids=["nvfp4", "fp8 blocks"],
)
def test_a_graph_is_captured_at_a_new_m_and_nothing_compiles(monkeypatch, options):
    import triton

    first = ng.nn.Linear(256, 256, device="cuda", dtype=BF16, **options)
    second = experts("cuda", BF16, **options)
    generator = torch.cuda.get_rng_state()
    ng.warm_up(torch.nn.ModuleList([first, second]), 300, top_k=2)
    assert torch.equal(torch.cuda.get_rng_state(), generator)

    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(driver, "image_of", lambda variant: pytest.fail("a kernel was loaded"))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("Triton compiled")
    )
    x, ids, weights = routed(300, "cuda", BF16)

    @torch.no_grad()
    def run(m):
        return second(first(x[:m]), ids[:m], weights[:m])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(211)
    x.normal_()
    graph.replay()
    assert torch.equal(captured, run(211)) and captured.abs().sum() > 0
    assert torch.stack([run(m).isfinite().all() for m in range(1, 301)]).all()


def test_every_tile_and_pass_of_a_card_without_wgmma_is_found():
    target, options = ng.Target("sm_89", multiprocessors=128), {"precision": "fp8"}
    layer = ng.nn.Linear(1024, 4096, bias=False, dtype=BF16, **options)
    needed = set()
    for m in range(1, 300, 7):
        call = Call(meta(BF16, m, 1024), layer.packed.to("meta"), **options)
        forms = forms_of(call, check(call))
        needed |= set(choose([forms], target, None).kernel.compilations(forms.plain, target))
    assert {each.config.kernel for each in needed} == {"mma", "multistage", "quantize_rows"}
    assert needed <= compilations(layer, 300, target)
