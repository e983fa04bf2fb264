"""From a call to the problems that dispatch chooses among. Nothing here touches a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.backends.base import largest
from narrowgemm.dispatch import Forms, Plan, choose
from narrowgemm.enums import Layout
from narrowgemm.formats.format import Format, as_format
from narrowgemm.hardware.target import Target
from narrowgemm.operands.call import Call, Result, layout_of
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.normal_form import empty_scaled, is_writable, normalize
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.passes.quantize import global_scale_for
from narrowgemm.problem import describe

_META = torch.device("meta")


def out_format_of(call: Call) -> Format | None:
    format = call.epilogue.out_format
    return None if format is None else as_format(format)


def row_groups_of(call: Call) -> Groups | None:
    """The groups that divide the result's rows."""
    return None if layout_of(call) == Layout.k_grouped else call.groups


def out_global_scale_of(call: Call, result: Result) -> Tensor | None:
    given = call.epilogue.out_global_scale
    return global_scale_for(
        "out_global_scale", given, result.shape, call.a.device, row_groups_of(call)
    )


def scaled_result(call: Call, result: Result, device: torch.device) -> ScaledTensor:
    """What a fused epilogue fills."""
    format, layout = out_format_of(call), call.epilogue.out_scale_layout
    assert format is not None
    return empty_scaled(format, result.shape, device, out_global_scale_of(call, result), layout)


def writes_in_place(call: Call) -> bool:
    return call.out is not None and is_writable(call)


def forms_of(call: Call, result: Result) -> Forms:
    out = (
        call.out
        if writes_in_place(call)
        else torch.empty(result.shape, dtype=result.dtype, device=_META)
    )
    plain = describe(normalize(call._replace(out=out)))
    if not _can_fuse(call) or 0 in (plain.matrices, *result.shape):
        return Forms(plain)
    return Forms(plain, describe(normalize(call._replace(out=scaled_result(call, result, _META)))))


def explain_calls(calls: Sequence[Call], results: Sequence[Result], target: Target) -> Plan:
    forms = [forms_of(call, result) for call, result in zip(calls, results, strict=True)]
    kernel, rejected = choose(forms, target, calls[0].backend)
    problem = largest([each.for_kernel(kernel) for each in forms])
    details = [kernel.details(problem, target)]
    if problem.batch_invariant:
        details.append("batch-invariant")
    if out_format_of(calls[0]) is not None and problem.out.format is None:
        details.append("then a pass that quantises the result")
    return Plan(kernel.backend, kernel.name, rejected, "; ".join(filter(None, details)))


def _can_fuse(call: Call) -> bool:
    """Whether an epilogue can quantise the result: no scale may depend on another tile."""
    format = out_format_of(call)
    if format is None or not isinstance(format.block, int):
        return False
    return format.scale != "e4m3" or call.epilogue.out_global_scale is not None
