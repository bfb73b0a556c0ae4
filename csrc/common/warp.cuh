// Warp-wide reductions, from cooperative groups, and scans.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "common/cuda.cuh"

namespace torch_ops {

namespace cg = cooperative_groups;

__device__ inline auto this_warp() {
  return cg::tiled_partition<kWarp>(cg::this_thread_block());
}

// Inclusive sums within groups of adjacent lanes, given each lane's rank in its group. Cooperative
// groups need that size at compile time. All 32 lanes call it.
template <class T>
__device__ T scan_lanes(T value, int rank) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T other = __shfl_up_sync(kAllLanes, value, step);
    if (rank >= step) value += other;
  }
  return value;
}

}  // namespace torch_ops
