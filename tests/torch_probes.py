"""Makes the call that a feature names, and says what torch really did with it."""

import json

import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_within_contract, integers, replaced

import narrowgemm as ng
from narrowgemm.formats.format import as_format, element_of

# Five blocks of 128, since torch's first interface happens to be right at multiples of four.
M, N, K, GROUPS = 128, 256, 640, 2
PLAIN = {"bf16": BF16, "fp16": FP16, "fp32": FP32}
SCALING_TYPES = {
    "tensor": F.ScalingType.TensorWise,
    "row": F.ScalingType.RowWise,
    16: F.ScalingType.BlockWise1x16,
    32: F.ScalingType.BlockWise1x32,
    128: F.ScalingType.BlockWise1x128,
    (128, 128): F.ScalingType.BlockWise128x128,
}
SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}
SWIZZLE = F.SwizzleType.SWIZZLE_32_4_4


def operand(format, device, *shape):
    return replaced(integers(format, *shape), global_scale=None).to(device)


def codes(x):
    return x.data.view(element_of(x.format).dtype or torch.uint8)


def swizzled(x):
    return x.with_scale_layout("swizzled").scale.view(SCALE_DTYPES[x.format.scale])


def scaled_mm(name, device):
    format = as_format(name)
    a = operand("fp8_1x128" if name == "fp8_128x128" else format, device, M, K)
    b = operand(format, device, N, K)
    if format.block in ("tensor", "row"):
        scale_a, scale_b = a.scale.reshape(-1, 1), b.scale.reshape(1, -1)
    elif format.scale == "fp32":
        scale_a = a.scale.T.contiguous().T
        padded = F.pad(b.scale, (0, -b.scale.shape[1] % 4))
        scale_b = b.scale.T.contiguous().T if format.block == 128 else padded.T
    else:
        scale_a, scale_b = swizzled(a), swizzled(b)
    if name in ("fp8_tensor", "fp8_row", "mxfp8", "nvfp4"):
        return torch._scaled_mm(codes(a), codes(b).T, scale_a, scale_b, out_dtype=BF16), a, b
    swizzles = [] if format.scale == "fp32" else [SWIZZLE, SWIZZLE]
    scales = scale_a, SCALING_TYPES[a.format.block], scale_b, SCALING_TYPES[format.block]
    return F.scaled_mm(codes(a), codes(b).T, *scales, *swizzles), a, b


def scaled_grouped_mm(name, device):
    format = as_format(name)
    a, b = operand(format, device, GROUPS * M, K), operand(format, device, GROUPS, N, K)
    if format.scale == "fp32":
        scale_a, scale_b, swizzles = a.scale.flatten(), b.scale.flatten(1), []
    else:  # each group is one band of 128 rows, so it is swizzled apart as it stands
        scale_a, scale_b = swizzled(a).view(GROUPS * M, -1), swizzled(b).view(GROUPS, -1)
        swizzles = [SWIZZLE, SWIZZLE]
    matrices, scaling = (codes(a), codes(b).mT), SCALING_TYPES[format.block]
    if name in ("fp8_tensor", "fp8_row", "mxfp8"):
        result = torch._scaled_grouped_mm(*matrices, scale_a, scale_b, ends(device), out_dtype=BF16)
    else:
        if name == "nvfp4":
            unit = torch.ones(GROUPS, device=device)
            scale_a, scale_b = [scale_a, unit], [scale_b, unit]
            scaling = [scaling, SCALING_TYPES["tensor"]]
        scales = scale_a, scaling, scale_b, scaling
        result = F.scaled_grouped_mm(*matrices, *scales, *swizzles, offs=ends(device))
    return result[M:], a[M:], b[1]


def grouped_mm(name, device):
    a, b = [integers(PLAIN[name], *shape).to(device) for shape in ((GROUPS * M, K), (GROUPS, N, K))]
    return F.grouped_mm(a, b.mT, offs=ends(device))[M:], a[M:], b[1]


def ends(device):
    return torch.tensor([M, GROUPS * M], dtype=torch.int32, device=device)


PROBES = {
    "torch.scaled_mm": scaled_mm,
    "torch.scaled_grouped_mm": scaled_grouped_mm,
    "torch.grouped_mm": grouped_mm,
}


def outcome(feature, device):
    """right, wrong, refused or lost, and torch's message."""
    path, _, name = feature.rpartition(".")
    try:
        result, a, b = PROBES[path](name, device)
        result = result.cpu()
    except (RuntimeError, ValueError) as error:
        return "refused" if still_works(device) else "lost", str(error)
    try:
        assert_within_contract(result, a, b, fp8_cores=isinstance(a, ng.ScaledTensor))
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def still_works(device):
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False


def write_outcomes(features, path):
    """To a file, since a kernel that traps floods the standard streams."""
    outcomes = {feature: outcome(feature, "cuda") for feature in features}
    with open(path, "w") as file:
        json.dump(outcomes, file)
