// Numbers that carry their derivatives by three variables. A formula written once for plain and
// dual numbers gives its own gradient.
#pragma once

#include "common/scalar.h"

namespace torch_ops::continuous_conv {

template <class T>
struct Dual {
  T value;
  T slope[3];

  TORCH_OPS_HD Dual(T constant = 0) : value(constant), slope{} {}

  // f(x), given f and f' at x.value.
  TORCH_OPS_HD friend Dual chain(const Dual& x, T f, T derivative) {
    Dual out(f);
    for (int a = 0; a < 3; ++a) out.slope[a] = derivative * x.slope[a];
    return out;
  }

  // f(x, y), given f and its two partial derivatives.
  TORCH_OPS_HD friend Dual chain(const Dual& x, const Dual& y, T f, T by_x, T by_y) {
    Dual out(f);
    for (int a = 0; a < 3; ++a) out.slope[a] = by_x * x.slope[a] + by_y * y.slope[a];
    return out;
  }

  TORCH_OPS_HD friend Dual operator-(const Dual& x) { return chain(x, -x.value, -1); }
  TORCH_OPS_HD friend Dual operator+(const Dual& x, const Dual& y) {
    return chain(x, y, x.value + y.value, 1, 1);
  }
  TORCH_OPS_HD friend Dual operator-(const Dual& x, const Dual& y) {
    return chain(x, y, x.value - y.value, 1, -1);
  }
  TORCH_OPS_HD friend Dual operator*(T c, const Dual& x) { return chain(x, c * x.value, c); }
  TORCH_OPS_HD friend Dual operator*(const Dual& x, const Dual& y) {
    return chain(x, y, x.value * y.value, y.value, x.value);
  }
  TORCH_OPS_HD friend Dual operator/(const Dual& x, const Dual& y) {
    const T ratio = x.value / y.value;
    const T inverse = 1 / y.value;
    return chain(x, y, ratio, inverse, -ratio * inverse);
  }
};

template <class T>
TORCH_OPS_HD T value_of(T x) {
  return x;
}
template <class T>
TORCH_OPS_HD T value_of(const Dual<T>& x) {
  return x.value;
}

template <class N>
using ValueOf = decltype(value_of(N{}));

template <class N>
TORCH_OPS_HD N magnitude(const N& x) {
  if constexpr (std::is_floating_point_v<N>) return std::fabs(x);
  return value_of(x) < 0 ? -x : x;
}

// The square root. It is only ever taken of squared lengths, whose slope at 0 is taken to be 0.
template <class T>
TORCH_OPS_HD T root(T x) {
  return std::sqrt(x);
}
template <class T>
TORCH_OPS_HD Dual<T> root(const Dual<T>& x) {
  const T r = std::sqrt(x.value);
  return chain(x, r, r > 0 ? T(0.5) / r : 0);
}

// On the GPU these two are good to two units in the last place, and a tenth of the instructions.
template <class N>
TORCH_OPS_HD N quick_root(const N& x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<N, float>) {
    float r;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
  }
#endif
  return root(x);
}
template <class N>
TORCH_OPS_HD N quick_quotient(const N& a, const N& b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<N, float>) {
    float r;
    asm("div.approx.ftz.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
    return r;
  }
#endif
  return a / b;
}

#ifdef __CUDA_ARCH__
__device__ inline Dual<float> quick_root(const Dual<float>& x) {
  const float r = quick_root(x.value);
  return chain(x, r, r > 0 ? quick_quotient(0.5F, r) : 0);
}
__device__ inline Dual<float> quick_quotient(const Dual<float>& x, const Dual<float>& y) {
  const float ratio = quick_quotient(x.value, y.value), inverse = quick_quotient(1.0F, y.value);
  return chain(x, y, ratio, inverse, -ratio * inverse);
}
#endif

constexpr double kPi = 3.141592653589793;

// sin(pi x)
template <class T>
TORCH_OPS_HD T sin_pi(T x) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 4 ? sinpif(x) : sinpi(x);
#else
  return std::sin(T(kPi) * x);
#endif
}
template <class T>
TORCH_OPS_HD Dual<T> sin_pi(const Dual<T>& x) {
  return chain(x, sin_pi(x.value), T(kPi) * sin_pi(T(0.5) - x.value));
}

// atan(x) / (pi / 4), for |x| <= 1. The float version is a minimax fit with a relative error of
// 1.6e-8, which vectorises where the library's does not.
TORCH_OPS_HD inline double unit_atan(double x) {
  return std::atan(x) * (4 / kPi);
}
TORCH_OPS_HD inline float unit_atan(float x) {
  const float s = x * x;
  const float high =
      0.135484532F +
      s * (-0.0955475473F + s * (0.0543564174F + s * (-0.0204591452F + s * 0.00362857513F)));
  return x *
         (1.27323953F + s * (-0.424409871F + s * (0.254553934F + s * (-0.180846405F + s * high))));
}
template <class T>
TORCH_OPS_HD Dual<T> unit_atan(const Dual<T>& x) {
  return chain(x, unit_atan(x.value), quick_quotient(T(4 / kPi), 1 + x.value * x.value));
}

}  // namespace torch_ops::continuous_conv
