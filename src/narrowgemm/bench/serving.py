"""Whole `ng.nn.Linear` layers, any quantiser included, at the token counts that a server sees."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm import reference
from narrowgemm.bench import serving_set
from narrowgemm.bench.checks import check_product
from narrowgemm.bench.compiling import compile_ahead
from narrowgemm.bench.contest import Contest
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.serving_set import DrawnLayer, Projection
from narrowgemm.bench.setup import BenchJob, Setup, Shape
from narrowgemm.bench.timing import rotation
from narrowgemm.errors import WrongResultError
from narrowgemm.formats.format import Format
from narrowgemm.nn.inputs import linear_product
from narrowgemm.nn.linear import Linear
from narrowgemm.nn.settings import Settings
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.products import explain
from narrowgemm.ops.quantization import quantize
from narrowgemm.ops.warming import Rehearsal
from narrowgemm.passes.relative_error import RelativeError

LEAST_BACKWARD_TOKENS = 64
_QUICK_LAYERS = 2
_CPU_MOST_WEIGHTS, _CPU_MOST_TOKENS = 2**23, 256
_SWEPT_SHAPES = {"cuda": [(6144, 4096), (4096, 14336)], "cpu": [(2048, 2048)]}
_SWEPT_OCTAVES = {"cuda": 12, "cpu": 8}
_STEPS_PER_OCTAVE, _QUICK_STEPS_PER_OCTAVE = 8, 2
_ROWS_AT_ONCE = 2048
_CHECKED_TOKENS = 3

Forward = Callable[[Tensor], Tensor]


def drawn_layers(setup: Setup, quick: bool, seed: int) -> list[DrawnLayer]:
    """A CPU draws among the smallest layers, and keeps their smaller token counts."""
    if setup.device.type == "cpu":
        small = [each for each in serving_set.projections() if each.n * each.k <= _CPU_MOST_WEIGHTS]
        layers = [
            DrawnLayer(projection, [m for m in tokens if m <= _CPU_MOST_TOKENS])
            for projection, tokens in serving_set.draw(seed, small)
        ]
    else:
        layers = serving_set.draw(seed)
    return layers[: _QUICK_LAYERS if quick else None]


def swept_layers(
    setup: Setup, quick: bool, shapes: Sequence[Shape], tokens: Sequence[int]
) -> list[DrawnLayer]:
    """M grows by a constant factor, and also stops just past each power of two.

    That is where a tile that fitted M exactly needs a second, nearly empty one.
    """
    octaves = _SWEPT_OCTAVES[setup.device.type]
    steps = _QUICK_STEPS_PER_OCTAVE if quick else _STEPS_PER_OCTAVE
    growing = {round(2 ** (step / steps)) for step in range(octaves * steps + 1)}
    tokens = tokens or sorted(growing | {2**octave + 1 for octave in range(octaves)})
    shapes = shapes or _SWEPT_SHAPES[setup.device.type][: 1 if quick else None]
    return [DrawnLayer(Projection("", n, k), tokens) for n, k in shapes]


def jobs(setup: Setup, layers: Sequence[DrawnLayer], backward: bool) -> list[BenchJob]:
    """The first job measures nothing: it compiles every other job's kernels at once."""
    least = LEAST_BACKWARD_TOKENS if backward else 1
    trials = [
        LayerTrial(setup, projection, format, [m for m in tokens if m >= least], backward)
        for projection, tokens in layers
        for format in setup.formats
    ]
    return [
        BenchJob("compiling", 0, functools.partial(_compile, setup, trials)),
        *(BenchJob(trial.label, len(trial.tokens), trial.measure) for trial in trials),
    ]


