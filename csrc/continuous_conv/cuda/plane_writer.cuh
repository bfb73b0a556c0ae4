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
  bool is_tiny;     // whether the row has had sums that TMA cannot add; the writer sets it
};

// It lives in shared memory. All lanes call its functions together.
template <int kWide, int kHigh, int kPerLane>
struct PlaneWriter {
  using Lane = Pack<float, kPerLane>;
  using Plane = Lane[kHigh][kWide];

  static int bytes(int architecture) { return architecture >= 90 ? sizeof(Plane) * kWarp : 0; }

#if __CUDA_ARCH__ >= 900
  alignas(16) Lane staged[kHigh * kWide * kWarp];

  // TMA flushes subnormal numbers as it adds. That matters only where all of a channel's sums are
  // below 2^-95, which their joint bits show.
  __device__ static bool has_tiny_sums(const Plane& plane) {
    bool any = false;
#pragma unroll
    for (int c = 0; c < kPerLane; ++c) {
      uint32_t bits = 0;
#pragma unroll
      for (int cell = 0; cell < kHigh * kWide; ++cell)
        bits |= __float_as_uint(plane[cell / kWide][cell % kWide].at[c]);
      any |= (bits << 1) - 1 < (32U << 24) - 1;
    }
    return __any_sync(kAllLanes, any);
  }

  // Inlined, it makes the compiler doubt that the warp stays together, which costs the kernel its
  // uniform registers and a sixth of its speed.
  __device__ __noinline__ void add_to_staged(PlaneTarget to, int lanes) {
#pragma unroll 1
    for (int cell = 0; cell < to.wide * to.high; ++cell) {
      for (int c = 0; c < kPerLane && lane_id() < lanes; ++c)
        staged[cell * lanes + lane_id()].at[c] +=
            __ldcg(to.data + cell * to.width + lane_id() * kPerLane + c);
    }
  }

  // Waits until what was written has arrived.
  __device__ void flush() const { ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{}); }

  __device__ void write(const Plane& plane, PlaneTarget& to) {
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
    if (to.is_partial) {
      to.is_tiny |= has_tiny_sums(plane);
      if (__any_sync(kAllLanes, to.adds && to.is_tiny)) add_to_staged(to, lanes);
    }
    fence_async_proxy();
    __syncwarp();

    // One copy if the cells follow each other in the patch, else one for each.
    const bool is_whole = to.channels == to.width;
    const int cells = to.wide * to.high;
    const int bytes = 4 * to.channels * (is_whole ? cells : 1);

#pragma unroll 1
    for (int cell = lane_id(); cell < (is_whole ? 1 : cells); cell += kWarp) {
      if (to.adds && !to.is_tiny) {
        tma_add(to.data + cell * to.width, staged + cell * lanes, bytes);
      } else {
        // Otherwise the patches would push the features out of L2.
        tma_store_streaming(to.data + cell * to.width, staged + cell * lanes, bytes);
      }
    }
    ptx::cp_async_bulk_commit_group();
  }
#else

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
