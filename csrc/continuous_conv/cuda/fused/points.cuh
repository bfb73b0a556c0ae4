// The values of the points, scaled into the lines of format.cuh:
//   value[point][channel] = line's value x point's factor x 2^(channel's exponent - kFeatureTop)
//
// Any exponents for the channels would be right, so they come from a sample. A point's factor is
// then the power of two under its largest value.
#pragma once

#include "common/cuda/together.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/cuda/fused/format.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv::fused {

// What an edge reads of its point, in one load.
struct alignas(16) Anchor {
  static constexpr int kLeastExponent = -100;
  static constexpr float kTooLarge = 0x1p127F;  // stands for any factor from here on

  float position[3];
  float factor;  // 0 if all values are
};

struct AnchoredEdge {
  RawEdge<float> raw;
  uint32_t point;  // the last, of zeros, for a bad index
  float factor;
};

struct ScaledPoints {
  PointRows<const void*> source;
  const float* positions;  // of the source's rows, or null
  int64_t count;
  // Where few of the source's rows are used, point k is the column of edge k of these lists.
  bool is_by_edge;
  Lists lists;

  int groups;                  // of channels
  int padded_channels;         // those of all groups
  int32_t* channel_exponents;  // [padded_channels]
  Anchor* anchors;             // [count + 1]
  uint32_t* lines;             // [groups, count + 1, 8 words]; the last point is all zeros

  // Without positions.
  ScaledPoints(PointRows<const void*> source, int64_t count, int group_channels)
      : source(source),
        positions(nullptr),
        count(count),
        is_by_edge(false),
        groups(static_cast<int>(ceil_div(source.channels, group_channels))),
        padded_channels(groups * group_channels) {}

  // The columns of a geometry.
  ScaledPoints(PointRows<const void*> source, const Geometry& g, int group_channels, bool by_edge)
      : ScaledPoints(source, by_edge ? g.lists.entries : g.lists.columns, group_channels) {
    positions = g.positions_by_edge ? nullptr : static_cast<const float*>(g.column_positions);
    is_by_edge = by_edge;
    lists = g.lists;
  }

  void lay_out(const auto& place, int words) {
    place(channel_exponents, padded_channels);
    place(anchors, count + 1);
    place(lines, groups * (count + 1) * 8 * words);
  }

  // The source's row, or -1.
  __device__ int64_t row_of(int64_t point) const {
    if (!is_by_edge) return point < count ? point : -1;
    return point < lists.used() ? lists.column(point) : -1;
  }

  // In place of fetch_edge, for edge k.
  __device__ AnchoredEdge fetch(const Geometry& g, const Link& link, uint32_t k) const {
    const RawEdge<float> raw = fetch_edge<float>(g, link, g.positions_by_edge);
    const uint32_t point = raw.column < 0 ? static_cast<uint32_t>(count)
                           : is_by_edge   ? k
                                          : raw.column;
    const Anchor anchor = load_read_only(anchors + point);
    AnchoredEdge edge{raw, point, anchor.factor};
    for (int a = 0; a < 3; ++a) {
      if (!g.positions_by_edge || raw.column < 0) edge.raw.position[a] = anchor.position[a];
    }
    return edge;
  }

  template <class F>
  __device__ typename F::Words* group(int number) const {
    return reinterpret_cast<typename F::Words*>(lines) + number * (count + 1) * 8;
  }
};

// Kernels that map edges are compiled once more for the usual geometry, without the others'
// branches.
inline bool is_usual(const Geometry& g, const ScaledPoints& points) {
  return g.period == nullptr && g.extents == nullptr && g.offset == nullptr &&
         !g.lists.index.wide && !g.positions_by_edge && !points.is_by_edge &&
         g.interpolation != Interpolation::Nearest;
}

__device__ inline void assume_usual(Geometry& g, ScaledPoints& points) {
  g.period = g.extents = g.offset = nullptr;
  g.lists.index.wide = g.positions_by_edge = points.is_by_edge = false;
  g.interpolation = Interpolation::Linear;  // the axes tell it from LinearBorder
}

// edge_of, for an edge from ScaledPoints::fetch. A bad index shows in its position.
__device__ inline Edge<float> anchored_edge(const Geometry& g, int64_t row,
                                            const Vector<float>& centre,
                                            const RawEdge<float>& raw) {
  return edge_of(g, scale_of<float>(g, g.transposed ? max(raw.column, 0) : row), centre, raw);
}

