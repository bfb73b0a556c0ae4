// Numbers that carry their derivatives. A formula written once for plain and dual numbers gives its
// own gradient, and with dual numbers of dual numbers its second derivatives.
#pragma once

#include <concepts>

#include "common/scalar.h"

namespace torch_ops::continuous_conv {

template <std::floating_point T>
TORCH_OPS_HD T value_of(T x) {
  return x;
}

template <class N>
using ValueOf = decltype(value_of(std::declval<N>()));

// T is a float type or another Dual.
template <class T, int kSlopes = 3>
struct Dual {
  using Scalar = ValueOf<T>;

  T value;
  T slope[kSlopes];

  TORCH_OPS_HD Dual(T constant = T(0)) : value(constant), slope{} {}
  TORCH_OPS_HD Dual(Scalar constant)
    requires(!std::is_same_v<T, Scalar>)
      : Dual(T(constant)) {}

  TORCH_OPS_HD friend Scalar value_of(const Dual& x) { return value_of(x.value); }

  // With the slopes slope_of(0), slope_of(1) and so on.
  template <class SlopeOf>
  TORCH_OPS_HD static Dual of(const T& value, const SlopeOf& slope_of) {
    Dual out(value);
    for (int a = 0; a < kSlopes; ++a) out.slope[a] = slope_of(a);
    return out;
  }

  // f(x), given f and f' at x.value.
  TORCH_OPS_HD friend Dual chain(const Dual& x, const T& f, const T& derivative) {
    return of(f, [&](int a) { return derivative * x.slope[a]; });
  }

  // x / y, given that and 1 / y at their values.
  TORCH_OPS_HD friend Dual quotient(const Dual& x, const Dual& y, const T& ratio,
                                    const T& inverse) {
    return of(ratio, [&](int a) { return inverse * (x.slope[a] - ratio * y.slope[a]); });
  }

  TORCH_OPS_HD friend Dual operator-(const Dual& x) {
    return of(-x.value, [&](int a) { return -x.slope[a]; });
  }
  TORCH_OPS_HD friend Dual operator+(const Dual& x, const Dual& y) {
    return of(x.value + y.value, [&](int a) { return x.slope[a] + y.slope[a]; });
  }
  TORCH_OPS_HD friend Dual operator-(const Dual& x, const Dual& y) {
    return of(x.value - y.value, [&](int a) { return x.slope[a] - y.slope[a]; });
  }
  TORCH_OPS_HD friend Dual operator*(Scalar c, const Dual& x) {
    return of(c * x.value, [&](int a) { return c * x.slope[a]; });
  }
  TORCH_OPS_HD friend Dual operator*(const Dual& x, const Dual& y) {
    return of(x.value * y.value,
              [&](int a) { return y.value * x.slope[a] + x.value * y.slope[a]; });
  }
  TORCH_OPS_HD friend Dual operator/(const Dual& x, const Dual& y) {
    return quotient(x, y, x.value / y.value, T(1) / y.value);
  }
};

template <class N>
TORCH_OPS_HD N magnitude(const N& x) {
  if constexpr (std::is_floating_point_v<N>) {
    return std::fabs(x);
  } else {
    return value_of(x) < 0 ? -x : x;
  }
}

// On the GPU the quick functions are good to two units in the last place, and a tenth of the
// instructions.
template <std::floating_point T>
TORCH_OPS_HD T quick_quotient(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    float r;
    asm("div.approx.ftz.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
    return r;
  }
#endif
  return a / b;
}
template <class T, int kSlopes>
TORCH_OPS_HD Dual<T, kSlopes> quick_quotient(const Dual<T, kSlopes>& x, const Dual<T, kSlopes>& y) {
  return quotient(x, y, quick_quotient(x.value, y.value), quick_quotient(T(1), y.value));
}

// The square root. It is only ever taken of squared lengths, whose slopes are taken to be 0 at 0,
// and so near it that a second derivative would overflow.
template <bool kQuick = false, std::floating_point T>
TORCH_OPS_HD T root(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (kQuick && std::is_same_v<T, float>) {
    float r;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
  }
#endif
  return std::sqrt(x);
}
template <bool kQuick = false, class T, int kSlopes>
TORCH_OPS_HD Dual<T, kSlopes> root(const Dual<T, kSlopes>& x) {
  constexpr auto kLeast = static_cast<ValueOf<T>>(std::is_floating_point_v<T> ? 0 : 1e-12);
  const T r = root<kQuick>(x.value);
  return chain(x, r, value_of(r) > kLeast ? quick_quotient(T(0.5), r) : T(0));
}
template <class N>
TORCH_OPS_HD N quick_root(const N& x) {
  return root<true>(x);
}

constexpr double kPi = 3.141592653589793;

// sin(pi x)
template <std::floating_point T>
TORCH_OPS_HD T sin_pi(T x) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 4 ? sinpif(x) : sinpi(x);
#else
  return std::sin(T(kPi) * x);
#endif
}
template <class T, int kSlopes>
TORCH_OPS_HD Dual<T, kSlopes> sin_pi(const Dual<T, kSlopes>& x) {
  return chain(x, sin_pi(x.value), ValueOf<T>(kPi) * sin_pi(T(0.5) - x.value));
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
template <class T, int kSlopes>
TORCH_OPS_HD Dual<T, kSlopes> unit_atan(const Dual<T, kSlopes>& x) {
  return chain(x, unit_atan(x.value), quick_quotient(T(4 / kPi), T(1) + x.value * x.value));
}

}  // namespace torch_ops::continuous_conv
