// Warp-wide reductions, from cooperative groups.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "common/cuda.cuh"

namespace torch_ops {

namespace cg = cooperative_groups;

__device__ inline auto this_warp() {
  return cg::tiled_partition<kWarp>(cg::this_thread_block());
}

}  // namespace torch_ops
