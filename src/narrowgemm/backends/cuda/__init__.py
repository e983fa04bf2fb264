"""Our tuned NVIDIA kernels, for FP4 and FP8 weights in checkpoint layout.

Tiles come from fixed sets, so however many token counts a process meets, it compiles a bounded
number of kernels.
"""

from narrowgemm.backends.cuda.kernels import Mma, Multistage, PingPong, Wgmma

KERNELS = (Mma(), Wgmma(), PingPong())
MULTISTAGE = Multistage()
