// An example of the "wgmma_asm.cuh" that wgmma_asm.py generates, to go with sample_instance.cuh.
#pragma once

template <>
DEVICE void wgmma_step<16>(float* acc, bool accumulate, const u32 (&fragments)[4][4],
                           u64 descriptor, u32 stride) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %8, 0;"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, {%9, %10, %11, %12}, %25, p, 1, 1, 0;"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, {%13, %14, %15, %16}, %26, 1, 1, 1, 0;"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, {%17, %18, %19, %20}, %27, 1, 1, 1, 0;"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, {%21, %22, %23, %24}, %28, 1, 1, 1, 0;"
      "}"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]), "+f"(acc[4]), "+f"(acc[5]),
        "+f"(acc[6]), "+f"(acc[7])
      : "r"(u32(accumulate)), "r"(fragments[0][0]), "r"(fragments[0][1]), "r"(fragments[0][2]),
        "r"(fragments[0][3]), "r"(fragments[1][0]), "r"(fragments[1][1]), "r"(fragments[1][2]),
        "r"(fragments[1][3]), "r"(fragments[2][0]), "r"(fragments[2][1]), "r"(fragments[2][2]),
        "r"(fragments[2][3]), "r"(fragments[3][0]), "r"(fragments[3][1]), "r"(fragments[3][2]),
        "r"(fragments[3][3]), "l"(descriptor + 0 * stride), "l"(descriptor + 1 * stride),
        "l"(descriptor + 2 * stride), "l"(descriptor + 3 * stride));
}
