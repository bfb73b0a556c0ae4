// The 16 bytes of a row that a lane brings to mma.sync. The order of the elements does not matter
// so long as both sides agree, so lanes simply load adjacent words.
#pragma once

#include "common/cuda/launch.cuh"
#include "quantized/cuda/launchers.h"

namespace torch_ops::quantized {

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

// 64 bytes deep.
template <MmaKind kKind>
__device__ void mma(int32_t (&sums)[4], const Words& low, const Words& high, const Words& a) {
  torch_ops::mma<kKind>(sums, low.at, high.at, a.at);
  torch_ops::mma<kKind>(sums, low.at + 2, high.at + 2, a.at + 2);
}

}  // namespace torch_ops::quantized
