// How a warp of patches_sorted.cu gets a plane of sums from its registers into the patch.
//
// Memory takes patches more slowly than they are made, and stores that wait hold up every load of
// the multiprocessor, those from shared memory too. So from sm_90 on they go through the copy
// engine.
#pragma once

#include "common/cuda.cuh"

namespace torch_ops {

// The part of a patch that a plane's sums go to.
struct PlaneTarget {
  float* data;  // of the first cell, at the tile's first channel
  int wide;
  int high;
  int width;     // from cell to cell
  int channels;  // of the tile
  bool adds;     // to what this warp has written there before
};

// It lives in shared memory. All lanes call its functions together.
template <int kWide, int kHigh, int kPerLane>
struct PlaneWriter {
  using Lane = Pack<float, kPerLane>;
  using Plane = Lane[kHigh][kWide];

  static int bytes(int architecture) { return architecture >= 90 ? sizeof(Plane) * kWarp : 0; }

#if __CUDA_ARCH__ >= 900
  alignas(16) Lane staged[kHigh * kWide * kWarp];

  // Waits until what was written has arrived.
  __device__ void flush() const { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

  __device__ void write(const Plane& plane, const PlaneTarget& to) {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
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
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();

    // One copy if the cells follow each other in the patch, else one for each.
    const bool is_whole = to.channels == to.width;
    const int cells = to.wide * to.high;
    const int bytes = 4 * to.channels * (is_whole ? cells : 1);

#pragma unroll 1
    for (int cell = lane_id(); cell < (is_whole ? 1 : cells); cell += kWarp) {
      const auto out = __cvta_generic_to_global(to.data + cell * to.width);
      const uint32_t from = shared_address(staged + cell * lanes);
      if (to.adds) {
        asm volatile(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(out),
            "r"(from), "r"(bytes)
            : "memory");
      } else {
        // Otherwise the patches would push the features out of L2.
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile(
            "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
                out),
            "r"(from), "r"(bytes), "l"(policy)
            : "memory");
      }
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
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

}  // namespace torch_ops
