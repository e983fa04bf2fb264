"""Dense products, on random weights or a model's own."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor

from narrowgemm.bench.checks import RelativeError, add_quantization_error, check_product
from narrowgemm.bench.rows import Job, Row, Setup, activations_name, rotation
from narrowgemm.bench.timing import copies_for, median_microseconds
from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.products import explain, gemm
from narrowgemm.ops.quantization import quantize

Shape = tuple[int, int]
Matrices = Callable[[], Iterable[Tensor]]


def default_grid(setup: Setup, quick: bool) -> tuple[list[Shape], list[int]]:
    """Weight shapes, and numbers of tokens."""
    if setup.device.type == "cpu":
        return [(4096, 4096)], [1, 16, 256] if quick else [1, 4, 16, 64, 256]
    if quick:
        return [(8192, 8192)], [1, 16, 256, 8192]
    return [(4096, 4096), (8192, 8192), (28672, 8192)], [1, 16, 64, 256, 1024, 8192]


def random_jobs(setup: Setup, shapes: Sequence[Shape], tokens: Sequence[int]) -> list[Job]:
    def one_matrix(shape: Shape) -> list[Tensor]:
        return [setup.randn(*shape)]

    return [
        job
        for shape in shapes
        for job in jobs_for(setup, "", shape, functools.partial(one_matrix, shape), tokens)
    ]


def jobs_for(
    setup: Setup, name: str, shape: Shape, matrices: Matrices, tokens: Sequence[int]
) -> list[Job]:
    """Each row covers all of `matrices`, which have one shape."""
    return [
        Job(
            f"{format} {name or f'{shape[0]}x{shape[1]}'}",
            len(tokens),
            functools.partial(_measure, setup, name, shape, matrices, format, tokens),
        )
        for format in setup.formats
    ]


def _measure(
    setup: Setup, name: str, shape: Shape, matrices: Matrices, format: Format, tokens: Sequence[int]
) -> Iterator[Row]:
    n, k = shape
    multiply = functools.partial(gemm, out_dtype=setup.dtype, backend=setup.backend)
    plain_inputs = [setup.randn(m, k) for m in tokens]
    inputs = [setup.tokens_from(x) for x in plain_inputs]
    quantization_error, product_errors = RelativeError(), [RelativeError() for _ in tokens]
    packed: list[ScaledTensor] = []
    plain: list[Tensor] = []
    for matrix in matrices():
        weights = quantize(matrix, format)
        add_quantization_error(quantization_error, matrix, weights)
        kernels = [
            explain(a, weights, out_dtype=setup.dtype, backend=setup.backend).kernel for a in inputs
        ]
        for a, error, kernel in zip(inputs, product_errors, kernels, strict=True):
            check_product(error, multiply(a, weights), a, weights, kernel)
        # A large model is checked whole, but only as much of it is kept as timing needs.
        if len(packed) < copies_for(weights.nbytes):
            packed.append(weights)
            plain.append(matrix.to(setup.dtype))

    packed, plain = rotation(packed), rotation(plain)
    for x, a, error, kernel in zip(plain_inputs, inputs, product_errors, kernels, strict=True):
        ours = [functools.partial(multiply, a, weights) for weights in packed]
        theirs = [functools.partial(F.linear, x, weights) for weights in plain]
        yield Row(
            name,
            str(format),
            activations_name(setup),
            None,
            len(x),
            n,
            k,
            kernel,
            8 * packed[0].nbytes / (n * k),
            quantization_error.value,
            error.value,
            *median_microseconds([ours, theirs], setup.device, setup.seconds),
        )
