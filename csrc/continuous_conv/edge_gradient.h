// The gradient of one edge's term by its geometry, on either device.
#pragma once

#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

// The term is weight * window(q) * sum over corners of corner weight(t(q)) * product(cell), where a
// product is that of the cell's gradient with the features. This is that sum, and its slope by t.
template <class A>
struct Interpolated {
  A value;
  Vector<A> slope;
};

template <class A, class Product>
TORCH_OPS_HD Interpolated<A> interpolate(const Corners<A>& corners, const Product& product_of) {
  A value = 0;
  Vector<A> slope{};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int c = 0; c < 8; ++c) {
    const A product = product_of(corners.cell(c));
    const Vector<A> by = corners.slope(c);
    value += corners.weight(c) * product;
    slope = {slope.x + by.x * product, slope.y + by.y * product, slope.z + by.z * product};
  }
  return {value, slope};
}

// For edge k, where sum_at(edge, t) gives its Interpolated. Of the threads that share an
// edge, only the one with `writes` set stores.
template <class A, class SumAt>
TORCH_OPS_HD void store_edge_gradient(const EdgeGradientParams& p, int64_t k, const Edge<A>& edge,
                                      const SumAt& sum_at, bool writes) {
  const Geometry& g = p.geometry;

  if (edge.column < 0) return;

  const Vector<Dual<A>> q = variables(edge.q);
  const Vector<Dual<A>> m = map_to_cube(g.mapping, q);
  const Dual<A> window = window_at(g.window, q);
  const FilterGrid<A> grid(g);
  const Sample<A> sample = grid.place({m.x.value, m.y.value, m.z.value}, 1);
  const Interpolated<A> sum = sum_at(edge, sample.t);
  const A value = sample.weight * sum.value;
  const A factor = sample.weight * edge.weight * window.value;
  const Vector<A> by_t{factor * grid.x.follows(grid.x.at(m.x.value)) * sum.slope.x,
                       factor * grid.y.follows(grid.y.at(m.y.value)) * sum.slope.y,
                       factor * grid.z.follows(grid.z.at(m.z.value)) * sum.slope.z};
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

// The same from the patches' gradients of a chunk. dot(a, b) gives a thread's part of a dot product
// over the channels, and total(x) adds up the parts.
template <class T, class Dot, class Total>
TORCH_OPS_HD void edge_gradient(const EdgeGradientParams& p, int64_t n, int64_t k, const Dot& dot,
                                const Total& total, bool writes) {
  using A = Acc<T>;
  const int64_t channels = p.features.channels;
  const A* patch = static_cast<const A*>(p.patch_gradients) + n * p.geometry.cells() * channels;
  const auto sum_at = [&](const Edge<A>& edge, const Vector<A>& t) {
    const T* feature = static_cast<const T*>(p.features.data) + edge.column * channels;
    const auto [value, slope] = interpolate(
        Corners<A>(p.geometry, t), [&](int cell) { return dot(patch + cell * channels, feature); });
    return Interpolated<A>{total(value), {total(slope.x), total(slope.y), total(slope.z)}};
  };
  store_edge_gradient(p, k, read_edge<A>(p.geometry, p.chunk[n], k), sum_at, writes);
}

}  // namespace torch_ops::continuous_conv
