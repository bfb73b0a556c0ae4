// From an edge of the list to the filter cells that it touches, on either device.
#pragma once

#include "continuous_conv/filter_space.h"

namespace torch_ops::continuous_conv {

// An edge as it is read from memory.
template <class T>
struct Edge {
  Vector<T> q;      // 2 displacement / extent
  Vector<T> scale;  // 2 / extent
  T weight;         // without the window
  // -1 for a bad index, a position that is not finite, an extent that is not positive or a negative
  // period.
  int32_t column;
};

// An edge is read in two rounds of loads. A kernel can start those of several edges, or of later
// ones, before it waits for any. The default is no edge.
struct Link {
  Indices::Raw column{~0U, ~0U};
  int64_t weight_at = 0;
};

template <class T>
struct RawEdge {
  T position[3];
  T weight;
  int32_t column;  // -1 for a bad index
};

TORCH_OPS_HD inline Link fetch_link(const Geometry& g, int64_t k) {
  return {g.lists.index.load(k), g.weight_order != nullptr ? g.weight_order[k] : k};
}

template <class T>
TORCH_OPS_HD RawEdge<T> fetch_edge(const Geometry& g, const Link& link, bool with_position = true) {
  const auto [low, high] = link.column.at;
  const bool exists = high == 0 && low < static_cast<uint32_t>(g.lists.columns);
  RawEdge<T> raw{{}, 1, exists ? static_cast<int32_t>(low) : -1};
  if (raw.column >= 0 && g.weights != nullptr)
    raw.weight = static_cast<const T*>(g.weights)[link.weight_at];
  const T* position = static_cast<const T*>(g.column_positions);
  position += 3 * (g.positions_by_edge ? link.weight_at : raw.column);
  for (int a = 0; a < 3; ++a) {
    if (raw.column >= 0 && with_position) raw.position[a] = position[a];
  }
  return raw;
}

// An edge's weights in a given basis. A bad edge has none, and NaN counts in their place.
template <class T>
struct BasisEdge {
  int32_t column;
  const T* weights;

  TORCH_OPS_HD static BasisEdge read(const Geometry& g, int64_t k) {
    const Link link = fetch_link(g, k);
    const int32_t column = fetch_edge<T>(g, link, false).column;
    return {column, static_cast<const T*>(g.basis) + (column < 0 ? 0 : link.weight_at * g.size[0])};
  }

  TORCH_OPS_HD T operator[](int cell) const { return column < 0 ? poison<T>() : weights[cell]; }
};

template <class T>
TORCH_OPS_HD Vector<T> row_position(const Geometry& g, int64_t i) {
  const T* at = static_cast<const T*>(g.row_positions) + 3 * i;
  return {at[0], at[1], at[2]};
}

template <class T>
struct Scale {
  Vector<T> by_axis;  // 2 / extent
  bool is_positive;
};

// For the point that the extents belong to.
template <class T>
TORCH_OPS_HD Scale<T> scale_of(const Geometry& g, int64_t point) {
  const auto common = static_cast<T>(g.scale);
  if (g.extents == nullptr) return {{common, common, common}, true};
  const T* extents = static_cast<const T*>(g.extents) + point * g.extents_point_stride;
  const T first = 2 / extents[0];
  const bool by_axis = g.extents_axis_stride != 0;
  return {{first, by_axis ? 2 / extents[1] : first, by_axis ? 2 / extents[2] : first},
          extents[0] > 0 && (!by_axis || (extents[1] > 0 && extents[2] > 0))};
}

template <class T>
TORCH_OPS_HD Edge<T> bad_edge() {
  return {{}, {}, poison<T>(), -1};
}

// `centre` is the position of the row. This one does not look for a bad index.
template <class T>
TORCH_OPS_HD Edge<T> edge_of(const Geometry& g, const Scale<T>& given, const Vector<T>& centre,
                             const RawEdge<T>& raw) {
  const Vector<T>& scale = given.by_axis;
  bool positive = given.is_positive;
  const T sign = g.transposed ? -1 : 1;
  T d[3] = {raw.position[0] - centre.x, raw.position[1] - centre.y, raw.position[2] - centre.z};
  if (g.period != nullptr) {
    for (int a = 0; a < 3; ++a) {
      const T length = static_cast<const T*>(g.period)[a];
      if (length > 0 && std::isfinite(length))
        d[a] = std::fma(-length, std::rint(quick_quotient(d[a], length)), d[a]);
      positive &= length >= 0;
    }
  }
  const auto along = [&](int a) { return sign * d[a] * scale[a]; };
  const Vector<T> q{along(0), along(1), along(2)};
  if (!positive || !std::isfinite(q.squared_norm())) return bad_edge<T>();
  return {q, scale, raw.weight, raw.column};
}

template <class T>
TORCH_OPS_HD Edge<T> edge_of(const Geometry& g, int64_t i, const Vector<T>& centre,
                             const RawEdge<T>& raw) {
  if (raw.column < 0) return bad_edge<T>();
  return edge_of(g, scale_of<T>(g, g.transposed ? raw.column : i), centre, raw);
}

template <class T>
TORCH_OPS_HD Edge<T> read_edge(const Geometry& g, int64_t i, int64_t k) {
  return edge_of(g, i, row_position<T>(g, i), fetch_edge<T>(g, fetch_link(g, k)));
}

// One axis of the filter. Its grid coordinate t has the cell centres at 0 to size - 1, and all
// three interpolations give cell c the weight max(0, 1 - |settled(t) - c|).
template <class T>
struct GridAxis {
  T scale;
  T shift;  // NaN for an offset that is not finite
  T low;
  T high;
  bool nearest;

