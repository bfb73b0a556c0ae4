// Bulk copies by the tensor memory accelerator (TMA), from sm_90 on, and the ring of shared-memory
// stages that they fill.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "common/cuda/launch.cuh"

namespace torch_ops {

// A tile's rows are this many bytes, swizzled in groups of eight rows.
constexpr int kTileBytes = 128;

// For tma_load_tile: a matrix of `rows` rows of `bytes` bytes, cut into tiles of `tile_rows` rows.
// Those may also be 32 or 64 bytes wide.
CUtensorMap tensor_map(const void* data, int64_t rows, int64_t bytes, int64_t stride, int tile_rows,
                       int tile_bytes = kTileBytes);

// Where a byte of such a tile lies.
template <int kBytes>
__device__ unsigned in_tile(unsigned row, unsigned byte) {
  return row * kBytes + (byte ^ row / (kTileBytes / kBytes) % (kBytes / 16) * 16);
}

#if __CUDA_ARCH__ >= 900

namespace ptx = cuda::ptx;

// Lets TMA and wgmma see this thread's stores to shared memory, after a barrier.
__device__ inline void fence_async_proxy() {
  ptx::fence_proxy_async(ptx::space_shared);
}

// The mbarriers of a ring of kStages stages, in shared memory. Producer and consumers each count
// the stages that they have used; use number n is of stage n % kStages.
template <int kStages>
class Pipeline {
 public:
  // All threads of the block call it. `consumers` threads release each use.
  __device__ void start(int consumers) {
    if (threadIdx.x < kStages) {
      ptx::mbarrier_init(&filled_[threadIdx.x], 1);
      ptx::mbarrier_init(&emptied_[threadIdx.x], consumers);
      fence_async_proxy();
    }
    __syncthreads();
  }

  // The producer waits for the stage, and announces its bytes. The loads take the result.
  __device__ uint64_t* acquire(unsigned n, int bytes) {
    wait(&emptied_[n % kStages], (n / kStages + 1) % 2);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                   &filled_[n % kStages], bytes);
    return &filled_[n % kStages];
  }

  __device__ void wait_until_filled(unsigned n) { wait(&filled_[n % kStages], n / kStages % 2); }
  __device__ void release(unsigned n) { ptx::mbarrier_arrive(&emptied_[n % kStages]); }

 private:
  __device__ static void wait(uint64_t* barrier, uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
  }

  uint64_t filled_[kStages];
  uint64_t emptied_[kStages];
};

// `to` is a shared_address. What lies outside the matrix arrives as zeros.
__device__ inline void tma_load_tile(const CUtensorMap& map, int byte, int row, uint32_t to,
                                     uint64_t* filled) {
  const int32_t corner[2] = {byte, row};
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, __cvta_shared_to_generic(to),
                            &map, corner, filled);
}

// These two move a multiple of 16 aligned bytes.
__device__ inline void tma_load(const void* from, int bytes, uint32_t to, uint64_t* filled) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, __cvta_shared_to_generic(to), from,
                     bytes, filled);
}

// What it writes is the first to leave L2. cuda::ptx has no cache hints.
__device__ inline void tma_store_streaming(void* to, const void* from, int bytes) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(shared_address(from)), "r"(bytes),
                 "l"(policy)
               : "memory");
}

#endif

}  // namespace torch_ops
