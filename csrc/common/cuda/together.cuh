// Fewer launches and allocations, which are most of the time of a small call.
#pragma once

#include "common/cuda/launch.cuh"

namespace torch_ops {

constexpr int kJobThreads = 256;

// A job has job.blocks() blocks, whose threads call job(block).
template <class Job>
__global__ void __launch_bounds__(kJobThreads) job_kernel(const __grid_constant__ Job job) {
  job(blockIdx.x);
}

template <class First, class Second>
struct TwoJobs {
  First first;
  Second second;

  TORCH_OPS_HD int64_t blocks() const { return first.blocks() + second.blocks(); }
  __device__ void operator()(int64_t block) const {
    block < first.blocks() ? first(block) : second(block - first.blocks());
  }
};

template <class Job>
void launch_together(const CudaContext& context, const Job& job) {
  launch(context, job_kernel<Job>, {job.blocks(), kJobThreads}, job);
}

// Independent jobs in one launch.
template <class First, class Second, class... Rest>
void launch_together(const CudaContext& context, const First& first, const Second& second,
                     const Rest&... rest) {
  launch_together(context, TwoJobs<First, Second>{first, second}, rest...);
}

// Scratch arrays in one allocation. lay_out(place) calls place(pointer, count) for each of them.
template <class LayOut>
void allocate_together(const CudaContext& context, const LayOut& lay_out) {
  constexpr int64_t kAlignment = 256;
  const auto rounded = [](int64_t bytes) { return ceil_div(bytes, kAlignment) * kAlignment; };
  int64_t bytes = 0;
  lay_out([&]<class T>(T*&, int64_t count) { bytes += rounded(count * sizeof(T)); });
  auto* next = static_cast<char*>(context.allocate(bytes));
  lay_out([&]<class T>(T*& pointer, int64_t count) {
    pointer = reinterpret_cast<T*>(next);
    next += rounded(count * sizeof(T));
  });
}

}  // namespace torch_ops
