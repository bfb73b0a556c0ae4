// Element types and their dispatch, for kernels on either device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define TORCH_OPS_HD __host__ __device__
#else
#define TORCH_OPS_HD
#endif

namespace torch_ops {

TORCH_OPS_HD constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

template <class T>
TORCH_OPS_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TORCH_OPS_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// For integers too.
template <class T>
TORCH_OPS_HD constexpr bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

// The unsigned integer of T's size.
template <class T>
using Bits =
    std::conditional_t<sizeof(T) >= 4, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>,
                       std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

template <class To, class From>
TORCH_OPS_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The two 16-bit floats are storage only: kernels widen them, and compute in float.
struct Half {
  uint16_t bits;

  Half() = default;
  TORCH_OPS_HD explicit Half(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffffU;
    uint32_t rounded = 0x7e00;  // NaN
    if (magnitude < 0x38800000U) {
      // Subnormal. The floats next to 0.5 are 2^-24 apart, so this sum does the rounding.
      rounded = bit_cast<uint32_t>(std::fabs(value) + 0.5F) & 0x7ffU;
    } else if (magnitude <= 0x7f800000U) {
      rounded = lesser((magnitude - 0x38000000U + 0xfffU + (magnitude >> 13 & 1)) >> 13, 0x7c00U);
    }
    bits = static_cast<uint16_t>((bit_cast<uint32_t>(value) >> 16 & 0x8000U) | rounded);
#endif
  }
  TORCH_OPS_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    // Shifted into a float, the exponent is 112 too small; the product also normalises subnormals.
    const uint32_t magnitude = (bits & 0x7fffU) << 13;
    const auto finite = bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112F);
    const uint32_t special = magnitude >= 0x0f800000U ? 0x7f800000U : 0U;
    return bit_cast<float>(finite | special | (bits & 0x8000U) << 16);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  TORCH_OPS_HD explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<uint32_t>(value);
    const bool nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<uint16_t>(nan ? 0x7fc0U : (wide + 0x7fffU + (wide >> 16 & 1)) >> 16);
#endif
  }
  TORCH_OPS_HD explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The type that arithmetic on T is done in.
template <class T>
using Acc = std::conditional_t<kIsHalf<T>, float, T>;

template <class T>
TORCH_OPS_HD Acc<T> widen(T value) {
  return static_cast<Acc<T>>(value);
}

// N elements that are loaded and stored as one.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <class T>
TORCH_OPS_HD bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(T) == 0;
}

// What a kernel writes where bad input reached an output: NaN, or an integer type's minimum.
template <class T>
TORCH_OPS_HD T poison() {
  if constexpr (std::is_integral_v<T>) {
    return std::numeric_limits<T>::min();
  } else {
    return T(std::numeric_limits<Acc<T>>::quiet_NaN());
  }
}

enum class DType { UInt8, Int8, UInt16, Int16, Int32, Int64, Half, BFloat16, Float, Double };

// The 32- and 64-bit integers have one name each: kernels make them unsigned to let them wrap.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, uint8_t>) return DType::UInt8;
  if constexpr (std::is_same_v<T, int8_t>) return DType::Int8;
  if constexpr (std::is_same_v<T, uint16_t>) return DType::UInt16;
  if constexpr (std::is_same_v<T, int16_t>) return DType::Int16;
  if constexpr (std::is_integral_v<T> && sizeof(T) == 4) return DType::Int32;
  if constexpr (std::is_integral_v<T> && sizeof(T) == 8) return DType::Int64;
  if constexpr (std::is_same_v<T, Half>) return DType::Half;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::BFloat16;
  if constexpr (std::is_same_v<T, float>) return DType::Float;
  if constexpr (std::is_same_v<T, double>) return DType::Double;
}

// Calls body(T{}) for the T among Types that dtype names.
template <class... Types, class Body>
void dispatch(DType dtype, Body&& body) {
  if (!((dtype == dtype_of<Types>() && (body(Types{}), true)) || ...)) {
    throw std::logic_error("torch_ops: a kernel got a dtype that its operator should have refused");
  }
}

template <class Body>
void dispatch_floats(DType dtype, Body&& body) {
  dispatch<Half, BFloat16, float, double>(dtype, body);
}

}  // namespace torch_ops
