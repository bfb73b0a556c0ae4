// The numbers of the fused kernels. Every type is multiplied as float16, scaled by powers of two:
// in one part for 11 bits, or in a high and a low part for 22. docs/kernels.md has the argument.
#pragma once

#include <cuda_fp16.h>

#include "common/cuda/mma.cuh"
#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv::fused {

// The exponent of zero, and of what is not finite. A sum of a few exponents keeps that meaning.
constexpr int kNothing = -(1 << 20);

TORCH_OPS_HD inline bool is_something(int exponent) {
  return exponent > kNothing / 2;
}

// Of a number that is not negative: -127 for 0, and 128 for infinity and NaN.
__device__ inline int ilog2(float x) {
  return static_cast<int>(__float_as_uint(x) >> 23) - 127;
}

// floor(log2 |x|)
__device__ inline int exponent_of(float x) {
  const bool is_subnormal = fabsf(x) < 0x1p-126F;
  const int field = __float_as_uint(is_subnormal ? x * 0x1p32F : x) >> 23 & 0xff;
  return field == 0 || field == 0xff ? kNothing : field - (is_subnormal ? 127 + 32 : 127);
}

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

// x 2^shift
__device__ inline float scaled(float x, int shift) {
  shift = max(min(shift, 252), -252);
  return x * power_of_two(shift >> 1) * power_of_two(shift - (shift >> 1));
}

// Scaled operands have at most this exponent, one less than float16 allows.
constexpr int kTop = 14;

// A point's values lie in lines of eight vectors, each of kWords words: the high parts of
// kVectorChannels channels, then their low parts. A line holds a group of channels.
template <int kParts_, int kWords_>
struct Format {
  static constexpr int kParts = kParts_;
  static constexpr int kWords = kWords_;
  static constexpr int kVectorChannels = 2 * kWords / kParts;
  static constexpr int kGroupChannels = 8 * kVectorChannels;
  using Words = Pack<uint32_t, kWords>;

  // In one part, features and weights share float16's range, so their sums need no scaling.
  static constexpr int kFeatureTop = kParts == 1 ? 5 : kTop;
  static constexpr int kWeightTop = kParts == 1 ? kTop - kFeatureTop : kTop + 1;
};

// Vector v of a line is at first_vector(point) ^ v. Four lines that a warp reads together then meet
// in the same bank of L1 only by chance, which halves the time of a gather.
__device__ inline uint32_t first_vector(uint32_t point, int words) {
  return 8 * point | (words == 4 ? point & 3 : words == 2 ? (point & 2) : 0) * 2;
}

// Calls body(T{}, Format{}) for the type of the values, and a plan's format.
template <class Body>
void dispatch_format(DType dtype, const FusedPlan& plan, const Body& body) {
  const auto by_words = [&]<int kParts, class T>(T, std::integral_constant<int, kParts>) {
    if (plan.words == 1) return body(T{}, Format<kParts, 1>{});
    if (plan.words == 2) return body(T{}, Format<kParts, 2>{});
    body(T{}, Format<kParts, 4>{});
  };
  if (plan.parts == 2) return by_words(float{}, std::integral_constant<int, 2>{});
  dispatch<Half, BFloat16, float>(dtype,
                                  [&](auto t) { by_words(t, std::integral_constant<int, 1>{}); });
}

// From global memory that no kernel is writing.
template <class T>
__device__ T load_read_only(const T* at) {
  using Raw = std::conditional_t<sizeof(T) == 16, uint4,
                                 std::conditional_t<sizeof(T) == 8, uint2, uint32_t>>;
  return bit_cast<T>(__ldg(reinterpret_cast<const Raw*>(at)));
}

// The same without a branch. If not `wanted`, the value stays.
template <class T>
__device__ void load_if(bool wanted, const T* at, T& value) {
  auto words = bit_cast<Pack<uint32_t, sizeof(T) / 4>>(value);
#define LOAD_IF(flag, load, ...)                                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; @p ld.global.nc." load "; }" \
               : __VA_ARGS__                                                             \
               : "l"(__cvta_generic_to_global(at)), "r"(int{wanted}))

  uint32_t* w = words.at;
  if constexpr (sizeof(T) == 4) LOAD_IF("%2", "u32 %0, [%1]", "+r"(w[0]));
  if constexpr (sizeof(T) == 8) LOAD_IF("%3", "v2.u32 {%0,%1}, [%2]", "+r"(w[0]), "+r"(w[1]));
  if constexpr (sizeof(T) == 16)
    LOAD_IF("%5", "v4.u32 {%0,%1,%2,%3}, [%4]", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
#undef LOAD_IF
  value = bit_cast<T>(words);
}

// Two numbers as one word for each part.
template <int kParts>
__device__ Pack<uint32_t, kParts> split(float first, float second) {
  const __half2 high = __floats2half2_rn(first, second);
  Pack<uint32_t, kParts> parts{bit_cast<uint32_t>(high)};
  if constexpr (kParts == 2)
    parts.at[1] = bit_cast<uint32_t>(
        __floats2half2_rn(first - __low2float(high), second - __high2float(high)));
  return parts;
}

// sums += a b, with both as mma.sync takes them. Tensor cores truncate as they add, so for
// float32's accuracy the small products go first, and the total is added with rounding.
template <bool kFromZero = false, int kParts>
__device__ void add_product(float (&sums)[4], const Fragment (&a)[kParts],
                            const uint32_t (&b)[kParts][2]) {
  if constexpr (kParts == 1) {
    mma<Half>(sums, a[0], b[0]);
  } else {
    float product[4] = {};
    mma<Half>(product, a[1], b[0]);
    mma<Half>(product, a[0], b[1]);
    mma<Half>(product, a[0], b[0]);
    for (int i = 0; i < 4; ++i) sums[i] = kFromZero ? product[i] : sums[i] + product[i];
  }
}

// Sixteen lines as the right operand of products whose depth runs over the lines. With lane =
// 4 group + member, a lane holds vector `group` of the lines at mma.sync's depths
// 2 member + {0, 1, 8, 9}.
template <class F>
struct SixteenLines {
  typename F::Words vectors[4];

  // The lane's parts of eight columns for each channel of a vector.
  using Columns = uint32_t[F::kVectorChannels][F::kParts][2];

  // All global loads share one counter. So this waits for them here, before more are started, and
  // the compiler may not put it off.
  __device__ void take(Columns& b) const {
#pragma unroll
    for (int at = 0; at < 4 * F::kWords; ++at) {
      const int half = at / 2;
      const typename F::Words* pair = vectors + at % 2 * 2;
      asm volatile("prmt.b32 %0, %1, %2, %3;"
                   : "=r"(b[half % F::kVectorChannels][half / F::kVectorChannels][at % 2])
                   : "r"(pair[0].at[half / 2]), "r"(pair[1].at[half / 2]),
                     "r"(half % 2 == 0 ? 0x5410 : 0x7632));
    }
  }
};

}  // namespace torch_ops::continuous_conv::fused
