// A thread takes whole rows, a batch of edges at a time: it reads their geometry, maps it with one
// SIMD lane to an edge, and adds their features to the patch with one lane to a channel.
#include <algorithm>
#include <array>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kBatch = 64;
constexpr int kNarrow = 4;  // the lanes of a vector for few channels
constexpr int kWide = 8;

template <class A>
struct Batch {
  int size = 0;
  std::array<A, kBatch> x{}, y{}, z{}, weight{};  // first q, then the grid coordinates
  std::array<int32_t, kBatch> column{};
  std::array<std::array<int32_t, kBatch>, 8> corner_cell{};
  std::array<std::array<A, kBatch>, 8> corner_weight{};

  // Reads the edges from `first` on, and starts to fetch their features.
  void read(const PatchParams& p, int64_t feature_bytes, int64_t i, int64_t first, int64_t end) {
    size = static_cast<int>(std::min<int64_t>(kBatch, end - first));
    for (int e = 0; e < size; ++e) {
      const Edge<A> edge = read_edge<A>(p.geometry, i, first + e);
      x[e] = edge.q.x, y[e] = edge.q.y, z[e] = edge.q.z;
      weight[e] = edge.weight * window_at(p.geometry.window, edge.q);
      column[e] = edge.column;
      const char* feature =
          static_cast<const char*>(p.features.data) + greater(edge.column, 0) * feature_bytes;
      for (int64_t at = 0; at < std::min<int64_t>(feature_bytes, 256); at += 64)
        __builtin_prefetch(feature + at);
    }
  }

  // Whole vectors: the lanes past the end work on old values.
  int lanes() const { return (size + kWide - 1) / kWide * kWide; }

  template <Mapping kMapping>
  void place(const FilterGrid<A> grid) {
    for (int e = 0, end = lanes(); e < end; ++e) {
      const Sample<A> sample = grid.place(map_to_cube<A>(kMapping, {x[e], y[e], z[e]}), weight[e]);
      x[e] = sample.t.x, y[e] = sample.t.y, z[e] = sample.t.z, weight[e] = sample.weight;
    }
  }

  void find_corners(const Geometry g) {
    const FilterGrid<A> grid(g);
    if (g.mapping == Mapping::Identity) place<Mapping::Identity>(grid);
    if (g.mapping == Mapping::Radial) place<Mapping::Radial>(grid);
    if (g.mapping == Mapping::VolumePreserving) place<Mapping::VolumePreserving>(grid);
    for (int e = 0, end = lanes(); e < end; ++e) {
      const Corners<A> corners(g, {x[e], y[e], z[e]});
#pragma GCC unroll 8
      for (int c = 0; c < 8; ++c) {
        corner_cell[c][e] = corners.cell(c);
        corner_weight[c][e] = corners.weight(c) * weight[e];
      }
    }
  }
};

template <int kLanes, class T, class A>
void add_features(const Batch<A>& batch, const T* features, int64_t channels, int64_t width,
                  A* patch) {
  using Lanes = UnalignedSimd<A, kLanes>;
  for (int e = 0; e < batch.size; ++e) {
    std::array<A*, 8> cell{};
    std::array<A, 8> weight{};
    for (int c = 0; c < 8; ++c) {
      cell[c] = patch + batch.corner_cell[c][e] * width;
      weight[c] = batch.corner_weight[c][e];
    }
    const auto add = [&](int64_t first, const Lanes& values) {
#pragma GCC unroll 8
      for (int c = 0; c < 8; ++c) *reinterpret_cast<Lanes*>(cell[c] + first) += weight[c] * values;
    };
    const T* feature = features + greater(batch.column[e], 0) * channels;
    const int64_t known = batch.column[e] < 0 ? 0 : channels;
    int64_t first = 0;
    for (; first + kLanes <= known; first += kLanes) {
      Lanes values;
      for (int l = 0; l < kLanes; ++l) values[l] = widen(feature[first + l]);
      add(first, values);
    }
    for (; first < width; first += kLanes) {
      Lanes values{};
#pragma GCC unroll 8
      for (int l = 0; l < kLanes; ++l)
        values[l] = first + l < known ? widen(feature[first + l]) : 0;
      add(first, values);
    }
  }
}

template <class T>
void build_rows(const PatchParams p, int64_t begin, int64_t end) {
  using A = Acc<T>;
  const auto* features = static_cast<const T*>(p.features.data);
  const int64_t channels = p.features.channels;
  const int64_t length = p.geometry.cells() * p.layout.width;
  Batch<A> batch;
  for (int64_t n = begin; n < end; ++n) {
    const Row row = p.geometry.lists.row(p.chunk[n]);
    A* patch = static_cast<A*>(p.patches) + n * length;
    std::fill_n(patch, length, row.valid ? 0 : poison<A>());
    for (int64_t first = row.begin; first < row.end; first += kBatch) {
      batch.read(p, channels * int64_t{sizeof(T)}, p.chunk[n], first, row.end);
      batch.find_corners(p.geometry);
      if (p.layout.width == kNarrow) {
        add_features<kNarrow>(batch, features, channels, kNarrow, patch);
      } else {
        add_features<kWide>(batch, features, channels, p.layout.width, patch);
      }
    }
  }
}

}  // namespace

PatchLayout patch_layout(const CpuContext& /*context*/, DType dtype, int64_t channels) {
  return {dtype == DType::Double ? DType::Double : DType::Float,
          channels <= kNarrow ? kNarrow : ceil_div(channels, kWide) * kWide};
}

PointRows<const void*> patch_features(const CpuContext& /*context*/, const Geometry& /*geometry*/,
                                      PointRows<const void*> features, PatchLayout /*layout*/) {
  return features;
}

void build_patches(const CpuContext& /*context*/, const PatchParams& p) {
  dispatch_floats(p.features.dtype, [&]<class T>(T) {
    parallel_for(p.chunk.size, 16,
                 [&](int64_t begin, int64_t end) { build_rows<T>(p, begin, end); });
  });
}

}  // namespace torch_ops::continuous_conv
