// The gradient of one edge's term by its geometry, on either device.
#pragma once

#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

// The term is weight * window(q) * sum over corners of corner weight(t(q)) * dot(cell's gradient,
// feature). One or more threads share it: dot(a, b) gives a thread's part of a dot product over the
// channels, total(x) adds up the parts, and only the thread with `writes` set stores.
template <class T, class Dot, class Total>
TORCH_OPS_HD void edge_gradient(const EdgeGradientParams& p, int64_t n, int64_t k, const Dot& dot,
                                const Total& total, bool writes) {
  using A = Acc<T>;
  const Geometry& g = p.geometry;
  const Edge<A> edge = read_edge<A>(g, p.chunk[n], k);
  if (edge.column < 0) return;

  const Vector<Dual<A>> q = variables(edge.q);
  const Vector<Dual<A>> m = map_to_cube(g.mapping, q);
  const Dual<A> window = window_at(g.window, q);
  const FilterGrid<A> grid(g);
  const Sample<A> sample = grid.place({m.x.value, m.y.value, m.z.value}, 1);
  const Corners<A> corners(g, sample.t);

  const int64_t channels = p.features.channels;
  const A* patch = static_cast<const A*>(p.patch_gradients) + n * g.cells() * channels;
  const T* feature = static_cast<const T*>(p.features.data) + edge.column * channels;
  A value = 0;
  Vector<A> slope{};
  for (int c = 0; c < 8; ++c) {
    const A product = sample.weight * dot(patch + corners.cell(c) * channels, feature);
    const Vector<A> by = corners.slope(c);
    value += corners.weight(c) * product;
    slope = {slope.x + by.x * product, slope.y + by.y * product, slope.z + by.z * product};
  }
  value = total(value);
  const A factor = edge.weight * window.value;
  const Vector<A> by_t{factor * grid.x.follows(grid.x.at(m.x.value)) * total(slope.x),
                       factor * grid.y.follows(grid.y.at(m.y.value)) * total(slope.y),
                       factor * grid.z.follows(grid.z.at(m.z.value)) * total(slope.z)};
  if (!writes) return;

  const auto put = [](void* array, int64_t at, A x) {
    if (array != nullptr) static_cast<A*>(array)[at] = x;
  };
  put(p.weights, k, window.value * value);
  for (int a = 0; a < 3; ++a) {
    const A by_q = by_t.x * grid.x.scale * m.x.slope[a] + by_t.y * grid.y.scale * m.y.slope[a] +
                   by_t.z * grid.z.scale * m.z.slope[a] + edge.weight * value * window.slope[a];
    const A by_displacement = by_q * edge.scale[a];
    put(p.column_position, 3 * k + a, g.transposed ? -by_displacement : by_displacement);
    put(p.extents, 3 * k + a, -by_displacement * edge.q[a] / 2);
    put(p.offset, 3 * k + a, g.align_corners ? 0 : by_t[a]);
  }
}

}  // namespace torch_ops::continuous_conv
