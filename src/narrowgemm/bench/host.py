"""What a call costs the host: an eager one, the first one in a process, and warming up."""

import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F

from narrowgemm.bench import timing
from narrowgemm.bench.checks import check_product
from narrowgemm.bench.rows import HostRow
from narrowgemm.bench.setup import BenchJob, Setup, Shape
from narrowgemm.diagnostics.specs import ProductSpec, Size, meta_operand
from narrowgemm.enums import Precision
from narrowgemm.formats.format import Format
from narrowgemm.nn.linear import Linear
from narrowgemm.nn.warming import warm_up
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.ops.products import explain, gemm
from narrowgemm.ops.quantization import quantize
from narrowgemm.passes.relative_error import RelativeError
from narrowgemm.torch_internals import pytree

# Takes a product's operands, `a` and `b`.
Work = Callable[..., object]


def jobs(
    setup: Setup, quick: bool, shapes: Sequence[Shape], tokens: Sequence[int]
) -> list[BenchJob]:
    # On a CPU a call includes its arithmetic, so a tiny product is what shows the overhead.
    on_gpu = setup.device.type == "cuda"
    shapes = shapes or [(4096, 4096) if on_gpu else (64, 128)]
    tokens = tokens or ([1, 64, 256, 1024] if on_gpu and not quick else [1])
    return [
        BenchJob(
            f"{format} {m}x{n}x{k}", 1, functools.partial(_measure, setup, Size(m, n, k), format)
        )
        for n, k in shapes
        for format in setup.formats
        for m in tokens
    ]


def _measure(setup: Setup, size: Size, format: Format) -> Iterator[HostRow]:
    x, plain = setup.randn(size.m, size.k), setup.randn(size.n, size.k)
    a, weights = setup.tokens_from(x), quantize(plain, format)
    ours = functools.partial(gemm, a, weights, **setup.options)
    kernel = explain(a, weights, **setup.options).kernel
    check_product(RelativeError(), ours(), a, weights, kernel, setup.precision)
    calls = (ours, functools.partial(F.linear, x, plain))
    samplers = [timing.enqueue_sampler(call, setup.device) for call in calls]
    microseconds, plain_microseconds = timing.medians(samplers, setup.device, setup.seconds)

    product = ProductSpec(setup.activations or setup.dtype, format, size)
    first, cached = _cold_and_cached(functools.partial(gemm, **setup.options), product, setup)
    warming, cached_warming = None, None
    if setup.backend is None and setup.precision == Precision.high:  # as a layer has them
        work = functools.partial(_warm_up, activations=setup.activations, dtype=setup.dtype)
        warming, cached_warming = _cold_and_cached(work, product, setup)
    yield HostRow(
        format=str(format),
        activations=setup.activations_name,
        m=size.m,
        n=size.n,
        k=size.k,
        kernel=kernel,
        microseconds=microseconds,
        plain_microseconds=plain_microseconds,
        first_call_seconds=first,
        cached_call_seconds=cached,
        warm_up_seconds=warming,
        cached_warm_up_seconds=cached_warming,
    )


def _warm_up(a: Operand, b: ScaledTensor, activations: Format | None, dtype: torch.dtype) -> None:
    warm_up(Linear.from_weight(b, activations=activations, dtype=dtype), len(a), progress=False)


def _cold_and_cached(work: Work, product: ProductSpec, setup: Setup) -> list[float]:
    """Seconds with an empty cache of kernels, and then with what that run left there."""
    with tempfile.TemporaryDirectory(prefix="narrowgemm-") as cache:
        return [_in_a_new_process(work, product, setup.device, cache) for _ in range(2)]


def _in_a_new_process(work: Work, product: ProductSpec, device: torch.device, cache: str) -> float:
    # A fork server imports torch once for all of them, and never touches the device.
    multiprocessing.set_forkserver_preload([__name__])
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_first_run, work, product, device, cache).result()


def _first_run(work: Work, product: ProductSpec, device: torch.device, cache: str) -> float:
    """Seconds until the result is ready.

    The operands are zeros, so no quantiser compiles first.
    """
    os.environ.update(NARROWGEMM_CACHE_DIR=cache, TRITON_CACHE_DIR=os.path.join(cache, "triton"))
    if device.index is not None:
        torch.cuda.set_device(device)
    operands = pytree.tree_map(
        lambda part: torch.zeros(part.shape, dtype=part.dtype, device=device),
        product.arguments(meta_operand, "meta"),
    )
    timing.synchronize(device)
    start = time.perf_counter()
    work(**operands)
    timing.synchronize(device)
    return time.perf_counter() - start
