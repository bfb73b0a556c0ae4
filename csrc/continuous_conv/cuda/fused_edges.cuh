// The first stage of sweep_fused.cu: a warp maps the edges of its rows once, and then makes slices
// of their patches as weights [cells, edges] x features [edges, channels], with mma.sync.
//
// An edge's weights are the outer product of its weights along x, y and z. Only those are kept, in
// steps of 16 edges, and each lane multiplies out the ones that mma.sync wants from it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "continuous_conv/cuda/bfloat16.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::fused {

constexpr int kWarpRows = 2;
constexpr int kStep = 16;
constexpr int kRowBytes = 3072;

// A slice has up to this many planes of z, cells of each, and channels.
constexpr int kPlanes = 4;
constexpr int kCells = 16;
constexpr int kChannels = 32;

// A step holds its 16 columns, then 16 factors for each x, each y and each z. Those of z include
// the edge's weight and are bfloat16; the others are float16, which rounds less.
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

// The halves of the warp take its two rows. All loads of a kind are issued before any is used.
template <int kCount>
__device__ void map_steps(const Geometry& g, const Edges& own, const Vector<float>& centre,
                          int first, int steps, char* out) {
  const int slot = lane_id() % kStep;
  int64_t columns[kCount];
  RawEdge<float> raw[kCount];
  // Spare slots repeat the last edge's column, with no weight.
  const auto edge = [&](int s) {
    return own.begin + min((first + s) * kStep + slot, own.size - 1);
  };
#pragma unroll
  for (int s = 0; s < kCount; ++s)
    columns[s] = first + s < own.steps() ? g.lists.index[edge(s)] : -1;
#pragma unroll
  for (int s = 0; s < kCount; ++s)
    raw[s] = fetch_edge<float>(g, edge(s), g.lists.checked(columns[s]));
#pragma unroll
  for (int s = 0; s < kCount; ++s) {
    if (first + s >= steps) break;
    char* step = out + (first + s) * step_bytes(g);
    const Sample<float> sample = sample_of(g, edge_of(g, own.row, centre, raw[s]));
    reinterpret_cast<int32_t*>(step)[slot] = max(raw[s].column, 0);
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

__device__ inline void map_edges(const Geometry& g, const Edges& own, Steps& out) {
  constexpr int kTogether = 4;
  uint4* row = out[lane_id() / kStep];
  const int steps = max(own.steps(), __shfl_xor_sync(kAllLanes, own.steps(), kStep));
  const Vector<float> centre = own.row >= 0 ? row_position<float>(g, own.row) : Vector<float>{};
  for (int at = lane_id() % kStep; at < steps * step_bytes(g) / 16; at += kStep) row[at] = {};
  __syncwarp();
  for (int first = 0; first < steps; first += kTogether)
    map_steps<kTogether>(g, own, centre, first, steps, reinterpret_cast<char*>(row));
  __syncwarp();
}

// With lane = 4 group + member, a lane supplies edges 4 member to 4 member + 3 of a step: their
// weights for cells `group` and `group + 8` of each plane, and their channels 4 group to
// 4 group + 3, which are column `group` of four blocks. It so receives channels 8 member to
// 8 member + 7. Cells and channels past the end repeat the last, and meet zeros in the filter.
struct Slice {
  const char* features;  // at the lane's channels
  uint32_t feature_bytes;
  int x_at[2], y_at[2], z_at;  // within a step
  int planes;

  __device__ void sum(const char* step, int bytes, const Edges& edges,
                      float (&sums)[kPlanes][4][4]) const {
    constexpr int kAhead = 3;
    const char* own = step + lane_id() % 4 * 8;
    const char* columns = step + lane_id() % 4 * 16;
    for (int left = edges.size; left > 0; left -= kAhead * kStep) {
      uint2 values[kAhead][4];
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        const auto four = *reinterpret_cast<const Pack<uint32_t, 4>*>(columns);
#pragma unroll
        for (int e = 0; e < 4; ++e)
          values[s][e] = __ldg(
              reinterpret_cast<const uint2*>(features + uint64_t{four.at[e]} * feature_bytes));
        columns += left > (s + 1) * kStep ? bytes : 0;
      }
      __syncwarp();  // keeps the loads ahead
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        if (s * kStep >= left) break;
        add_step(own, values[s], sums);
        own += bytes;
      }
    }
  }

  __device__ void add_step(const char* step, const uint2 (&values)[4],
                           float (&sums)[kPlanes][4][4]) const {
#if __CUDA_ARCH__ >= 800
    uint32_t b[4][2];
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const uint2* pair = values + at % 2 * 2;
      b[at / 2][at % 2] =
          __byte_perm(at < 4 ? pair[0].x : pair[0].y, at < 4 ? pair[1].x : pair[1].y,
                      at / 2 % 2 == 0 ? 0x5410 : 0x7632);
    }
    __nv_bfloat162 in_plane[4];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto x = *reinterpret_cast<const Pack<__half2, 2>*>(step + x_at[side]);
      const auto y = *reinterpret_cast<const Pack<__half2, 2>*>(step + y_at[side]);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair)
        in_plane[2 * pair + side] =
            __float22bfloat162_rn(__half22float2(__hmul2(x.at[pair], y.at[pair])));
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (plane >= planes) break;
      const auto z =
          *reinterpret_cast<const Pack<__nv_bfloat162, 2>*>(step + z_at + plane * kLineBytes);
      Fragment a;
#pragma unroll
      for (int at = 0; at < 4; ++at)
        a.at[at] = bit_cast<uint32_t>(__hmul2(in_plane[at], z.at[at / 2]));
#pragma unroll
      for (int n = 0; n < 4; ++n) mma(sums[plane][n], a, b[n]);
    }
#endif
  }
};

}  // namespace torch_ops::fused
