"""Programmatic dependent launch: a kernel starts before the previous one in its stream has ended.

That hides the time of a launch, which is much of a small kernel's.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from narrowgemm.hardware.target import Target, architecture_of


@functools.cache
def dependent_launch(device: torch.device) -> dict[str, bool]:
    """The keywords of a launch, for a kernel that starts with `follow_previous_kernel`."""
    if architecture_of(Target.of(device)).has_dependent_launch:
        return {"DEPENDENT": True, "launch_pdl": True}
    return {"DEPENDENT": False}  # AMD's backend refuses the other keyword


@triton.jit
def follow_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    """Every program must call it before it touches memory. It also lets the next kernel start."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
