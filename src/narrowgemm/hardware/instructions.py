"""Which narrow types each GPU takes natively, as far as Triton reaches them."""

from narrowgemm.hardware.target import Target, capability

_OCP, _FNUZ = ("e4m3", "e5m2"), ("e4m3fnuz", "e5m2fnuz")
_AMD_FP8 = {"gfx942": _FNUZ, "gfx950": _OCP, "gfx1200": _OCP, "gfx1201": _OCP}
_BLOCK_SCALES = {
    "sm_100": ("e8m0", "e4m3"),
    "sm_103": ("e8m0", "e4m3"),
    "sm_120": ("e8m0", "e4m3"),
    "gfx950": ("e8m0",),
}


def converts_fp8(target: Target) -> bool:
    """Whether it widens E4M3 and E5M2 by itself."""
    return capability(target) >= 89


def fp8_elements(target: Target) -> tuple[str, ...]:
    """What its FP8 tensor cores multiply."""
    return _OCP if converts_fp8(target) else _AMD_FP8.get(target.arch, ())


def block_scale_types(target: Target) -> tuple[str, ...]:
    """What its block-scaled instructions take: E8M0 for MX formats, and E4M3 for NVFP4."""
    return _BLOCK_SCALES.get(target.arch, ())


def block_scaled_homes(scale_type: str) -> str:
    return ", ".join(arch for arch, types in _BLOCK_SCALES.items() if scale_type in types)


def mixes_fp4_with_fp8(target: Target) -> bool:
    """Where it does not, FP4 codes become E4M3 on their way to the instruction, which is exact."""
    return target.arch != "sm_120"
