// The first stage of sweep_fused.cu: a warp maps the edges of its rows once, and then makes slices
// of their patches as weights [cells, edges] x features [edges, channels], with mma.sync.
//
// An edge's weights are the outer product of its weights along x, y and z. Only those are kept, in
// steps of 16 edges, and each lane multiplies out the ones that mma.sync wants from it.
#pragma once

#include "common/cuda/cp_async.cuh"
#include "common/cuda/mma.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv::fused {

constexpr int kWarpRows = 2;
constexpr int kStep = 16;
constexpr int kRowBytes = 3072;

// A slice has up to this many planes of z, cells of each, and channels.
constexpr int kPlanes = 4;
constexpr int kCells = 16;
constexpr int kChannels = 32;

// A step holds where the features of its 16 edges start, in quads of channels, then 16 factors for
// each x, each y and each z. Those of z include the edge's weight and are bfloat16; the others are
// float16, which rounds less.
constexpr int kColumnsBytes = 4 * kStep;
constexpr int kLineBytes = 2 * kStep;

TORCH_OPS_HD inline int step_bytes(const Geometry& g) {
  return kColumnsBytes + kLineBytes * (g.size[0] + g.size[1] + g.size[2]);
}

// A row's edges in one pass.
struct Edges {
  int32_t row;  // -1 past the last
  int32_t begin;
  int32_t size;  // -1 for broken splits

  __device__ int steps() const { return (size + kStep - 1) / kStep; }
};

using Steps = uint4[kWarpRows][kRowBytes / sizeof(uint4)];

// Brings the index and the weight of edge k into L2.
__device__ inline void prefetch_edge(const Geometry& g, int64_t k) {
  prefetch(static_cast<const int32_t*>(g.lists.index.data) + (g.lists.index.wide ? 2 * k : k));
  if (g.weights == nullptr) return;
  prefetch(g.weight_order != nullptr ? static_cast<const void*>(g.weight_order + k)
                                     : static_cast<const float*>(g.weights) + k);
}

// The halves of the warp take its two rows. A point has `quads` of features. All loads of a kind
// are issued before any is used.
template <int kCount, bool kByEdge>
__device__ void map_steps(const Geometry& g, const Edges& own, const Vector<float>& centre,
                          uint32_t quads, int first, int steps, char* out) {
  const int slot = lane_id() % kStep;
  Link links[kCount];
  RawEdge<float> raw[kCount];
  // Spare slots repeat the last edge's column, with no weight.
  const auto edge = [&](int s) {
    return own.begin + min((first + s) * kStep + slot, own.size - 1);
  };
#pragma unroll
  for (int s = 0; s < kCount; ++s)
    links[s] = first + s < own.steps() ? fetch_link(g, edge(s)) : Link{};
#pragma unroll
  for (int s = 0; s < kCount; ++s) raw[s] = fetch_edge<float>(g, links[s], kByEdge);
#pragma unroll
  for (int s = 0; s < kCount; ++s) {
    if (first + s >= steps) break;
    char* step = out + (first + s) * step_bytes(g);
    const Sample<float> sample = sample_of(g, edge_of(g, own.row, centre, raw[s]));
    reinterpret_cast<uint32_t*>(step)[slot] = max(raw[s].column, 0) * quads;
    if ((first + s) * kStep + slot >= own.size) continue;
    char* line = step + kColumnsBytes + 2 * slot;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const Span span(sample.t[a], g.size[a]);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const uint16_t bits =
            a < 2 ? Half(span.weight[side]).bits : BFloat16(span.weight[side] * sample.weight).bits;
        if (side < g.size[a])
          *reinterpret_cast<uint16_t*>(line + (span.first + side) * kLineBytes) = bits;
      }
      line += g.size[a] * kLineBytes;
    }
  }
}

template <bool kByEdge>
__device__ void map_edges(const Geometry& g, const Edges& own, uint32_t quads, Steps& out) {
  constexpr int kTogether = 4;
  uint4* row = out[lane_id() / kStep];
  const int steps = max(own.steps(), __shfl_xor_sync(kAllLanes, own.steps(), kStep));
  const Vector<float> centre = own.row >= 0 ? row_position<float>(g, own.row) : Vector<float>{};
  for (int at = lane_id() % kStep; at < max(steps, 1) * step_bytes(g) / 16; at += kStep)
    row[at] = {};
  __syncwarp();
  for (int first = 0; first < steps; first += kTogether)
    map_steps<kTogether, kByEdge>(g, own, centre, quads, first, steps,
                                  reinterpret_cast<char*>(row));
  __syncwarp();
}

