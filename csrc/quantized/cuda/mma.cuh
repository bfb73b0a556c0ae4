// mma.sync on 16 rows of b and 8 rows of a, 32 bytes deep, from sm_75 on.
//
// With lane = 4 group + member, a lane supplies two words each of b's rows `group` and `group + 8`
// and of a's row `group`. The order of the elements does not matter so long as both sides agree, so
// lanes simply load adjacent words. sums[2 i + j] is for b's row group + 8 i and a's row 2 member +
// j.
#pragma once

#include "common/cuda.cuh"
#include "quantized/cuda/launchers.h"

namespace torch_ops {

using Words = Pack<uint32_t, 4>;

// Zeros from `bytes` on.
__device__ inline Words load_words(const uint8_t* row, int64_t at, int64_t bytes) {
  return at < bytes ? *reinterpret_cast<const Words*>(row + at) : Words{};
}

// The low or the high nibbles of each word, as signed bytes.
__device__ inline Words widened(const Words& packed, int part, bool is_signed) {
  const uint32_t sign = is_signed ? 0x08080808 : 0;
  Words out;
#pragma unroll
  for (int w = 0; w < 4; ++w)
    out.at[w] =
        (((packed.at[w] >> 4 * part & 0x0f0f0f0f) ^ sign) + (0x80808080 - sign)) ^ 0x80808080;
  return out;
}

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

template <Kind kKind>
__device__ void mma(int32_t (&sums)[4], const uint32_t* low, const uint32_t* high,
                    const uint32_t* a) {
  if constexpr (kKind == Kind::SignedSigned) TORCH_OPS_BYTE_MMA("s8.s8");
  if constexpr (kKind == Kind::SignedUnsigned) TORCH_OPS_BYTE_MMA("u8.s8");
  if constexpr (kKind == Kind::UnsignedSigned) TORCH_OPS_BYTE_MMA("s8.u8");
  if constexpr (kKind == Kind::UnsignedUnsigned) TORCH_OPS_BYTE_MMA("u8.u8");
  if constexpr (kKind == Kind::Bits) {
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

// 64 bytes deep.
template <Kind kKind>
__device__ void mma(int32_t (&sums)[4], const Words& low, const Words& high, const Words& a) {
  mma<kKind>(sums, low.at, high.at, a.at);
  mma<kKind>(sums, low.at + 2, high.at + 2, a.at + 2);
}

}  // namespace torch_ops
