// The right operand of a warpgroup's products, in shared memory: panels, each with one line of
// every row. The 16-byte chunks of a line are swizzled by its row, as wgmma wants them.
#pragma once

#include "common/cuda/wgmma.cuh"

namespace torch_ops {

constexpr int kLineBytes = kTileBytes;

__device__ inline unsigned swizzled(unsigned row, unsigned byte) {
  return in_tile<kLineBytes>(row, byte);
}

// Shows the stores that came before it to the products that come after.
__device__ inline void publish_panels() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_async_proxy();
#endif
}

// Without wgmma: 32 bytes of 16 rows from `first` on, as the operands of two mma.sync. `start` is
// the shared_address of those bytes in row 0.
__device__ inline Fragment load_from_panel(uint32_t start, int first) {
  const int row = lane_id() / 16 * 8 + lane_id() % 8, byte = lane_id() / 8 % 2 * 16;
  return load_blocks((start + byte ^ row % 8 * 16) + (first + row) * kLineBytes);
}

// Adds a product with those rows to the sums that wgmma would have for them.
template <class T>
__device__ void mma_with_panel(float* sums, const Fragment& a, const Fragment& rows) {
  mma<T>(reinterpret_cast<float (&)[4]>(sums[0]), a, rows.at);
  mma<T>(reinterpret_cast<float (&)[4]>(sums[4]), a, rows.at + 2);
}

}  // namespace torch_ops
