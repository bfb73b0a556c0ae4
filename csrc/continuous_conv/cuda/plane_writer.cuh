// How a warp of patches_sorted.cu gets a plane of sums from its registers into the patch.
//
// Memory takes patches more slowly than they are made, and stores that wait hold up every load of
// the multiprocessor, those from shared memory too. So from sm_90 on they go through TMA.
#pragma once

#include "common/cuda/tma.cuh"

namespace torch_ops::continuous_conv {

// The part of a patch that a plane's sums go to.
struct PlaneTarget {
  float* data;  // of the first cell, at the tile's first channel
  int wide;
  int high;
  int width;        // from cell to cell
  int channels;     // of the tile
  bool adds;        // to what this warp has written there before
  bool is_partial;  // whether this sum or a later one may add
};

// It lives in shared memory. All lanes call its functions together.
template <int kWide, int kHigh, int kPerLane>
struct PlaneWriter {
  using Lane = Pack<float, kPerLane>;
  using Plane = Lane[kHigh][kWide];

  static int bytes(int architecture) { return architecture >= 90 ? sizeof(Plane) * kWarp + 16 : 0; }

#if __CUDA_ARCH__ >= 900
  alignas(16) Lane staged[kHigh * kWide * kWarp];

  alignas(16) int is_tiny;

  __device__ void start() {
    if (lane_id() == 0) is_tiny = 0;
  }

  // TMA flushes subnormal numbers as it adds. That matters only where all of a channel's sums are
  // below 2^-95, which their joint bits show. Once a warp has seen such sums, it adds by itself.
  __device__ void watch_for_tiny(const Plane& plane) {
#pragma unroll
    for (int c = 0; c < kPerLane; ++c) {
      uint32_t bits = 0;
#pragma unroll
      for (int cell = 0; cell < kHigh * kWide; ++cell)
        bits |= __float_as_uint(plane[cell / kWide][cell % kWide].at[c]);
      if ((bits << 1) - 1 < (32U << 24) - 1) atomicOr(&is_tiny, 1);
    }
  }

  __device__ void add_to_staged(const PlaneTarget& to) {
    auto* sums = reinterpret_cast<float*>(staged);
#pragma unroll 1
    for (int cell = 0; cell < to.wide * to.high; ++cell) {
#pragma unroll 1
      for (int c = lane_id(); c < to.channels; c += kWarp)
        sums[cell * to.channels + c] += __ldcg(to.data + cell * to.width + c);
    }
  }

  // Waits until what was written has arrived.
  __device__ void flush() const { ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{}); }

  __device__ void write(const Plane& plane, const PlaneTarget& to) {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
    const int lanes = to.channels / kPerLane;
    if (to.wide == kWide && lanes == kWarp) {
#pragma unroll
      for (int cell = 0; cell < kHigh * kWide; ++cell)
        staged[cell * kWarp + lane_id()] = plane[cell / kWide][cell % kWide];
    } else if (lane_id() < lanes) {
#pragma unroll
      for (int cell = 0; cell < kHigh * kWide; ++cell) {
        if (cell % kWide < to.wide)
          staged[(cell / kWide * to.wide + cell % kWide) * lanes + lane_id()] =
              plane[cell / kWide][cell % kWide];
      }
    }
    bool adds = to.adds;
    if (to.is_partial) {
      watch_for_tiny(plane);
      __syncwarp();
      if (__any_sync(kAllLanes, adds && is_tiny != 0)) add_to_staged(to), adds = false;
    }
    fence_async_proxy();
    __syncwarp();

    // One copy if the cells follow each other in the patch, else one for each.
    const bool is_whole = to.channels == to.width;
    const int cells = to.wide * to.high;
    const int bytes = 4 * to.channels * (is_whole ? cells : 1);

#pragma unroll 1
    for (int cell = lane_id(); cell < (is_whole ? 1 : cells); cell += kWarp) {
      if (adds) {
        tma_add(to.data + cell * to.width, staged + cell * lanes, bytes);
      } else {
        // Otherwise the patches would push the features out of L2.
        tma_store_streaming(to.data + cell * to.width, staged + cell * lanes, bytes);
      }
    }
    ptx::cp_async_bulk_commit_group();
  }
#else
  __device__ void start() const {}
  __device__ void flush() const {}

  __device__ void write(const Plane& plane, const PlaneTarget& to) const {
    if (lane_id() * kPerLane >= to.channels) return;
#pragma unroll
    for (int y = 0; y < kHigh; ++y) {
      if (y >= to.high) break;
      const auto at = [&](int x) {
        return reinterpret_cast<Lane*>(to.data + (y * to.wide + x) * to.width) + lane_id();
      };
      Lane line[kWide] = {};
#pragma unroll
      for (int x = 0; x < kWide; ++x) {
        if (to.adds && x < to.wide) line[x] = *at(x);
      }
#pragma unroll
      for (int x = 0; x < kWide; ++x) {
#pragma unroll
        for (int c = 0; c < kPerLane; ++c) line[x].at[c] += plane[y][x].at[c];
        if (x < to.wide) *at(x) = line[x];
      }
    }
  }
#endif
};

}  // namespace torch_ops::continuous_conv
