"""`quantize`."""

import torch
from torch import Tensor

from narrowgemm.enums import GroupAxis, GroupKind
from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.formats.format import Format, as_format, element_of
from narrowgemm.formats.layouts import check_layout
from narrowgemm.formats.rules import as_rule
from narrowgemm.operands.call import LONGEST_AXIS, check_groups, check_wide, is_too_long
from narrowgemm.operands.epilogue import check_scale_number
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.invariance import with_origin_of_scale
from narrowgemm.operands.scaled_tensor import ScaledTensor, from_tensors
from narrowgemm.operands.stored_bits import for_reading
from narrowgemm.ops.operator import Operator, are_plain
from narrowgemm.passes import quantize as quantize_pass
from narrowgemm.torch_internals import is_traced


def quantize(
    x: Tensor,
    format: Format | str,
    *,
    scale_rule: str | None = None,
    global_scale: Tensor | float | None = None,
    scale_layout: str = "linear",
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    groups: Groups | None = None,
) -> ScaledTensor:
    """Quantises along the last axis. Every device writes the same bytes.

    Values never raise: NaN or Inf makes every value that shares its scale dequantise to NaN.

    Args:
        x: bf16, fp16 or fp32. Each matrix of a stack gets its own tensor or global scale.
        format: a `Format` or its name.
        scale_rule: for E8M0 scales, "floor", "ceil", "rceil" (the default for 8 bits) or "even"
            (for fewer); for others "amax"; for NVFP4 also "four_over_six". For any, "mse" searches
            nearby scales for the least squared error.
        global_scale: what the result's values are multiplied by: a scalar, or one per matrix, row
            or group. If there are as many groups as rows, it is read as one per group. It is
            copied. Without it, formats with E4M3 scales take one from the amax.
        scale_layout: "linear" or "swizzled".
        rounding: "nearest" or "stochastic".
        generator: seeds stochastic rounding. By default, the one of x's device does.
        groups: gives each group of rows its own tensor or global scale. Rows in no group stay out
            of every amax, and become zeros.

    Example:
        >>> packed = ng.quantize(torch.tensor([[6.0, 2.9, -0.4, 0.0]]), "mxfp4")
        >>> packed.dequantize()
        tensor([[ 6.0000,  3.0000, -0.5000,  0.0000]])
    """
    format = as_format(format)
    as_rule(scale_rule, format)
    _check_values(x, groups)
    check_layout("scale_layout", scale_layout, format)
    require_one_of("rounding", rounding, ("nearest", "stochastic"))
    check_scale_number("global_scale", global_scale)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise wrong_type("generator", generator, "a torch.Generator")
    global_scale = global_scale.detach() if isinstance(global_scale, Tensor) else global_scale
    given = quantize_pass.global_scale_for("global_scale", global_scale, x.shape, x.device, groups)
    seed = draw_seed(generator, x.device) if rounding == "stochastic" else None
    arguments = (for_reading(x).detach(), format, scale_rule, given, scale_layout, seed, groups)
    if not is_traced() and are_plain([x] if given is None else [x, given]):
        result = _run(*arguments)[0]
    else:
        padding = -x.shape[-1] % element_of(format).pack_codes
        result = from_tensors(_QUANTIZE.dispatch(*arguments), (format, scale_layout, padding))
    return with_origin_of_scale(result, given is not None)


def _check_values(x: Tensor, groups: Groups | None) -> None:
    check_wide("x", x)
    if x.ndim == 0 or is_too_long(x.shape):
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected [..., K], with no axis beyond {LONGEST_AXIS}"
        )
    if groups is None:
        return
    check_groups(groups)
    if groups.axis != GroupAxis.m:
        raise ValueError(
            "groups divide K, along which no scale can follow them; expected groups of rows"
        )
    if groups.values.device != x.device:
        raise ValueError(f"groups is on {groups.values.device}; expected {x.device}, like x")
    count, masked = groups.values.shape[0], groups.kind == GroupKind.counts
    if x.ndim != (3 if masked else 2) or (masked and x.shape[0] != count):
        expected = f"[{count}, M, K] for masked groups" if masked else "[M, K] for ragged groups"
        raise ValueError(f"x has shape {tuple(x.shape)}; expected {expected}")


def draw_seed(generator: torch.Generator | None, device: torch.device) -> Tensor:
    if generator is None:
        return torch.randint(2**31, (2,), device=device)
    return torch.randint(2**31, (2,), generator=generator, device=generator.device).to(device)


def _run(
    x: Tensor,
    format: Format,
    scale_rule: str | None,
    global_scale: Tensor | None,
    scale_layout: str,
    seed: Tensor | None,
    groups: Groups | None,
) -> list[ScaledTensor]:
    rule = as_rule(scale_rule, format)
    return [quantize_pass.quantize(x, format, rule, global_scale, scale_layout, seed, groups)]


def _allocate(
    x: Tensor,
    format: Format,
    scale_rule: str | None,
    global_scale: Tensor | None,
    scale_layout: str,
    seed: Tensor | None,
    groups: Groups | None,
) -> list[ScaledTensor]:
    return [quantize_pass.allocate(x, format, global_scale, scale_layout, groups)]


_QUANTIZE = Operator("quantize", _run, _allocate)
