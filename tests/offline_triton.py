"""Compiles the Triton kernels for a GPU that is not here. Run it without the interpreter."""

import re
import sys
from unittest import mock

import pytest
import torch
import triton
from support import BF16, E4M3, FP16, FP32, UNNAMED, gaussian
from triton.backends.compiler import GPUTarget

import narrowgemm as ng
from narrowgemm.backends.triton import choose_tiling
from narrowgemm.formats.format import as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.kernels.triton import launch
from narrowgemm.kernels.triton.widen import widen
from narrowgemm.operands.call import Call
from narrowgemm.passes.epilogue import PendingScales, apply_epilogue_fused
from narrowgemm.passes.global_scales import apply_excess, join
from narrowgemm.passes.quantize import quantize
from narrowgemm.passes.rebase import rebase, uncap
from narrowgemm.passes.route import combine, route
from narrowgemm.problem import Problem, describe, operand_spec


def compile_instead_of_launching(arch):
    """Returns the list that collects each compiled kernel."""
    if arch.startswith("gfx"):
        gpu = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    else:
        gpu = GPUTarget("cuda", int(arch[3:]), 32)

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda device=None: 0)
        get_current_target = staticmethod(lambda: gpu)

    compiled, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = lambda *given, **named: compiled.append(
        run(*given, **named | {"warmup": True})
    )
    # Servers watch for compilations through this hook, for which Triton serialises the constants.
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: None
    ng.Target.of = staticmethod(lambda device: ng.Target(arch, torch=str(torch.__version__)))
    return compiled


def products():
    def gemm(first, second, m=16, n=64, k=256, **options):
        return lambda: ng.gemm(
            gaussian(first, m, k), gaussian(second, n, k), backend="triton", **options
        )

    def grouped(a_shape, b_shape, groups, first=BF16, **options):
        return lambda: ng.grouped_gemm(
            gaussian(first, *a_shape),
            gaussian("mxfp4", *b_shape),
            groups,
            backend="triton",
            **options,
        )

    sizes, gated = (
        torch.tensor([3, 4]),
        ng.Epilogue(activation=ng.Gated(), out_format="nvfp4", out_global_scale=1.0),
    )
    long_blocks = ng.Epilogue(activation=ng.Gated(), out_format="fp8_1x128")
    return {
        "bf16": gemm(BF16, "nvfp4", bias=torch.ones(64), epilogue=ng.Epilogue(activation="gelu")),
        "fp16": gemm(FP16, "nvfp4", k=141, out_dtype=E4M3),
        "tf32": gemm(FP16, "mxfp6_e2m3"),
        "ieee": gemm(FP32, UNNAMED[5]),
        "fp8": gemm("fp8_1x128", "fp8_128x128", m=128, n=8192),
        "fnuz": gemm(UNNAMED[5], UNNAMED[5], m=128, n=8192),
        "large": gemm(BF16, "nvfp4", m=256, n=8192),
        "long blocks": gemm(BF16, "mxfp4", m=256, epilogue=long_blocks),
        "mixed": gemm("mxfp8_e5m2", "mxfp4"),
        "mxfp8": gemm("mxfp8", "mxfp8", m=256),
        "invariant": gemm("mxfp8", "nvfp4", batch_invariant=True),
        "mxfp6": gemm("mxfp6_e2m3", "mxfp6_e3m2", m=256),
        "mixed long blocks": gemm("mxfp8", "mxfp6_e3m2", m=256, epilogue=long_blocks),
        "mxfp4": gemm("mxfp4", "mxfp4", k=141),
        "nvfp4": gemm("nvfp4", "nvfp4", m=256),
        "mixed m_grouped": grouped(
            (300, 256), (2, 128, 256), ng.Groups.from_sizes(sizes), "mxfp8_e5m2", epilogue=gated
        ),
        "m_grouped": grouped(
            (9, 64),
            (2, 64, 64),
            ng.Groups.from_starts(sizes, 8),
            gather=torch.arange(9),
            epilogue=gated,
        ),
        "masked": grouped((2, 9, 64), (2, 64, 64), ng.Groups.masked(sizes)),
        "k_grouped": grouped((9, 64), (64, 64), ng.Groups.from_sizes(sizes, "k")),
        "lists": lambda: ng.grouped_gemm(
            [gaussian(BF16, 9, 128)] * 2, [gaussian("nvfp4", 64, 128)] * 2, backend="triton"
        ),
    }


