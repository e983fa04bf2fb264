"""Many threads, many calls and larger sizes change nothing but the work done."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BF16, FP32, assert_same, integers, on_each_device

import narrowgemm as ng
from narrowgemm.kernels.cpu import product
from narrowgemm.ops import execution


@on_each_device
def test_threads_that_all_make_their_first_calls_at_once(device, monkeypatch):
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(execution, "MOST_PLANS", 16)
    weights = [integers(kind, 40, 128).to(device) for kind in ("nvfp4", "mxfp8")]
    tokens, together = integers(BF16, 24, 128).to(device), threading.Barrier(8)

    def work(thread):
        b = weights[thread % 2]
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return torch.cat([ng.gemm(tokens[:m], b, out_dtype=FP32) for m in range(1, 25)]).cpu()

    expected = [ng.reference.gemm(tokens, b).cpu() for b in weights]
    with ThreadPoolExecutor(8) as pool:
        for thread, results in enumerate(pool.map(work, range(8))):
            assert_same(results, torch.cat([expected[thread % 2][:m] for m in range(1, 25)]))


def test_a_plan_keeps_the_tables_that_a_racing_thread_replaces(monkeypatch):
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(product, "_tables", product._tables.__wrapped__)
    a, b = integers(FP32, 3, 64), integers("nvfp4", 8, 64)
    ng.gemm(a, b)
    litter = [torch.full((size,), torch.nan) for size in (256, 2048) * 50]
    assert_same(ng.gemm(a, b), ng.reference.gemm(a, b))
    assert litter[0].isnan().all()


@on_each_device
def test_memory_stays_flat_over_100000_calls_with_changing_m(device, monkeypatch):
    """One call in a hundred has an M that is new, so plans come and go throughout."""
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(execution, "MOST_PLANS", 256)
    a, b = integers(BF16, 1100, 32).to(device), integers("nvfp4", 8, 32).to(device)
    usual = [a[:m] for m in range(1, 12)]

    def footprint(calls):
        for i in calls:
            ng.gemm(usual[i % 11] if i % 100 else a[: 12 + i // 100], b)
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if device == "cuda" else 0

    blocks, on_gpu = footprint(range(30_000))
    later_blocks, later_on_gpu = footprint(range(30_000, 100_000))
    assert later_blocks - blocks < 1000 and later_on_gpu == on_gpu


def dense(backend, m=1, n=1, k=1):
    a, b = integers(BF16, 40 * m, 256 * k), integers("nvfp4", 64 * n, 256 * k)
    return lambda: ng.gemm(a, b, backend=backend)


def listed(count):
    a, b = [integers(BF16, 3, 32)] * 4 * count, [integers("nvfp4", 8, 32)] * 4 * count
    return lambda: ng.grouped_gemm(a, b, out=list(torch.empty(len(a), 3, 8)))


def layer(tokens=1, experts=1):
    count, rows = 4 * experts, 16 * tokens * experts
    weights = integers("nvfp4", count, 64, 32), integers("nvfp4", count, 32, 32)
    routing = (torch.arange(2 * rows) % count).view(rows, 2), torch.ones(rows, 2)
    x = integers(BF16, rows, 32)
    return lambda: ng.moe(x, *weights, *routing)


def quantizing(rows):
    x = torch.randn(64 * rows, 256)
    return lambda: ng.quantize(x, "nvfp4")


GROWING = {
    **{
        f"{backend} {axis}": lambda size, backend=backend, axis=axis: dense(backend, **{axis: size})
        for backend in ("cpu", "eager")
        for axis in "mnk"
    },
    "list": listed,
    "tokens": lambda size: layer(tokens=size),
    "experts": lambda size: layer(experts=size),
    "quantize": quantizing,
}


def cost(work):
    """Bytes allocated and functions called: both are exact, where a clock is not."""
    work()
    calls = []
    with torch.profiler.profile(profile_memory=True) as profile:
        sys.setprofile(lambda *event: calls.append(None))
        work()
        sys.setprofile(None)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()), len(calls)


@pytest.mark.parametrize("case", GROWING)
def test_ten_times_the_size_costs_at_most_ten_times_as_much(case):
    (usual_bytes, usual_calls), (bytes, calls) = [cost(GROWING[case](size)) for size in (1, 10)]
    assert 0 < bytes <= 11 * usual_bytes and calls <= 11 * usual_calls