// What later kernels add to with atomics.
struct Tallies {
  unsigned long long* edges;  // starts from 0
  int32_t* exponents;         // [count], which start below any
  int count;
};

// Finds the channels' exponents of one or two sets of points, and starts the tallies.
void sample_channels(const CudaContext&, const ScaledPoints&, const ScaledPoints* second, Tallies);

// A job that writes the lines. Eight lanes take a point, and each one vector of every group.
template <class T, class F>
struct ScalePoints {
  static constexpr int kCount = F::kVectorChannels;
  static constexpr int kRounds = 2;
  static constexpr int kBlockPoints = kRounds * kJobThreads / 8;
  using Values = Pack<T, kCount>;
  using Exponents = Pack<int32_t, kCount>;
  ScaledPoints p;

  TORCH_OPS_HD int64_t blocks() const { return p.count / kBlockPoints + 1; }

  __device__ Values load(int64_t row, int channel) const {
    const int64_t channels = p.source.channels;
    const T* at = static_cast<const T*>(p.source.data) + row * channels + channel;
    Values values{};
    if (row < 0 || channel >= channels) return values;
    if (channels % kCount == 0 && is_aligned<Values>(p.source.data))
      return *reinterpret_cast<const Values*>(at);
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if (channel + c < channels) values.at[c] = at[c];
    }
    return values;
  }

  __device__ static typename F::Words scale(const Values& values, const Exponents& exponents,
                                            int top) {
    Pack<__half, 2 * F::kWords> halves;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float x = scaled(widen(values.at[c]), F::kFeatureTop - top - exponents.at[c]);
      halves.at[c] = __float2half_rn(x);
      if constexpr (F::kParts == 2)
        halves.at[kCount + c] = __float2half_rn(x - __half2float(halves.at[c]));
    }
    return bit_cast<typename F::Words>(halves);
  }

  __device__ void operator()(int64_t block) const {
    const int vector = threadIdx.x % 8;
    const auto point = [&](int round) {
      return block * kBlockPoints + round * (kJobThreads / 8) + threadIdx.x / 8;
    };
    int64_t rows[kRounds];
    int tops[kRounds];
    float coordinates[kRounds];
    for (int r = 0; r < kRounds; ++r) {
      rows[r] = p.row_of(point(r)), tops[r] = kNothing;
      const bool has_position = vector < 3 && rows[r] >= 0 && p.positions != nullptr;
      coordinates[r] = has_position ? p.positions[3 * rows[r] + vector] : poison<float>();
    }
    Values values[kRounds];
    Exponents exponents;
    const auto load_group = [&](int group) {
      exponents = reinterpret_cast<const Exponents*>(p.channel_exponents)[8 * group + vector];
#pragma unroll
      for (int r = 0; r < kRounds; ++r) values[r] = load(rows[r], (8 * group + vector) * kCount);
    };

    for (int group = 0; group < p.groups; ++group) {
      load_group(group);
#pragma unroll
      for (int at = 0; at < kRounds * kCount; ++at) {
        const int r = at / kCount, c = at % kCount;
        tops[r] = max(tops[r], exponent_of(widen(values[r].at[c])) - exponents.at[c]);
      }
    }
    for (int r = 0; r < kRounds; ++r) {
      tops[r] = reduce_lanes(tops[r], cg::greater<int>(), 8);
      const bool is_zero = !is_something(tops[r]);
      tops[r] = max(tops[r], Anchor::kLeastExponent);
      if (vector >= 4 || point(r) > p.count) continue;
      reinterpret_cast<float*>(p.anchors + point(r))[vector] =
          vector < 3 ? coordinates[r]
          : is_zero  ? 0
                     : fminf(scaled(1, tops[r]), Anchor::kTooLarge);
    }
    for (int group = p.groups - 1; group >= 0; --group) {
      if (group < p.groups - 1) load_group(group);
#pragma unroll
      for (int r = 0; r < kRounds; ++r) {
        if (point(r) > p.count) continue;
        p.group<F>(group)[first_vector(point(r), F::kWords) ^ vector] =
            scale(values[r], exponents, tops[r]);
      }
    }
  }
};

}  // namespace torch_ops::continuous_conv::fused