// With lane = 4 group + member, a lane supplies edges 4 member to 4 member + 3 of a step: their
// weights for cells `group` and `group + 8` of each plane, and their channels 4 group to
// 4 group + 3, which are column `group` of four blocks. It so receives channels 8 member to
// 8 member + 7. Cells and channels past the end repeat the last, and meet zeros in the filter.
template <bool kAllPlanes>
struct Slice {
  static constexpr int kAhead = 2;  // steps whose features are on their way
  using Sums = float[kPlanes][4][4];

  const uint2* features;  // at the lane's channels

  int step_bytes;
  int x_at[2], y_at[2], z_at;  // of the lane's factors within a step
  int planes;
  uint2 values[kAhead][4];

  __device__ void fetch(int s, const char* steps, int count) {
    for (int e = 0; e < 4; ++e) values[s][e] = {};
    if (s >= count) return;
    const auto four =
        reinterpret_cast<const Pack<uint32_t, 4>*>(steps + s * step_bytes)[lane_id() % 4];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      // The rest of the line is the next slice's.
#if __CUDA_ARCH__ >= 900
      asm("ld.global.nc.L2::128B.v2.u32 {%0,%1}, [%2];"
          : "=r"(values[s][e].x), "=r"(values[s][e].y)
          : "l"(__cvta_generic_to_global(features + four.at[e])));
#endif
    }
  }

  __device__ void start(const char* steps, int count) {
#pragma unroll
    for (int s = 0; s < kAhead; ++s) fetch(s, steps, count);
  }

  // Sums a row that has been started, and starts the next. Even an empty row takes one step, of
  // zeros.
  __device__ void sum(const char* steps, int count, const char* next, int next_count, Sums& sums) {
    add_steps<true>(steps, count, next, next_count, sums);
    while ((count -= kAhead) > 0)
      add_steps<false>(steps += kAhead * step_bytes, count, next, next_count, sums);
  }

  template <bool kFirst>
  __device__ void add_steps(const char* steps, int count, const char* next, int next_count,
                            Sums& sums) {
    // All loads share one counter. Taking every value now keeps a step from waiting for the fetch
    // that follows the step before.
    uint32_t b[kAhead][4][2];
#pragma unroll
    for (int at = 0; at < kAhead * 8; ++at) {
      const uint2* pair = values[at / 8] + at % 2 * 2;
      const int n = at / 2 % 4;
      asm volatile("prmt.b32 %0, %1, %2, %3;"
                   : "=r"(b[at / 8][n][at % 2])
                   : "r"(n < 2 ? pair[0].x : pair[0].y), "r"(n < 2 ? pair[1].x : pair[1].y),
                     "r"(n % 2 == 0 ? 0x5410 : 0x7632));
    }
    const bool goes_on = count > kAhead;
#pragma unroll
    for (int s = 0; s < kAhead; ++s) {
      if (s == 0 || s < count) add_step(steps + s * step_bytes, b[s], kFirst && s == 0, sums);
      fetch(s, goes_on ? steps + kAhead * step_bytes : next, goes_on ? count - kAhead : next_count);
    }
  }

  __device__ void add_step(const char* step, const uint32_t (&b)[4][2], bool is_first,
                           Sums& sums) const {
#if __CUDA_ARCH__ >= 900
    const auto factors = [&](int at) {
      return *reinterpret_cast<const Pack<uint32_t, 2>*>(step + at);
    };
    uint32_t in_plane[4];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto x = factors(x_at[side]), y = factors(y_at[side]);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        uint32_t both;
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(both) : "r"(x.at[pair]), "r"(y.at[pair]));
        const auto halves = bit_cast<Pack<Half, 2>>(both);
        in_plane[2 * pair + side] = pack(widen(halves.at[0]), widen(halves.at[1]));
      }
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (is_first) memset(sums[plane], 0, sizeof(sums[plane]));
      if (!kAllPlanes && plane >= planes) continue;
      const auto z = factors(z_at + plane * kLineBytes);
      Fragment a;
#pragma unroll
      for (int at = 0; at < 4; ++at)
        asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(a.at[at]) : "r"(in_plane[at]), "r"(z.at[at / 2]));
#pragma unroll
      for (int n = 0; n < 4; ++n) mma(sums[plane][n], a, b[n]);
    }
#endif
  }
};

}  // namespace torch_ops::continuous_conv::fused
