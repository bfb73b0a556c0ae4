// Launching kernels and CUB algorithms.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/context.h"
#include "common/cuda/block.cuh"
#include "common/scalar.h"

namespace torch_ops {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not inherit it
  std::string message = std::string("torch_ops: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message +=
        ". The library was not built for this GPU: rebuild it on this machine, or add the "
        "GPU to TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

// A block has 48 KB of shared memory without asking. 1 KB is left to its static arrays.
constexpr int kStaticSharedBytes = 1 << 10;
constexpr int kDefaultSharedBytes = (48 << 10) - kStaticSharedBytes;

// It always asks for the limit, so that threads which launch different sizes do not race.
template <class Kernel>
void allow_shared_bytes(const CudaContext& context, Kernel* kernel, size_t bytes) {
  if (bytes <= kDefaultSharedBytes) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  context.chip.shared_bytes));
}

// How many blocks the whole GPU runs at once.
template <class Kernel>
int resident_blocks(const CudaContext& context, Kernel* kernel, int threads, size_t shared_bytes) {
  allow_shared_bytes(context, kernel, shared_bytes);
  int blocks = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return blocks * context.chip.multiprocessors;
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int shared_percent = -1;  // for launch_dependent: how to split an SM's cache, as against L1
};

template <class... Params, class... Args>
void launch(const CudaContext& context, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int32_t>::max()) check_cuda(cudaErrorInvalidConfiguration);
  allow_shared_bytes(context, kernel, grid.shared_bytes);
  kernel<<<static_cast<unsigned>(grid.blocks), grid.threads, grid.shared_bytes, context.stream>>>(
      args...);
  check_cuda(cudaGetLastError());
}

// Like launch, but from sm_90 on the kernel may start while the one before it still runs. It has to
// call wait_for_predecessor before it touches global memory.
template <class... Params, class... Args>
void launch_dependent(const CudaContext& context, void (*kernel)(Params...), Grid grid,
                      const Args&... args) {
  if (grid.blocks == 0 || grid.blocks > std::numeric_limits<int32_t>::max() ||
      context.chip.architecture < 90)
    return launch(context, kernel, grid, args...);
  allow_shared_bytes(context, kernel, grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributePreferredSharedMemoryCarveout}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.sharedMemCarveout = grid.shared_percent;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads),
                                  grid.shared_bytes, context.stream,
                                  attributes,        grid.shared_percent < 0 ? 1U : 2U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

// For a kernel that synchronises its whole grid, which must fit on the GPU at once.
template <class... Params, class... Args>
void launch_cooperative(const CudaContext& context, void (*kernel)(Params...), Grid grid,
                        const Args&... args) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeCooperative};
  attribute.val.cooperative = 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), 0,
                                  context.stream,    &attribute,         1};
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

__device__ inline void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets a dependent launch take its place on the GPU once every block has come this far.
__device__ inline void start_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Calls a CUB algorithm twice, as they all want: to size its scratch memory, then to run.
template <class Algorithm>
void run_cub(const CudaContext& context, const Algorithm& algorithm) {
  size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes));
  check_cuda(algorithm(context.allocate(static_cast<int64_t>(bytes) + 1), bytes));
}

// These two are for the one-dimensional grids of `launch`.
__device__ inline int lane_id() {
  return threadIdx.x % kWarp;
}
__device__ inline int64_t global_thread_id() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// The block's dynamic shared memory, uninitialised.
template <class T>
__device__ T& dynamic_shared() {
  static_assert(alignof(T) <= 128);
  extern __shared__ __align__(128) char dynamic_memory[];
  return *reinterpret_cast<T*>(dynamic_memory);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  if (const int64_t i = global_thread_id(); i < count) body(i);
}

// Calls body(i) for each i in [0, count), one thread each. cpu/parallel.h has the twin.
template <class Body>
void for_each(const CudaContext& context, int64_t count, const Body& body) {
  constexpr int kThreads = 256;
  launch(context, for_each_kernel<Body>, {ceil_div(count, kThreads), kThreads}, count, body);
}

}  // namespace torch_ops
