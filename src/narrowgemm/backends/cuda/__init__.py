"""Our tuned NVIDIA kernels, for FP4 and FP8 weights in checkpoint layout.

Tiles depend on a problem's rows only by their power of two, so that no other number of them
compiles anything.
"""

from narrowgemm.backends.cuda.kernels import Mma, PingPong, Wgmma

KERNELS = (Mma(), Wgmma(), PingPong())
