"""Compiles every kernel that some layers can need over a range of token counts.

1. Each layer runs on meta tensors at a few token counts, which shows what products it asks for.
2. Dispatch is asked about those products at every token count. That takes no tensors.
3. Each distinct CUDA or C kernel is compiled in a pool of threads, while step 2 goes on.
4. Triton compiles only at a launch. So each layer then runs on zeros, at the fewest tokens that
   take it down each distinct path.
"""

import bisect
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.backends.base import Compilation, Kernel
from narrowgemm.dispatch import Forms, choose
from narrowgemm.errors import bytes_spanned
from narrowgemm.hardware.target import Target, runs_triton
from narrowgemm.operands.call import check
from narrowgemm.ops import planning
from narrowgemm.ops.execution import without_new_plans
from narrowgemm.ops.product_operator import meta_calls
from narrowgemm.problem import ALIGNMENT, Problem
from narrowgemm.progress import progress_bar
from narrowgemm.torch_internals import pytree

_META = torch.device("meta")
_COUNTS_PER_REFRESH = 512


class Rehearsal(NamedTuple):
    """A layer to warm up.

    `run(m, device, operands)` makes an input of m tokens on that device, and multiplies it. The
    rows of each product must be proportional to m. `operands` is a pytree with the layer's tensors.
    """

    run: Callable[[int, torch.device, Any], object]
    operands: Any
    device: torch.device
    tokens: Sequence[int]  # in ascending order


class KernelChoice(NamedTuple):
    kernel: Kernel
    problem: Problem


class Discovery(NamedTuple):
    """What `m` tokens need, beyond what the counts just below it did."""

    m: int
    choices: list[KernelChoice]
    compilations: list[Compilation]
    needs_launch: bool


def rehearse(rehearsals: Sequence[Rehearsal], shows_progress: bool) -> None:
    """Afterwards, the same calls compile nothing."""
    pool = ThreadPoolExecutor(_usable_cores())
    try:
        with progress_bar(shows_progress) as bar:

            def stage(description: str, total: int) -> Callable[[int], None]:
                task = bar.add_task(description, total=total)
                return lambda done: bar.update(task, advance=done, refresh=True)

            compiling: dict[Compilation, Future[object]] = {}
            loads: list[Callable[[], object]] = []
            launches: list[tuple[Rehearsal, int]] = []
            advance = stage("choosing kernels", sum(len(each.tokens) for each in rehearsals))
            for rehearsal in rehearsals:
                device, target = rehearsal.device, Target.of(rehearsal.device)
                for found in discoveries(rehearsal, target, advance):
                    for each in found.compilations:
                        if each not in compiling:
                            compiling[each] = pool.submit(each.build, each.config)
                    loads += [
                        functools.partial(kernel.prepare, problem, target, device)
                        for kernel, problem in found.choices
                    ]
                    launches += [(rehearsal, found.m)] * found.needs_launch
            _wait(list(compiling.values()), stage("compiling", len(compiling)))
            for load in loads:
                load()
            on_gpus = [
                pool.submit(_launch, each, m) for each, m in launches if runs_triton(each.device)
            ]
            if on_gpus:
                _wait(on_gpus, stage("compiling with Triton", len(on_gpus)))
            # What libraries set up for each thread must also be ready in the one that will call.
            for rehearsal, m in launches:
                _launch(rehearsal, m)
    finally:
        pool.shutdown(cancel_futures=True)


def discoveries(
    rehearsal: Rehearsal, target: Target, advance: Callable[[int], None]
) -> Iterator[Discovery]:
    """Needs no device. `advance` is told how many more token counts have been looked at."""
    for products, tokens in _spans(rehearsal):
        tiles: set[Hashable] = set()
        paths: set[Hashable] = set()
        for done, m in enumerate(tokens, 1):
            choices, compilations, path = [], [], []
            for i, at_first in enumerate(products):
                forms = _with_rows(at_first, m, tokens[0])
                kernel = choose([forms], target, None).kernel
                problem = forms.for_kernel(kernel)
                key = i, kernel, kernel.tile(problem, target)
                # A kernel that is compiled without a launch has the same passes under any tile.
                path.append(key if kernel.compiles_at_launch else kernel)
                if key not in tiles:
                    tiles.add(key)
                    choices.append(KernelChoice(kernel, problem))
                    compilations += kernel.compilations(problem, target)
            if choices or tuple(path) not in paths:
                yield Discovery(m, choices, compilations, needs_launch=tuple(path) not in paths)
                paths.add(tuple(path))
            if done % _COUNTS_PER_REFRESH == 0:
                advance(_COUNTS_PER_REFRESH)
        advance(len(tokens) % _COUNTS_PER_REFRESH)


def _spans(rehearsal: Rehearsal) -> Iterator[tuple[list[Forms], Sequence[int]]]:
    """Runs of token counts whose products differ only in their rows, each with its first's.

    A run ends where a tensor stops having a single row, since such a row has no stride.
    """
    operands = pytree.tree_map_only(Tensor, _on_meta, rehearsal.operands)

    @functools.cache
    def products_at(m: int) -> list[Forms]:
        with torch.no_grad(), meta_calls() as calls:
            rehearsal.run(m, _META, operands)
        forms = dict.fromkeys(planning.forms_of(call, check(call)) for call in calls)
        return [each for each in forms if each.plain.matrices and each.plain.n]

    def is_like(first: int, m: int) -> bool:
        return [_with_rows(each, m, first) for each in products_at(first)] == products_at(m)

    tokens = rehearsal.tokens
    while tokens:
        # Most runs have one count, or all the rest.
        if is_like(tokens[0], tokens[-1]):
            length = len(tokens)
        elif not is_like(tokens[0], tokens[1]):
            length = 1
        else:
            length = bisect.bisect(tokens, False, key=lambda m: not is_like(tokens[0], m))
        yield products_at(tokens[0]), tokens[:length]
        tokens = tokens[length:]


def _with_rows(forms: Forms, m: int, per: int) -> Forms:
    """The product for `m` tokens, given that for `per` tokens."""

    def scaled(problem: Problem) -> Problem:
        return problem._replace(m=problem.m * m // per, a_rows=problem.a_rows * m // per)

    return Forms(scaled(forms.plain), forms.fused and scaled(forms.fused))


def _on_meta(tensor: Tensor) -> Tensor:
    """With the same strides and alignment."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    span = offset + bytes_spanned(tensor) // tensor.element_size()
    memory = torch.empty(span, dtype=tensor.dtype, device=_META)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _launch(rehearsal: Rehearsal, m: int) -> None:
    with torch.no_grad(), without_new_plans():
        rehearsal.run(m, rehearsal.device, rehearsal.operands)


def _wait(futures: Sequence[Future[Any]], advance: Callable[[int], None]) -> None:
    for future in as_completed(futures):
        future.result()
        advance(1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
