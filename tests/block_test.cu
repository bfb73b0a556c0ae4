// Runs every primitive of block.cuh in blocks of many shapes, and compares with the host's loops.
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <vector>

#include "common/cuda/launch.cuh"

using namespace torch_ops;

constexpr int kLength = 2500;
constexpr int kCounts[] = {0, 1, 31, 33, 1000, kLength};

// What one block writes. Each thread keeps its own copy of each reduction.
struct Results {
  int64_t id;
  int size;
  int thread_ids[1024];
  int filled[kLength + 1], counted[kLength], copied[kLength], negated[kLength], products[kLength];
  int sums[1024];
  double maxima[1024];
  int buffer[1024];
  int64_t sums_of_first[std::size(kCounts)][1024];
};

__global__ void primitives_kernel(const int* in, Pack<int, 8> counts, Results* all) {
  __shared__ int shared[1024];
  Results& out = all[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x];
  const int me = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  if (me == 0) out.id = block::id(), out.size = block::size();
  out.thread_ids[me] = block::thread_id();

  block::fill(out.filled, kLength, 7);
  block::iota(out.counted, kLength, -3);
  block::copy(in, kLength, out.copied);
  block::transform(in, kLength, out.negated, [](int x) { return -x; });
  block::transform(in, in + 1, kLength, out.products, [](int x, int y) { return x * y; });

  // Lanes arrive at different times, and reductions follow each other with no barrier between.
  __nanosleep(me * 37 % 500);
  const auto plus = [](auto x, auto y) { return x + y; };
  shared[block::size() - 1 - me] = in[me];
  out.sums[me] = block::reduce(shared, plus);
  out.buffer[me] = shared[block::size() - 1 - me];
  out.maxima[me] = block::reduce(in[me] - 1000.5, [](double x, double y) { return fmax(x, y); });
  for (int c = 0; c < sizeof(out.sums_of_first) / sizeof(out.sums_of_first[0]); ++c) {
    out.sums_of_first[c][me] = block::reduce_n(in, counts.at[c], int64_t{-1}, plus);
  }
}

int check_shape(dim3 shape, const int* in, Results* all) {
  const dim3 grid(2, 3, 2);
  const int size = shape.x * shape.y * shape.z;
  Pack<int, 8> counts{};
  std::ranges::copy(kCounts, counts.at);
  std::fill_n(all, 12, Results{});
  primitives_kernel<<<grid, shape>>>(in, counts, all);
  check_cuda(cudaGetLastError());
  check_cuda(cudaDeviceSynchronize());

  int failures = 0;
  const auto expect = [&](const char* name, int count, const auto& holds) {
    for (int i = 0; i < count; ++i) {
      if (holds(i)) continue;
      std::printf("%s is wrong at %d in a block of %u x %u x %u\n", name, i, shape.x, shape.y,
                  shape.z);
      ++failures;
      return;
    }
  };
  for (int b = 0; b < 12; ++b) {
    const Results& r = all[b];
    expect("id, size", 1, [&](int) { return r.id == b && r.size == size; });
    expect("thread_id", size, [&](int i) { return r.thread_ids[i] == i; });
    expect("fill", kLength + 1, [&](int i) { return r.filled[i] == (i < kLength ? 7 : 0); });
    expect("iota", kLength, [&](int i) { return r.counted[i] == i - 3; });
    expect("copy", kLength, [&](int i) { return r.copied[i] == in[i]; });
    expect("unary transform", kLength, [&](int i) { return r.negated[i] == -in[i]; });
    expect("binary transform", kLength, [&](int i) { return r.products[i] == in[i] * in[i + 1]; });
    const int sum = std::accumulate(in, in + size, 0);
    const double maximum = *std::max_element(in, in + size) - 1000.5;
    expect("reduce of a buffer", size,
           [&](int i) { return r.sums[i] == sum && r.buffer[i] == in[i]; });
    expect("reduce of values", size, [&](int i) { return r.maxima[i] == maximum; });
    for (size_t c = 0; c < std::size(kCounts); ++c) {
      const int total = kCounts[c] == 0 ? -1 : std::accumulate(in, in + kCounts[c], 0);
      expect("reduce_n", size, [&](int i) { return r.sums_of_first[c][i] == total; });
    }
  }
  return failures;
}

int main() try {
  int* in = nullptr;
  Results* all = nullptr;
  check_cuda(cudaMallocManaged(&in, (kLength + 1) * sizeof(int)));
  check_cuda(cudaMallocManaged(&all, 12 * sizeof(Results)));
  for (int i = 0; i <= kLength; ++i) in[i] = (i * 7919 + 5) % 1009 - 400;
  int failures = 0;
  for (const dim3 shape :
       {dim3(1), dim3(2), dim3(31), dim3(32), dim3(33), dim3(100), dim3(1023), dim3(1024),
        dim3(7, 5), dim3(1, 65), dim3(32, 32), dim3(3, 5, 7), dim3(1, 1, 64), dim3(16, 8, 8)}) {
    failures += check_shape(shape, in, all);
  }
  std::printf("%d failures\n", failures);
  return failures != 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 2;
}