class LayerTrial:
    """One frozen layer in one format, at several token counts."""

    def __init__(
        self,
        setup: Setup,
        projection: Projection,
        format: Format,
        tokens: Sequence[int],
        backward: bool,
    ) -> None:
        self._setup, self._projection, self._backward = setup, projection, backward
        self.format, self.tokens = format, tokens
        # Of the tokens and, for a backward pass, of the result's gradient.
        self._widths = (projection.k, projection.n) if backward else (projection.k,)
        # Those under test and, if they are batch-invariant, the default to compare them with.
        self._settings = [Settings(setup.precision, setup.batch_invariant)]
        self._settings += [Settings(setup.precision)] * setup.batch_invariant
        self.label = f"{format} {projection.name or f'{projection.n}x{projection.k}'}"

    def matrix(self) -> Tensor:
        _, n, k = self._projection
        return self._setup.randn(n, k).mul_(k**-0.5)

    def rehearse(self, m: int, device: torch.device, weights: ScaledTensor) -> None:
        inputs = [
            torch.zeros(m, each, dtype=self._setup.dtype, device=device) for each in self._widths
        ]
        layer = functools.partial(
            linear_product, format=self._setup.activations, scale=None, weight=weights, bias=None
        )
        # Otherwise all backward passes on a GPU would take turns in one thread of autograd's.
        with torch.autograd.set_multithreading_enabled(False):
            for settings in self._settings:
                run_layer(functools.partial(layer, settings=settings), *inputs)

    def measure(self) -> Iterator[ProductRow]:
        setup, (name, n, k) = self._setup, self._projection
        matrix = self.matrix()
        packed, plain = rotation([quantize(matrix, self.format)]), rotation([matrix])
        weights, quantization_error = packed[0], RelativeError()
        quantization_error.add_quantized(weights, matrix)
        copies: list[list[Forward]] = [
            [
                Linear.from_weight(each, activations=setup.activations, **settings._asdict())
                for each in packed
            ]
            for settings in self._settings
        ]
        layers, *defaults = copies
        plain_layers: list[Forward] = [functools.partial(F.linear, weight=each) for each in plain]
        contest = Contest(setup, packed)
        for m in self.tokens:
            inputs, error = [setup.randn(m, each) for each in self._widths], RelativeError()
            a = setup.tokens_from(inputs[0])
            kernel = explain(
                a, weights, out_dtype=setup.dtype, **self._settings[0]._asdict()
            ).kernel
            results = run_layer(layers[0], *inputs)
            truth = check_product(error, results[0], a, weights, kernel, setup.precision)
            if setup.batch_invariant:
                _check_invariance(layers[0], inputs[0], results[0], kernel)
            if self._backward:
                _check_gradient(results[1], inputs[1], weights)
            ours, theirs, *default = [
                [functools.partial(run_layer, layer, *inputs) for layer in each]
                for each in (layers, plain_layers, *defaults)
            ]
            times = contest.run(ours, theirs, a, truth, default=default[0] if default else None)
            moved = weights.nbytes + m * n * setup.dtype.itemsize
            limit = setup.limit(a, weights, moved, 2 * m * n * k)
            if self._backward:
                moved = weights.nbytes + m * k * setup.dtype.itemsize
                limit += setup.limit(inputs[1], weights, moved, 2 * m * n * k)
            yield ProductRow(
                name=name,
                format=str(self.format),
                activations=setup.activations_name,
                experts=None,
                m=m,
                n=n,
                k=k,
                kernel=kernel,
                bits_per_weight=8 * weights.nbytes / (n * k),
                quantization_error=quantization_error.value,
                product_error=error.value,
                microseconds=times.ours,
                plain_microseconds=times.plain,
                limit_microseconds=limit,
                default_microseconds=times.default,
                peers=times.peers,
            )


def run_layer(layer: Forward, x: Tensor, dy: Tensor | None = None) -> list[Tensor]:
    """The result and, given its gradient, that of `x`."""
    if dy is None:
        return [layer(x)]
    # A fresh leaf, since an older one would tie the pass to a stream outside a graph's capture.
    leaf = x.detach().requires_grad_()
    with torch.enable_grad():
        y = layer(leaf)
    return [y.detach(), *torch.autograd.grad(y, leaf, dy)]


def _check_invariance(layer: Forward, x: Tensor, y: Tensor, kernel: str) -> None:
    """The last tokens of the batch must get the same bits by themselves."""
    if not torch.equal(layer(x[-_CHECKED_TOKENS:]), y[-_CHECKED_TOKENS:]):
        raise WrongResultError(
            f"{kernel} is not batch-invariant: tokens get other bits among {len(x)} than alone"
        )


def _check_gradient(dx: Tensor, dy: Tensor, weights: ScaledTensor) -> None:
    """Norm-wise, it may err as much as rounding to its dtype, or a long fp32 sum, explains."""
    truth, error = torch.zeros_like(dx, dtype=torch.float64), RelativeError()
    for first in range(0, len(weights), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        truth.addmm_(dy[:, rows].double(), reference.dequantize(weights[rows]))
    error.add(dx, truth)
    allowed = max(torch.finfo(dx.dtype).eps, 2.0**-16)
    if not error.value <= allowed:
        raise WrongResultError(
            f"through a {weights.format} layer, the input's gradient is off by {error.value:.2e}, "
            f"where {allowed:.2e} is allowed"
        )


def _compile(setup: Setup, trials: Sequence[LayerTrial]) -> Iterator[ProductRow]:
    packed = [quantize(trial.matrix(), trial.format) for trial in trials]
    rehearsals = [
        Rehearsal(trial.rehearse, weights, weights.device, sorted(set(trial.tokens)))
        for trial, weights in zip(trials, packed, strict=True)
    ]
    compile_ahead(setup, rehearsals, [(each.operands, each.tokens) for each in rehearsals])
    yield from ()