def passes():
    def quantizing(format, rule=None, **options):
        format = as_format(format)
        return lambda: quantize(x.to(BF16), format, as_rule(rule, format), fused=True, **options)

    x, weights, ids = (
        torch.randn(64, 256),
        gaussian("nvfp4", 64, 256),
        torch.zeros(4, 2, dtype=torch.int64),
    )
    return {
        "quantize nvfp4": quantizing("nvfp4", "four_over_six", scale_layout="swizzled"),
        "quantize mxfp6": quantizing("mxfp6_e3m2", "mse", seed=torch.tensor([1, 2])),
        "quantize tiles": quantizing("fp8_128x128"),
        "quantize groups": quantizing("fp8_tensor", groups=ng.Groups.from_sizes(torch.tensor([9]))),
        "widen": lambda: widen(weights, operand_spec(weights), x.to(BF16), False),
        "rebase": lambda: rebase(gaussian("mxfp4", 4, 8320), capped=torch.empty(4, 1), fused=True),
        "uncap": lambda: uncap(x.to(BF16), torch.ones(64, 1), torch.ones(256, 1), fused=True),
        "join": lambda: join(torch.ones(()), torch.ones(()), fused=True),
        "excess": lambda: apply_excess(x.to(BF16), torch.ones(1).double(), fused=True),
        "epilogue": lambda: apply_epilogue_fused(
            x, PendingScales(x[:, :1]), Call(x, x, out=x.to(BF16))
        ),
        "route": lambda: route(ids, 3, torch.arange(3), True),
        "combine": lambda: combine(x.to(BF16), ids.int(), ids.float(), True),
    }


def build_with_new_members():
    """Prints why the product does not build, for each enum that gains a member."""
    compile_instead_of_launching("sm_90")
    groups, epilogue = ng.Groups.from_sizes(torch.tensor([4])), ng.Epilogue(activation=ng.Gated())
    a, b, out = gaussian(BF16, 4, 64), gaussian("mxfp4", 1, 32, 64), torch.empty(4, 16)
    call = Call(a, b, groups=groups, epilogue=epilogue, out=out)
    problem, gate, format = describe(call), ng.Gated(), ng.Format("e2m1", 32, "e8m0")
    object.__setattr__(gate, "layout", "new")
    object.__setattr__(format, "scale", "new")
    tiling = choose_tiling(problem, ng.Target("sm_90"))
    with mock.patch.object(Problem, "m_tiles", return_value=1):
        for fields in (
            {"activation": "new"},
            {"gate": gate},
            {"layout": "new"},
            {"groups": problem.groups._replace(kind="new")},
            {"b": problem.b._replace(format=format)},
        ):
            with pytest.raises(triton.CompilationError) as caught:
                launch.prepare(problem._replace(**fields), tiling)(call)
            error = caught.value
            while error.__cause__:
                error = error.__cause__
            print(error.error_message)


def matrix_instructions(kernel):
    code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    return sorted(set(re.findall(r"\b(?:mma\.|wgmma\.mma|tcgen05\.mma|v_mfma|v_wmma)\S+", code)))


def main(arch, *names):
    """Prints each case's name, shared memory and matrix instructions."""
    compiled, cases = compile_instead_of_launching(arch), products() | passes()
    for name in names or cases:
        compiled.clear()
        cases[name]()
        (kernel,) = compiled
        instructions = " ".join(matrix_instructions(kernel))
        print(name, kernel.metadata.shared, instructions, sep=",", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
