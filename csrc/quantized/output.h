// From a sum to an element of the output, on either device.
#pragma once

#include "quantized/kernels.h"

namespace torch_ops::quantized {

// Floats round half to even on their way to an integer, and NaN becomes 0.
template <class To, class From>
TORCH_OPS_HD To saturated(From x) {
  if constexpr (!std::is_integral_v<To>) {
    return To(static_cast<Acc<To>>(x));
  } else if constexpr (std::is_integral_v<From> && sizeof(To) >= sizeof(From)) {
    return x;
  } else {
    constexpr To kLow = std::numeric_limits<To>::min();
    constexpr To kHigh = std::numeric_limits<To>::max();
    if constexpr (!std::is_integral_v<From>) x = is_nan(x) ? 0 : std::rint(x);
    return x >= static_cast<From>(kHigh)  ? kHigh
           : x <= static_cast<From>(kLow) ? kLow
                                          : static_cast<To>(x);
  }
}

// Calls body(T{}) for the output's type.
template <class Body>
TORCH_OPS_HD void with_output_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::UInt8:
      return body(uint8_t{});
    case DType::Int8:
      return body(int8_t{});
    case DType::Int16:
      return body(int16_t{});
    case DType::Int32:
      return body(int32_t{});
    case DType::Half:
      return body(Half{});
    case DType::BFloat16:
      return body(BFloat16{});
    case DType::Float:
      return body(float{});
    case DType::Double:
      return body(double{});
    default:
      return body(int64_t{});
  }
}

template <class Value>
TORCH_OPS_HD void store_value(const Output& out, int64_t m, int64_t n, Value value) {
  with_output_type(out.dtype, [&]<class T>(T) {
    static_cast<T*>(out.data)[m * out.columns + n] = saturated<T>(value);
  });
}

// For a sum that b's scale is already in.
template <class Real>
TORCH_OPS_HD void store_scaled(const Output& out, int64_t m, int64_t n, Real sum) {
  store_value(out, m, n, sum * out.a_scale.at<Real>(m, 0, 1) + out.bias.at<Real>(n, 0, 0));
}

TORCH_OPS_HD inline void store_sum(const Output& out, int64_t m, int64_t n, int64_t sum) {
  if (out.c.data != nullptr) {
    // It saturates too, at the ends of int64.
    constexpr int64_t kHigh = std::numeric_limits<int64_t>::max();
    const int64_t c = out.c[m * out.c_row_stride + n * out.c_column_stride];
    sum += sum > 0 ? lesser(c, kHigh - sum) : greater(c, -kHigh - 1 - sum);
  }
  if (!out.is_scaled()) return store_value(out, m, n, sum);
  if (out.wide)
    return store_scaled(out, m, n, static_cast<double>(sum) * out.b_scale.at<double>(n, 0, 1));
  store_scaled(out, m, n, static_cast<float>(sum) * out.b_scale.at<float>(n, 0, 1));
}

// The bits of a magnitude order as it does, with NaN above infinity.
template <class A>
TORCH_OPS_HD Bits<A> magnitude_bits(A x) {
  return bit_cast<Bits<A>>(x) << 1 >> 1;
}

template <class A>
TORCH_OPS_HD A row_scale(Bits<A> largest) {
  return greater(bit_cast<A>(largest) / 127, std::numeric_limits<A>::min());
}

}  // namespace torch_ops::quantized
