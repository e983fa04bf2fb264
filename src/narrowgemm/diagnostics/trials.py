"""`Trial`: one product on one kernel, compared with the reference, which runs on the CPU."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from narrowgemm import reference
from narrowgemm.diagnostics.specs import (
    Arrangement,
    Kind,
    OperandFactory,
    ProductSpec,
    kind_name,
    meta_operand,
)
from narrowgemm.dispatch import Plan
from narrowgemm.formats.rules import output_rule
from narrowgemm.hardware.target import Target
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.ops.products import explain, gemm, grouped_gemm
from narrowgemm.ops.quantization import quantize
from narrowgemm.testing import assert_gemm_close, integer_operand
from narrowgemm.testing.bounds import Expectation
from narrowgemm.testing.closeness import mismatch
from narrowgemm.torch_internals import pytree

_ADDENDS, _SILU = "bias, alpha, beta and c", "gated silu"
# Each entry is the result's dtype and its epilogue. Powers of two keep integer products exact.
EPILOGUES: dict[str, tuple[torch.dtype | None, Epilogue]] = {
    "bf16 result": (torch.bfloat16, Epilogue()),
    _ADDENDS: (torch.float32, Epilogue(0.25)),
    "gated relu, to mxfp4": (
        None,
        Epilogue(activation=Gated("relu", layout="interleaved"), out_format="mxfp4"),
    ),
    "fp32 result": (torch.float32, Epilogue()),
    _SILU: (torch.float32, Epilogue(2.0**-6, activation=Gated("silu"))),
    "relu, to e4m3": (torch.float8_e4m3fn, Epilogue(2.0, activation="relu")),
    "to swizzled nvfp4": (
        None,
        Epilogue(out_format="nvfp4", out_global_scale=0.5, out_scale_layout="swizzled"),
    ),
}
# The accumulator is exact, so this covers only an exponential, a division and two products in fp32.
_SILU_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Trial:
    kernel: str
    product: ProductSpec
    precision: str = "high"
    epilogue: str = "bf16 result"  # a key of EPILOGUES

    @property
    def subject(self) -> str:
        return self.kernel

    def __str__(self) -> str:
        product = self.product
        words = [f"{kind_name(product.a)} x {kind_name(product.b)}"]
        words += ["x".join(map(str, product.size)), product.layout, self.epilogue]
        words += ["swizzled scales"] * (product.scale_layout == "swizzled")
        return "; ".join([*words, f"precision {self.precision}"])

    def plan(self, target: Target) -> Plan:
        """Raises UnsupportedError where the kernel refuses."""
        return explain(**self._arguments(meta_operand, "meta"), **self._options(), target=target)

    def fault(self, device: torch.device) -> str | None:
        """What is wrong with the kernel's result, if anything.

        Small integers must come out exactly, and Gaussian values within the error bound.
        Both have the same shapes and types, so that one compiled kernel serves them.
        """
        torch.manual_seed(0)
        arguments = self._arguments(integer_operand, "cpu")
        truth = (reference.gemm if _is_dense(arguments) else reference.grouped_gemm)(**arguments)
        results = self._run(arguments, device)
        for result, values in zip(_each(results), _each(truth), strict=True):
            found = result.dequantize() if isinstance(result, ScaledTensor) else result
            if fault := mismatch(found, self._expectation(values)):
                return f"On integers, {fault}"

        dtype, epilogue = EPILOGUES[self.epilogue]
        if dtype is None or isinstance(epilogue.activation, Gated):
            return None
        arguments = self._arguments(gaussian_operand, "cpu")
        try:
            assert_gemm_close(self._run(arguments, device), **arguments, precision=self.precision)
        except AssertionError as error:
            return f"On Gaussian values, {error}"
        return None

    def _options(self) -> dict[str, Any]:
        dtype = EPILOGUES[self.epilogue][0]
        return {"out_dtype": dtype, "precision": self.precision, "backend": self.kernel}

    def _arguments(self, make: OperandFactory, device: str) -> dict[str, Any]:
        arguments, epilogue = self.product.arguments(make, device), EPILOGUES[self.epilogue][1]
        if self.epilogue != _ADDENDS:
            return arguments | {"epilogue": epilogue}
        (m, n, _), layout = self.product.size, self.product.layout
        if layout == Arrangement.list:
            shapes = [(len(a), len(b)) for a, b in zip(arguments["a"], arguments["b"], strict=True)]
            c: Any = [make(torch.bfloat16, shape) for shape in shapes]
            bias: Any = [make(torch.bfloat16, shape[1:]) for shape in shapes]
        else:
            each = () if layout == Arrangement.dense else (self.product.matrices,)
            c = make(torch.bfloat16, (m, n) if layout.has_one_result else (*each, m, n))
            bias = make(torch.bfloat16, (*each, n))
        return arguments | {"bias": bias, "epilogue": replace(epilogue, beta=-0.5, c=c)}

    def _run(self, arguments: dict[str, Any], device: torch.device) -> Any:
        epilogue = arguments["epilogue"]
        moved = moved_to(arguments, device)
        moved["epilogue"] = replace(epilogue, c=moved_to(epilogue.c, device))
        multiply: Any = gemm if _is_dense(arguments) else grouped_gemm
        return moved_to(multiply(**moved, **self._options()), torch.device("cpu"))

    def _expectation(self, values: Tensor) -> Expectation:
        dtype, epilogue = EPILOGUES[self.epilogue]
        never = torch.zeros_like(values, dtype=torch.bool)
        if self.epilogue == _SILU:
            return Expectation(values, _SILU_TOLERANCE * (1 + values.abs()), never)
        if dtype is None:
            format: Any = epilogue.out_format
            rule, global_scale = output_rule(format), epilogue.out_global_scale
            packed = quantize(values.float(), format, scale_rule=rule, global_scale=global_scale)
            rounded = packed.dequantize()
        else:  # exact in fp32, so they are rounded only once
            largest = torch.finfo(dtype).max
            rounded = values.clamp(-largest, largest).to(dtype)
        return Expectation(rounded.double(), torch.zeros_like(values), never)


def gaussian_operand(kind: Kind, shape: tuple[int, ...]) -> Operand:
    values = torch.randn(shape) * (torch.rand(*shape[:-1], 1) + 0.25)
    if isinstance(kind, torch.dtype):
        return values.to(kind)
    return quantize(values, kind, global_scale=0.003 if kind.scale == "e4m3" else None)


def _is_dense(arguments: dict[str, Any]) -> bool:
    return "groups" not in arguments and not isinstance(arguments["a"], list)


def _each(results: Any) -> list[Any]:
    return results if isinstance(results, list) else [results]


def moved_to(tree: Any, device: torch.device) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)