  TORCH_OPS_HD GridAxis(const Geometry& g, int axis)
      : scale(g.axes[axis].scale),
        shift(g.axes[axis].centre),
        low(g.axes[axis].low),
        high(g.axes[axis].high),
        nearest(g.interpolation == Interpolation::Nearest) {
    if (g.offset == nullptr) return;
    const T offset = static_cast<const T*>(g.offset)[axis];
    shift += offset + 0 * offset;
  }

  // From a coordinate in the cube.
  TORCH_OPS_HD T at(T m) const { return scale * m + shift; }

  // Never NaN. Halves round up, which for these non-negative numbers is away from zero.
  TORCH_OPS_HD T settled(T t) const {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) {
      const float clamped = fminf(fmaxf(t, low), high);
      return nearest ? floorf(__fadd_rd(clamped, 0.5F)) : clamped;
    }
#endif
    const T inside = t > low ? lesser(t, high) : low;
    const T whole = static_cast<T>(static_cast<int>(inside));
    return !nearest ? inside : inside - whole < T(0.5) ? whole : whole + 1;
  }

  // The slope of settled(t).
  TORCH_OPS_HD T follows(T t) const { return !nearest && low < t && t < high ? 1 : 0; }
};

// An edge in the filter's grid: its settled coordinates, and its weight with the window.
template <class T>
struct alignas(16) Sample {
  Vector<T> t;
  T weight;
};

template <class T>
struct FilterGrid {
  GridAxis<T> x, y, z;

  TORCH_OPS_HD explicit FilterGrid(const Geometry& g) : x(g, 0), y(g, 1), z(g, 2) {}

  // A weight of NaN is put on the first cell, where no interpolation can drop it.
  TORCH_OPS_HD Sample<T> place(const Vector<T>& m, T weight) const {
    const bool good = !is_nan(weight + (x.shift + y.shift + z.shift));
    return {{good ? x.settled(x.at(m.x)) : 0, good ? y.settled(y.at(m.y)) : 0,
             good ? z.settled(z.at(m.z)) : 0},
            good ? weight : poison<T>()};
  }
};

template <class T>
TORCH_OPS_HD Sample<T> sample_of(const Geometry& g, const FilterGrid<T>& grid,
                                 const Edge<T>& edge) {
  return grid.place(map_to_cube(g.mapping, edge.q), edge.weight * window_at(g.window, edge.q));
}

template <class T>
TORCH_OPS_HD Sample<T> sample_of(const Geometry& g, const Edge<T>& edge) {
  return sample_of(g, FilterGrid<T>(g), edge);
}

// The two cells around a settled coordinate. One outside the filter is moved inside, with no
// weight.
template <class T>
struct Taps {
  int cell[2];
  T weight[2];
  T slope[2];

  TORCH_OPS_HD Taps(T t, int size) {
    const int below = t < 0 ? -1 : static_cast<int>(t);
    const T fraction = t - static_cast<T>(below);
    for (int side = 0; side < 2; ++side) {
      // Not a clamp that is compared with its argument: ptxas 13.0 miscompiles that for sm_90.
      const bool inside = static_cast<unsigned>(below + side) < static_cast<unsigned>(size);
      cell[side] = inside ? below + side : below < 0 ? 0 : size - 1;
      weight[side] = !inside ? 0 : side == 0 ? 1 - fraction : fraction;
      slope[side] = !inside ? 0 : side == 0 ? -1 : 1;
    }
  }
};

#ifdef __CUDACC__
// The weight of a cell at this distance from a settled coordinate.
__device__ inline float hat(float distance) {
  return __saturatef(1 - fabsf(distance));
}

#endif

// The eight cells around a sample. Bits 0, 1 and 2 of a corner's number are its side in x, y and z.
template <class T>
struct Corners {
  Taps<T> x, y, z;
  int row;
  int plane;

  TORCH_OPS_HD Corners(const Geometry& g, const Vector<T>& t)
      : x(t.x, g.size[0]),
        y(t.y, g.size[1]),
        z(t.z, g.size[2]),
        row(g.size[0]),
        plane(g.size[0] * g.size[1]) {}

  TORCH_OPS_HD int cell(int c) const {
    return z.cell[c >> 2] * plane + y.cell[c >> 1 & 1] * row + x.cell[c & 1];
  }
  TORCH_OPS_HD T weight(int c) const {
    return z.weight[c >> 2] * y.weight[c >> 1 & 1] * x.weight[c & 1];
  }
  TORCH_OPS_HD bool is_inside(int c) const {
    return z.slope[c >> 2] * y.slope[c >> 1 & 1] * x.slope[c & 1] != 0;
  }
  TORCH_OPS_HD Vector<T> slope(int c) const {
    const int a = c & 1, b = c >> 1 & 1, d = c >> 2;
    return {x.slope[a] * y.weight[b] * z.weight[d], x.weight[a] * y.slope[b] * z.weight[d],
            x.weight[a] * y.weight[b] * z.slope[d]};
  }
  // By the other two axes.
  TORCH_OPS_HD Vector<T> mixed(int c) const {
    const int a = c & 1, b = c >> 1 & 1, d = c >> 2;
    return {x.weight[a] * y.slope[b] * z.slope[d], x.slope[a] * y.weight[b] * z.slope[d],
            x.slope[a] * y.slope[b] * z.weight[d]};
  }
};

}  // namespace torch_ops::continuous_conv
