// Copies from global to shared memory that hold no register while they are in flight.
#pragma once

#include "common/cuda/launch.cuh"

namespace torch_ops {

// 16 aligned bytes, or zeros if not `wanted`. Before sm_80 the copy is an ordinary one.
__device__ inline void copy_async(void* to, const void* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = wanted ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

// The same through L1, for what other warps read too.
__device__ inline void copy_async_cached(void* to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
#else
  copy_async(to, from, wanted);
#endif
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Ends a group of this thread's copies, and waits for all but the last kPending groups.
template <int kPending>
__device__ void wait_for_earlier_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// The wait alone.
template <int kPending>
__device__ void wait_for_all_copies_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Waits for this thread's copies. A barrier then shows them to the others.
__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace torch_ops
