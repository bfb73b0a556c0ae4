#include <map>
#include <mutex>

#include "common/cuda/launch.cuh"

namespace torch_ops {
namespace {

// Never launched. It has shared memory only if it was compiled for sm_90a.
__global__ void probe_kernel([[maybe_unused]] int* out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ volatile int mark[1];
  mark[0] = 1;
  *out = mark[0];
#endif
}

Chip query_chip(int device) {
  cudaFuncAttributes probe;
  check_cuda(cudaFuncGetAttributes(&probe, probe_kernel));
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  return {.architecture = probe.ptxVersion,
          .has_wgmma = probe.sharedSizeBytes > 0,
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes};
}

}  // namespace

Chip cuda_chip(int device) {
  static std::mutex mutex;
  static std::map<int, Chip> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(device)) known[device] = query_chip(device);
  return known[device];
}

}  // namespace torch_ops
