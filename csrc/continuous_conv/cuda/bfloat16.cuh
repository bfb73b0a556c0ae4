// A warp's bfloat16 products, from sm_80 on.
#pragma once

#include "common/cuda.cuh"

namespace torch_ops {

// Eight values: a line of an 8 x 8 block in memory, or a lane's part of a 16 x 16 operand.
using Fragment = Pack<uint32_t, 4>;

// Four 8 x 8 blocks, transposed. Lanes 8 b to 8 b + 7 name the lines of block b.
__device__ inline Fragment load_transposed(const void* line) {
  Fragment out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])
               : "r"(shared_address(line))
               : "memory");
  return out;
}

// 16 x 16 times 16 x 8.
__device__ inline void mma(float (&sum)[4], const Fragment& a, const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b[0]), "r"(b[1]));
#else
  __trap();
#endif
}

__device__ inline uint32_t pack(float low, float high) {
  uint32_t both = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
#else
  __trap();
#endif
  return both;
}

}  // namespace torch_ops
