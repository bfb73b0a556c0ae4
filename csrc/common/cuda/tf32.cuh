// float32's accuracy from tensor cores, which multiply only TF32's 11 bits: a number is the sum of
// those and a low part.
#pragma once

#include "common/cuda/mma.cuh"

namespace torch_ops {

__device__ inline float truncated(float x) {
  return __uint_as_float(__float_as_uint(x) & 0xffffe000U);
}

__device__ inline uint32_t to_tf32(float x) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}

// The same, but it stays finite.
__device__ inline float rounded(float x) {
  const float nearest = truncated(__uint_as_float(to_tf32(x)));
  return isfinite(nearest) ? nearest : truncated(x);
}

// TF32 ends at 2^-136, where float32 goes on to 2^-149. So operands that are tiny throughout are
// multiplied by this, and their sums divided.
constexpr float kLift = 0x1p32F;

// Whether a number is at least 2^-95, or one of those whose joint bits these are.
__device__ inline bool is_sizable(uint32_t bits) {
  return (bits & 0x70000000U) != 0;
}

__device__ inline bool is_tiny(uint32_t bits) {
  return (bits << 1) - 1 < 0x20000000U - 1;  // neither sizable nor 0
}

// The two products with a low part need only 8 bits, so one bfloat16 mma of these words makes both:
// a b = mma<float>(high part of a, b) + mma<BFloat16>(left_rest(a), right_rest(b)), to 20 bits at
// worst. The halving keeps the largest floats from rounding to infinity.
__device__ inline uint32_t left_rest(float a, float high) {
  return pack(2 * (a - high), high / 2);
}

__device__ inline uint32_t right_rest(float b) {
  return pack(b / 2, 2 * (b - truncated(b)));
}

}  // namespace torch_ops
