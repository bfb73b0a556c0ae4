// An edge under the geometry's motions. Its quantities are jets: numbers that carry their
// derivative along each motion, and along both.
#pragma once

#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

template <class A, int kMotions>
using Jet = std::conditional_t<kMotions == 0, A,
                               std::conditional_t<kMotions == 1, Dual<A, 1>, Dual<Dual<A, 1>, 1>>>;

// Along all motions. Without any, it is the number itself.
template <class J>
TORCH_OPS_HD ValueOf<J> derivative_of(const J& x) {
  if constexpr (std::is_floating_point_v<J>) {
    return x;
  } else {
    return derivative_of(x.slope[0]);
  }
}

template <class A, int kMotions>
struct MovedEdge {
  using J = Jet<A, kMotions>;
  Vector<J> q;
  Vector<J> scale;     // 2 / extent
  Vector<J> offset{};  // its change

  // `at` indexes the motion as the weights.
  TORCH_OPS_HD MovedEdge(const Geometry& g, const Edge<A>& edge, int64_t at)
      : q{edge.q.x, edge.q.y, edge.q.z}, scale{edge.scale.x, edge.scale.y, edge.scale.z} {
    if constexpr (kMotions > 0) {
      // NOLINTNEXTLINE(*-implicit-widening-*)
      const A* motion = static_cast<const A*>(g.motion) + 9 * kMotions * at;
      const auto change = [&](int n) {
        const auto first = Dual<A, 1>::of(0, [&](int) { return motion[n]; });
        if constexpr (kMotions == 1) {
          return first;
        } else {
          return J::of(first, [&](int) { return Dual<A, 1>(motion[9 + n]); });
        }
      };
      const auto move = [&](int a, J& along, J& factor, J& shift) {
        const J shrunk = quick_quotient(J(1), J(1) + edge.scale[a] / 2 * change(3 + a));
        along = shrunk * (along + edge.scale[a] * change(a));
        factor = edge.scale[a] * shrunk;
        if (!g.align_corners) shift = change(6 + a);
      };
      move(0, q.x, scale.x, offset.x), move(1, q.y, scale.y, offset.y);
      move(2, q.z, scale.z, offset.z);
    }
  }

  // The change of its settled grid coordinates, given those in the cube.
  TORCH_OPS_HD Vector<J> travel(const FilterGrid<A>& grid, const Vector<J>& m) const {
    const auto along = [](const GridAxis<A>& axis, const J& x, const J& shift) {
      return axis.follows(axis.at(value_of(x))) * (axis.scale * (x - J(value_of(x))) + shift);
    };
    return {along(grid.x, m.x, offset.x), along(grid.y, m.y, offset.y),
            along(grid.z, m.z, offset.z)};
  }
};

// What its weights in the cells depend on.
template <class A, int kMotions>
struct MovedSample {
  using J = Jet<A, kMotions>;
  Sample<A> sample;  // without the window
  J window;
  Vector<J> travel;

  TORCH_OPS_HD MovedSample(const Geometry& g, const FilterGrid<A>& grid, const Edge<A>& edge,
                           int64_t at) {
    const MovedEdge<A, kMotions> moved(g, edge, at);
    const Vector<J> m = map_to_cube(g.mapping, moved.q);
    sample = grid.place({value_of(m.x), value_of(m.y), value_of(m.z)}, edge.weight);
    window = window_at(g.window, moved.q);
    travel = moved.travel(grid, m);
  }
};

}  // namespace torch_ops::continuous_conv
