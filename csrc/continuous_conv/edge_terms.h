// What one edge adds to the eight cells around it, for the kernels that take any geometry.
#pragma once

#include "continuous_conv/motion.h"

namespace torch_ops::continuous_conv {

template <class A>
struct EdgeTerms {
  int32_t column;
  Vector<A> t;   // settled grid coordinates
  A weights[8];  // by corner
};

// The derivatives of the weights along the geometry's motions. It is called, so that its registers
// do not weigh on the kernels' usual path.
template <class A, int kMotions>
[[gnu::noinline]] TORCH_OPS_HD EdgeTerms<A> moving_terms(const Geometry& g, const Edge<A>& edge,
                                                         int64_t at) {
  using J = Jet<A, kMotions>;
  const MovedSample<A, kMotions> moved(g, FilterGrid<A>(g), edge, at);
  const Corners<A> corners(g, moved.sample.t);
  const auto along = [](const Taps<A>& taps, int side, const J& travel) {
    return J(taps.weight[side]) + taps.slope[side] * travel;
  };
  EdgeTerms<A> terms{edge.column, moved.sample.t, {}};
  for (int c = 0; c < 8; ++c) {
    terms.weights[c] =
        moved.sample.weight * derivative_of(moved.window * along(corners.x, c & 1, moved.travel.x) *
                                            along(corners.y, c >> 1 & 1, moved.travel.y) *
                                            along(corners.z, c >> 2, moved.travel.z));
  }
  return terms;
}

// Edge k of row i.
template <class A>
TORCH_OPS_HD EdgeTerms<A> edge_terms(const Geometry& g, int64_t i, int64_t k) {
  const Edge<A> edge = read_edge<A>(g, i, k);
  if (g.motions > 0 && edge.column >= 0) {
    const int64_t at = fetch_link(g, k).weight_at;
    return g.motions == 1 ? moving_terms<A, 1>(g, edge, at) : moving_terms<A, 2>(g, edge, at);
  }
  const Sample<A> sample = sample_of(g, edge);
  const Corners<A> corners(g, sample.t);
  EdgeTerms<A> terms{edge.column, sample.t, {}};
  for (int c = 0; c < 8; ++c) terms.weights[c] = corners.weight(c) * sample.weight;
  return terms;
}

}  // namespace torch_ops::continuous_conv
