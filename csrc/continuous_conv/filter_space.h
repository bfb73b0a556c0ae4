// Coordinate mappings and windows, as functions of q = 2 displacement / extent, in which the
// filter's support is the unit ball. N is a float type or a Dual of one. The formulas choose
// between values and never return early, so that a loop over edges vectorises.
#pragma once

#include "continuous_conv/dual.h"
#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {

template <class N>
struct Vector {
  N x, y, z;

  TORCH_OPS_HD const N& operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
  TORCH_OPS_HD Vector operator-(const Vector& v) const { return {x - v.x, y - v.y, z - v.z}; }
  TORCH_OPS_HD N squared_norm() const { return x * x + y * y + z * z; }
};

// q as the three variables of its Duals.
template <class T>
TORCH_OPS_HD Vector<Dual<T>> variables(const Vector<T>& q) {
  Vector<Dual<T>> out{q.x, q.y, q.z};
  out.x.slope[0] = out.y.slope[1] = out.z.slope[2] = T(1);
  return out;
}

// Stretches each ray until the unit sphere lies on the cube.
template <class N>
TORCH_OPS_HD Vector<N> map_radial(const Vector<N>& q) {
  const auto larger = [](const N& a, const N& b) { return value_of(a) < value_of(b) ? b : a; };
  const N reach = larger(larger(magnitude(q.x), magnitude(q.y)), magnitude(q.z));
  const N stretch = value_of(reach) < ValueOf<N>(1e-8) ? N(0) : root(q.squared_norm()) / reach;
  return {stretch * q.x, stretch * q.y, stretch * q.z};
}

// Ball to cylinder, then disc to square (Griepentrog et al., 2008). The first step scales x and y
// alike, so the second needs only its new radius and can take the angle from q.
template <class N>
TORCH_OPS_HD Vector<N> map_volume_preserving(const Vector<N>& q) {
  using T = ValueOf<N>;
  constexpr T kTiny = T(1e-12);
  const N rho2 = q.x * q.x + q.y * q.y;
  const N n2 = rho2 + q.z * q.z;
  const N n = quick_root(n2);
  const bool cap = T(1.25) * value_of(q.z) * value_of(q.z) > value_of(rho2);
  const N z = cap ? (value_of(q.z) < 0 ? -n : n) : T(1.5) * q.z;
  const N sigma2 = cap ? quick_quotient(T(3) * n, n + magnitude(q.z)) * rho2 : n2;

  const bool along_x = magnitude(value_of(q.y)) <= magnitude(value_of(q.x));
  const N major = along_x ? q.x : q.y;
  const N minor = along_x ? q.y : q.x;
  const N sigma = quick_root(sigma2);
  const N a = value_of(major) < 0 ? -sigma : sigma;
  const N b = a * unit_atan(quick_quotient(minor, major));
  const bool at_centre = value_of(n2) < kTiny;
  const bool on_axis = at_centre | (value_of(sigma2) < kTiny);
  return {on_axis ? N(0) : along_x ? a : b, on_axis ? N(0) : along_x ? b : a, at_centre ? N(0) : z};
}

// Into the cube [-1, 1]^3.
template <class N>
TORCH_OPS_HD Vector<N> map_to_cube(Mapping mapping, const Vector<N>& q) {
  if (mapping == Mapping::Radial) return map_radial(q);
  if (mapping == Mapping::VolumePreserving) return map_volume_preserving(q);
  return q;
}

// Each window is 1 at the centre, and 0 on the unit sphere and beyond.
template <class N>
TORCH_OPS_HD N window_at(Window window, const Vector<N>& q) {
  using T = ValueOf<N>;
  if (window == Window::None) return N(1);
  const N r2 = q.squared_norm();
  if (!(value_of(r2) < 1)) return N(0);
  if (window == Window::Poly6) return (N(1) - r2) * (N(1) - r2) * (N(1) - r2);
  const N r = quick_root(r2);
  const N s = N(1) - r;
  switch (window) {
    case Window::Spiky:
      return s * s * s;
    case Window::Cosine: {
      const N half_wave = sin_pi(T(0.5) * s);  // (1 + cos(pi r)) / 2 would cancel near the rim
      return half_wave * half_wave;
    }
    case Window::CubicSpline:
      return value_of(r) < T(0.5) ? N(1) - T(6) * r2 * s : T(2) * s * s * s;
    case Window::Wendland:
      return s * s * s * s * (N(1) + T(4) * r);
    default:
      return s;
  }
}

}  // namespace torch_ops::continuous_conv
