// The gradient of one edge's term by its geometry, on either device.
#pragma once

#include "continuous_conv/motion.h"

namespace torch_ops::continuous_conv {

// The term is weight * window(q) * sum over corners of corner weight(t(q)) * product(cell), where a
// product is that of the cell's gradient with the features. This is that sum, and its derivatives
// by t.
template <class A>
struct Interpolated {
  A value;
  Vector<A> slope;
  Vector<A> mixed{};  // by y and z, by z and x, and by x and y. It is linear along each axis
};

template <class A, class Product>
TORCH_OPS_HD Interpolated<A> interpolate(const Corners<A>& corners, const Product& product_of) {
  A value = 0;
  Vector<A> slope{}, mixed{};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int c = 0; c < 8; ++c) {
    const A product = product_of(corners.cell(c));
    const Vector<A> by = corners.slope(c);
    value += corners.weight(c) * product;
    slope = {slope.x + by.x * product, slope.y + by.y * product, slope.z + by.z * product};
    const Vector<A> twice = corners.mixed(c);
    mixed = {mixed.x + twice.x * product, mixed.y + twice.y * product, mixed.z + twice.z * product};
  }
  return {value, slope, mixed};
}

// For edge k, where sum_at(edge, t) gives its Interpolated. Of the threads that share an
// edge, only the one with `writes` set stores.
template <int kMotions, class A, class SumAt>
TORCH_OPS_HD void store_edge_gradient(const EdgeGradientParams& p, int64_t k, const Edge<A>& edge,
                                      const SumAt& sum_at, bool writes) {
  using J = Jet<A, kMotions>;
  const Geometry& g = p.geometry;
  if (edge.column < 0) return;

  const MovedEdge<A, kMotions> moved(g, edge, k);
  const Vector<Dual<J>> q = variables(moved.q);
  const Vector<Dual<J>> m = map_to_cube(g.mapping, q);
  const Dual<J> window = window_at(g.window, q);
  const FilterGrid<A> grid(g);
  const Sample<A> sample = grid.place({value_of(m.x), value_of(m.y), value_of(m.z)}, 1);
  const Interpolated<A> sum = sum_at(edge, sample.t);
  if (!writes) return;

  J value = sum.value;
  Vector<J> slope{sum.slope.x, sum.slope.y, sum.slope.z};
  if constexpr (kMotions > 0) {
    const auto [x, y, z] = moved.travel(grid, {m.x.value, m.y.value, m.z.value});
    value = value + sum.slope.x * x + sum.slope.y * y + sum.slope.z * z;
    slope = {slope.x + sum.mixed.z * y + sum.mixed.y * z,
             slope.y + sum.mixed.z * x + sum.mixed.x * z,
             slope.z + sum.mixed.y * x + sum.mixed.x * y};
  }
  value = sample.weight * value;
  const J factor = sample.weight * edge.weight * window.value;
  const auto by_axis = [&](const GridAxis<A>& axis, const Dual<J>& x, const J& own) {
    return axis.follows(axis.at(value_of(x))) * factor * own;
  };
  const Vector<J> by_t{by_axis(grid.x, m.x, slope.x), by_axis(grid.y, m.y, slope.y),
                       by_axis(grid.z, m.z, slope.z)};

  const auto put = [](void* array, int64_t at, const J& x) {
    if (array != nullptr) static_cast<A*>(array)[at] = derivative_of(x);
  };
  put(p.weights, k, window.value * value);
  for (int a = 0; a < 3; ++a) {
    const J by_q = grid.x.scale * by_t.x * m.x.slope[a] + grid.y.scale * by_t.y * m.y.slope[a] +
                   grid.z.scale * by_t.z * m.z.slope[a] + edge.weight * value * window.slope[a];
    const J by_displacement = by_q * moved.scale[a];
    put(p.column_position, 3 * k + a, g.transposed ? -by_displacement : by_displacement);
    put(p.extents, 3 * k + a, A(-0.5) * by_displacement * moved.q[a]);
    put(p.offset, 3 * k + a, g.align_corners ? J(0) : by_t[a]);
  }
}

// The same from the patches' gradients of a chunk. dot(a, b) gives a thread's part of a dot product
// over the channels, and total(x) adds up the parts.
template <class T, int kMotions, class Dot, class Total>
TORCH_OPS_HD void edge_gradient(const EdgeGradientParams& p, int64_t n, int64_t k, const Dot& dot,
                                const Total& total, bool writes) {
  using A = Acc<T>;
  const Geometry& g = p.geometry;
  const int64_t channels = p.features.channels;
  const A* patch = static_cast<const A*>(p.patch_gradients) + n * g.cells() * channels;
  const auto product = [&](int64_t column, int cell) {
    return dot(patch + cell * channels, static_cast<const T*>(p.features.data) + column * channels);
  };
  if (g.has_basis) {
    const int64_t column = g.lists.column(k);
    for (int cell = 0; cell < g.size[0] && column >= 0; ++cell) {
      const A sum = total(product(column, cell));
      if (writes) static_cast<A*>(p.weights)[k * g.size[0] + cell] = sum;
    }
    return;
  }
  const auto sum_at = [&](const Edge<A>& edge, const Vector<A>& t) {
    const auto [value, slope, mixed] =
        interpolate(Corners<A>(g, t), [&](int cell) { return product(edge.column, cell); });
    const auto totals = [&](const Vector<A>& v) {
      return Vector<A>{total(v.x), total(v.y), total(v.z)};
    };
    return Interpolated<A>{total(value), totals(slope), kMotions > 0 ? totals(mixed) : Vector<A>{}};
  };
  store_edge_gradient<kMotions>(p, k, read_edge<A>(g, p.chunk[n], k), sum_at, writes);
}

// Calls body(kMotions) with a constant, for the edges' gradients.
template <class Body>
void dispatch_motions(const Geometry& g, const Body& body) {
  g.motions == 0 ? body(std::integral_constant<int, 0>{}) : body(std::integral_constant<int, 1>{});
}

}  // namespace torch_ops::continuous_conv
