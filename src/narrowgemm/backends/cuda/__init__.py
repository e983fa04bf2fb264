"""Our tuned NVIDIA kernels, for FP4 and FP8 weights in checkpoint layout.

A tile depends on M only through the next power of two, so a warm-up over the powers of two
compiles every kernel that any M needs.
"""

from narrowgemm.backends.cuda.kernels import Mma, PingPong, Wgmma

KERNELS = (Mma(), Wgmma(), PingPong())
