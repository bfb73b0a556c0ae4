// What one edge adds to the eight cells around it, for the kernels that take any geometry.
#pragma once

#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

template <class A>
struct EdgeTerms {
  int32_t column;
  Vector<A> t;   // settled grid coordinates
  A weights[8];  // by corner
};

// The derivatives of the weights along the geometry's motion. Only the first slope of each Dual is
// used.
template <class A>
TORCH_OPS_HD EdgeTerms<A> moving_terms(const Geometry& g, const Edge<A>& edge, const A* motion) {
  const auto moving = [&](int a) {
    Dual<A> q = edge.q[a];
    q.slope[0] = edge.scale[a] * (motion[a] - edge.q[a] * motion[3 + a] / 2);
    return q;
  };
  const Vector<Dual<A>> q{moving(0), moving(1), moving(2)};
  const Vector<Dual<A>> m = map_to_cube(g.mapping, q);
  const Dual<A> window = window_at(g.window, q);
  const FilterGrid<A> grid(g);
  const auto speed = [&](const GridAxis<A>& axis, int a) {
    return axis.follows(axis.at(m[a].value)) *
           (axis.scale * m[a].slope[0] + (g.align_corners ? 0 : motion[6 + a]));
  };
  const Vector<A> by{speed(grid.x, 0), speed(grid.y, 1), speed(grid.z, 2)};
  const Sample<A> sample = grid.place({m.x.value, m.y.value, m.z.value}, edge.weight);
  const Corners<A> corners(g, sample.t);
  EdgeTerms<A> terms{edge.column, sample.t, {}};
  for (int c = 0; c < 8; ++c) {
    const Vector<A> slope = corners.slope(c);
    terms.weights[c] =
        sample.weight * (window.slope[0] * corners.weight(c) +
                         window.value * (slope.x * by.x + slope.y * by.y + slope.z * by.z));
  }
  return terms;
}

// Edge k of row i.
template <class A>
TORCH_OPS_HD EdgeTerms<A> edge_terms(const Geometry& g, int64_t i, int64_t k) {
  const Edge<A> edge = read_edge<A>(g, i, k);
  if (g.motion != nullptr && edge.column >= 0)
    return moving_terms(g, edge, static_cast<const A*>(g.motion) + 9 * fetch_link(g, k).weight_at);
  const Sample<A> sample = sample_of(g, edge);
  const Corners<A> corners(g, sample.t);
  EdgeTerms<A> terms{edge.column, sample.t, {}};
  for (int c = 0; c < 8; ++c) terms.weights[c] = corners.weight(c) * sample.weight;
  return terms;
}

}  // namespace torch_ops::continuous_conv
