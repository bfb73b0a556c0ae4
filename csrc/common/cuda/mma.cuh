// A warp's products on tensor cores (mma.sync): float16 and integers from sm_75 on, other
// floats from sm_80 on.
#pragma once

#include "common/cuda/launch.cuh"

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

// The same as they lie, from a shared_address.
__device__ inline Fragment load_blocks(uint32_t line) {
  Fragment out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])
               : "r"(line)
               : "memory");
  return out;
}

// An 8 x 8 block of which lane 4 group + member holds word `member` of line `group`.
__device__ inline uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

#if __CUDA_ARCH__ >= 800
#define TORCH_OPS_FLOAT_MMA(shape, type)                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b[0]), "r"(b[1]))
#else
#define TORCH_OPS_FLOAT_MMA(shape, type) __trap()
#endif

// 16 rows by 8 columns, 8 words deep. With lane = 4 group + member, a lane supplies words `member`
// and `member + 4`: of rows `group` and `group + 8` by turns, and of column `group`. sum[2 i + j]
// is row group + 8 i and column 2 member + j. Of a float it reads TF32's 11 bits.
template <class T = BFloat16>
__device__ void mma(float (&sum)[4], const Fragment& a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, BFloat16>) TORCH_OPS_FLOAT_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) TORCH_OPS_FLOAT_MMA("m16n8k8", "tf32");
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, Half>) TORCH_OPS_FLOAT_MMA("m16n8k16", "f16");
#else
#pragma unroll
  for (int half = 0; half < 2 && std::is_same_v<T, Half>; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.at[2 * half]), "r"(a.at[2 * half + 1]), "r"(b[half]));
  }
#endif
}

#undef TORCH_OPS_FLOAT_MMA

__device__ inline uint32_t pack(float low, float high) {
  uint32_t both = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
#else
  __trap();
#endif
  return both;
}

// The integer products, by the types of a and b. Bits counts the pairs of ones.
enum class MmaKind { SignedSigned, SignedUnsigned, UnsignedSigned, UnsignedUnsigned, Bits };

#if __CUDA_ARCH__ >= 800
#define TORCH_OPS_MMA(shape, types)                                \
  asm("mma.sync.aligned." shape ".row.col.s32." types              \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(low[0]), "r"(high[0]), "r"(low[1]), "r"(high[1]), "r"(a[0]), "r"(a[1]))
#define TORCH_OPS_BYTE_MMA(types) TORCH_OPS_MMA("m16n8k32", types ".s32")
#else
#define TORCH_OPS_MMA(shape, types, into, b, a)                                        \
  asm("mma.sync.aligned." shape ".row.col.s32." types " {%0,%1}, {%2}, {%3}, {%0,%1};" \
      : "+r"((into)[0]), "+r"((into)[1])                                               \
      : "r"(b), "r"(a))
#define TORCH_OPS_BYTE_MMA(types)                              \
  _Pragma("unroll") for (int i = 0; i < 4; ++i) TORCH_OPS_MMA( \
      "m8n8k16", types ".s32", sums + i / 2 * 2, (i < 2 ? low : high)[i % 2], a[i % 2])
#endif

// 16 rows of b by 8 rows of a, 32 bytes deep. With lane = 4 group + member, a lane supplies two
// words each of b's rows `group` (low) and `group + 8` (high) and of a's row `group`. sums[2 i + j]
// is for b's row group + 8 i and a's row 2 member + j.
template <MmaKind kKind>
__device__ void mma(int32_t (&sums)[4], const uint32_t* low, const uint32_t* high,
                    const uint32_t* a) {
  if constexpr (kKind == MmaKind::SignedSigned) TORCH_OPS_BYTE_MMA("s8.s8");
  if constexpr (kKind == MmaKind::SignedUnsigned) TORCH_OPS_BYTE_MMA("u8.s8");
  if constexpr (kKind == MmaKind::UnsignedSigned) TORCH_OPS_BYTE_MMA("s8.u8");
  if constexpr (kKind == MmaKind::UnsignedUnsigned) TORCH_OPS_BYTE_MMA("u8.u8");
  if constexpr (kKind == MmaKind::Bits) {
#if __CUDA_ARCH__ >= 800
    TORCH_OPS_MMA("m16n8k256", "b1.b1.s32.and.popc");
#else
    // Turing has only xor, and |b ^ a| = |b| + |a| - 2 |b & a|.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t b = (i < 2 ? low : high)[i % 2];
      int32_t ones[2] = {};
      int32_t differing[2] = {};
      TORCH_OPS_MMA("m8n8k128", "b1.b1.s32.xor.popc", ones, b, 0);
      TORCH_OPS_MMA("m8n8k128", "b1.b1.s32.xor.popc", ones, 0, a[i % 2]);
      TORCH_OPS_MMA("m8n8k128", "b1.b1.s32.xor.popc", differing, b, a[i % 2]);
      for (int j = 0; j < 2; ++j) sums[i / 2 * 2 + j] += (ones[j] - differing[j]) >> 1;
    }
#endif
  }
}

#undef TORCH_OPS_BYTE_MMA
#undef TORCH_OPS_MMA

}  // namespace torch_ops
