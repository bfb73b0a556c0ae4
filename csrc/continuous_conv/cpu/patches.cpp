// A thread takes whole rows, a batch of edges at a time: it reads their geometry, maps it with one
// SIMD lane to an edge, and adds their features to the patch with one lane to a channel. All
// threads share a long row.
#include <algorithm>
#include <array>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "continuous_conv/edge_terms.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kBatch = 64;
// Edges that are summed in float32, before their sum joins a float64 one.
constexpr int kRun = 2 * kBatch;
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

  // For a geometry in motion, in place of read and find_corners.
  void read_terms(const Geometry& g, int64_t i, int64_t first, int64_t end) {
    size = static_cast<int>(std::min<int64_t>(kBatch, end - first));
    for (int e = 0; e < size; ++e) {
      const EdgeTerms<A> terms = edge_terms<A>(g, i, first + e);
      const Corners<A> corners(g, terms.t);
      column[e] = terms.column;
      for (int c = 0; c < 8; ++c)
        corner_cell[c][e] = corners.cell(c), corner_weight[c][e] = terms.weights[c];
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

// A batch of edges with a given basis: a small matrix product, eight cells by one vector at a time.
template <int kLanes, class T, class A>
void add_by_basis(const PatchParams& p, Row edges, A* patch) {
  using Lanes = UnalignedSimd<A, kLanes>;
  constexpr int kCells = 8;
  const int cells = p.geometry.cells();
  const int64_t channels = p.features.channels, width = p.layout.width, size = edges.size();
  std::array<BasisEdge<A>, kBatch> read;  // NOLINT(*-member-init)
  for (int e = 0; e < size; ++e) {
    read[e] = BasisEdge<A>::read(p.geometry, edges.begin + e);
    if (read[e].column < 0) return void(std::fill_n(patch, cells * width, poison<A>()));
    const T* feature = static_cast<const T*>(p.features.data) + read[e].column * channels;
    for (int64_t at = 0; at < std::min<int64_t>(channels, 64); at += 16)
      __builtin_prefetch(feature + at);
  }
  for (int64_t first = 0; first < width; first += kLanes) {
    Lanes values[kBatch];
    for (int e = 0; e < size; ++e) {
      const T* feature = static_cast<const T*>(p.features.data) + read[e].column * channels + first;
      if (first + kLanes <= channels) {
        for (int l = 0; l < kLanes; ++l) values[e][l] = widen(feature[l]);
      } else {
        for (int l = 0; l < kLanes; ++l)
          values[e][l] = first + l < channels ? widen(feature[l]) : 0;
      }
    }
    const auto add = [&]<int kCount>(int cell, int from) {
      Lanes sums[kCount] = {};
      for (int e = 0; e < size; ++e) {
#pragma GCC unroll 8
        for (int c = 0; c < kCount; ++c) sums[c] += read[e].weights[cell + c] * values[e];
      }
      for (int c = from - cell; c < kCount; ++c)
        *reinterpret_cast<Lanes*>(patch + (cell + c) * width + first) += sums[c];
    };
    // The last eight overlap those before them.
    for (int cell = 0; cell < cells && cells >= kCells; cell += kCells)
      add.template operator()<kCells>(std::min(cell, cells - kCells), cell);
    for (int cell = 0; cell < cells && cells < kCells; ++cell)
      add.template operator()<1>(cell, cell);
  }
}

template <class T>
struct Builder {
  using A = Acc<T>;
  const PatchParams p;
  const int64_t length = p.geometry.cells() * p.layout.width;
  Batch<A> batch{};

  A* patch(int64_t n) const { return static_cast<A*>(p.patches) + n * length; }

  void sum_run(int64_t i, Row edges, A* out) {
    const auto* features = static_cast<const T*>(p.features.data);
    const int64_t channels = p.features.channels;
    std::fill_n(out, length, edges.valid ? 0 : poison<A>());
    for (int64_t first = edges.begin; first < edges.end; first += kBatch) {
      if (p.geometry.has_basis) {
        const Row some{first, std::min(first + kBatch, edges.end), true};
        p.layout.width == kNarrow ? add_by_basis<kNarrow, T>(p, some, out)
                                  : add_by_basis<kWide, T>(p, some, out);
        continue;
      }
      if (p.geometry.motions > 0) {
        batch.read_terms(p.geometry, i, first, edges.end);
      } else {
        batch.read(p, channels * int64_t{sizeof(T)}, i, first, edges.end);
        batch.find_corners(p.geometry);
      }
      if (p.layout.width == kNarrow) {
        add_features<kNarrow>(batch, features, channels, kNarrow, out);
      } else {
        add_features<kWide>(batch, features, channels, p.layout.width, out);
      }
    }
  }

  // `run` is scratch memory for a patch.
  void sum_runs(int64_t i, Row edges, A* run, double* totals) {
    std::fill_n(totals, length, 0);
    for (int64_t first = edges.begin; first < edges.end; first += kRun) {
      sum_run(i, {first, std::min(first + kRun, edges.end), true}, run);
      for (int64_t at = 0; at < length; ++at) totals[at] += run[at];
    }
  }
};

// The number of parts depends on the shapes alone, and so do the result's bits.
template <class T>
void build_long_row(const PatchParams& p, int64_t n) {
  const Builder<T> whole{p};
  const Row row = p.geometry.lists.row(p.chunk[n]);
  const int64_t length = whole.length;
  const int64_t parts =
      std::clamp<int64_t>(std::min(row.size() / (2 * int64_t{kRun}), (1 << 23) / length), 1, 64);
  std::vector<double> totals(parts * length);
  parallel_for(parts, 1, [&](int64_t part, int64_t /*end*/) {
    std::vector<Acc<T>> run(length);
    Builder<T>{p}.sum_runs(p.chunk[n], row.part(part, parts), run.data(), &totals[part * length]);
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t at = 0; at < length; ++at) totals[at] += totals[part * length + at];
  }
  std::copy_n(totals.begin(), length, whole.patch(n));
}

template <class T>
void build_rows(const PatchParams& p, int64_t begin, int64_t end, LongRows& long_rows) {
  Builder<T> builder{p};
  std::vector<double> totals;
  for (int64_t n = begin; n < end; ++n) {
    const Row row = p.geometry.lists.row(p.chunk[n]);
    if (row.size() <= kRun) {
      builder.sum_run(p.chunk[n], row, builder.patch(n));
    } else if (row.size() <= p.geometry.longest_row) {
      totals.resize(builder.length);
      builder.sum_runs(p.chunk[n], row, builder.patch(n), totals.data());
      std::copy(totals.begin(), totals.end(), builder.patch(n));
    } else {
      long_rows.add(n);
    }
  }
}

}  // namespace

PointRows<const void*> patch_features(const CpuContext& /*context*/, const Geometry& /*geometry*/,
                                      PointRows<const void*> features, PatchLayout /*layout*/) {
  return features;
}

void build_patches(const CpuContext& /*context*/, const PatchParams& p) {
  dispatch_floats(p.features.dtype, [&]<class T>(T) {
    LongRows long_rows;
    parallel_for(p.chunk.size, 16,
                 [&](int64_t begin, int64_t end) { build_rows<T>(p, begin, end, long_rows); });
    for (const int64_t n : long_rows.rows) build_long_row<T>(p, n);
  });
}

}  // namespace torch_ops::continuous_conv
