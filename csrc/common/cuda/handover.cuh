// Buffers in shared memory that some warps fill and others use. No warp waits for its own kind.
#pragma once

#include "common/cuda/launch.cuh"

namespace torch_ops {

// Counts rounds in which each of some warps arrives once: an mbarrier, or before sm_80 a counter.
class WarpArrivals {
 public:
  // By one thread, before a barrier of the block.
  __device__ void start(int warps) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(warps)
                 : "memory");
#else
    arrived_ = 0, warps_ = warps;
#endif
  }

  // Whoever waits for this round sees what the warp has done to shared memory.
  __device__ void arrive() {
    __syncwarp();
    if (lane_id() != 0) return;
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this))
        : "memory");
#else
    __threadfence_block();
    atomicAdd(&arrived_, 1);
#endif
  }

  // Until this many rounds are complete. At most one is missing, and none more has ended.
  __device__ void wait(uint32_t rounds) {
    while (!__all_sync(kAllLanes, are_complete(rounds))) {
    }
#if __CUDA_ARCH__ < 800
    __threadfence_block();
#endif
  }

 private:
  __device__ bool are_complete(uint32_t rounds) {
#if __CUDA_ARCH__ >= 800
    uint32_t is_complete;
    asm volatile(
        "{ .reg .pred p; mbarrier."
#if __CUDA_ARCH__ >= 900
        "try_wait"
#else
        "test_wait"
#endif
        ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(is_complete)
        : "r"(shared_address(this)), "r"((rounds + 1) % 2)
        : "memory");
    return is_complete != 0;
#else
    return static_cast<int32_t>(*const_cast<volatile uint32_t*>(&arrived_) - rounds * warps_) >= 0;
#endif
  }

  alignas(8) uint32_t arrived_;
  uint32_t warps_;
};

// Use number n is of buffer n % 2.
class Handover {
 public:
  // All threads of the block call it.
  __device__ void start(int filling_warps, int using_warps) {
    if (threadIdx.x < 2)
      filled_[threadIdx.x].start(filling_warps), emptied_[threadIdx.x].start(using_warps);
    __syncthreads();
  }

  __device__ void wait_until_empty(uint32_t n) { emptied_[n % 2].wait(n / 2); }
  __device__ void hand_over(uint32_t n) { filled_[n % 2].arrive(); }
  __device__ void wait_until_filled(uint32_t n) { filled_[n % 2].wait(n / 2 + 1); }
  __device__ void hand_back(uint32_t n) { emptied_[n % 2].arrive(); }

 private:
  WarpArrivals filled_[2];
  WarpArrivals emptied_[2];
};

}  // namespace torch_ops
