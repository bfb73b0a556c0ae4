// A warp takes one row, and a group of eight lanes one of its edges, dealing out the channels.
// Long rows are only listed, and a second launch deals out each one's edges over all its warps.
#include "common/cuda/launch.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/edge_gradient.h"
#include "continuous_conv/edge_values.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kWarps = 4;
constexpr int kGroup = 8;

// The edges of the chunk's n-th row from `first` on, in steps of `step`.
template <class T, int kMotions>
__device__ void each_edge(const EdgeGradientParams& p, bool packed, int64_t n, int64_t first,
                          int64_t end, int64_t step) {
  using A = Acc<T>;
  const int member = lane_id() % kGroup;
  const unsigned group = ((1U << kGroup) - 1) << (lane_id() - member);

  const auto dot = [&](const A* a, const T* b) {
    A sum = 0;
    if (packed) {
      for (int64_t c = 4 * member; c < p.features.channels; c += 4 * kGroup) {
        const auto left = *reinterpret_cast<const Pack<A, 4>*>(a + c);
        const auto right = *reinterpret_cast<const Pack<T, 4>*>(b + c);
        for (int l = 0; l < 4; ++l) sum += left.at[l] * widen(right.at[l]);
      }
    } else {
      for (int64_t c = member; c < p.features.channels; c += kGroup) sum += a[c] * widen(b[c]);
    }
    return sum;
  };
  const auto total = [&](A part) { return sum_lanes(part, kGroup, 1, group); };
  for (int64_t k = first; k < end; k += step)
    edge_gradient<T, kMotions>(p, n, k, dot, total, member == 0);
}

// long_rows: [1 + chunk], their count and then their places in the chunk, in any order
template <class T, int kMotions>
__global__ void __launch_bounds__(kWarps* kWarp)
    edge_gradients_kernel(const __grid_constant__ EdgeGradientParams p, bool packed,
                          int32_t* long_rows) {
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.chunk.size) return;
  const Row row = p.geometry.lists.row(p.chunk[n]);
  if (row.size() <= p.geometry.longest_row)
    return each_edge<T, kMotions>(p, packed, n, row.begin + lane_id() / kGroup, row.end,
                                  kWarp / kGroup);
  if (lane_id() == 0) long_rows[1 + atomicAdd(long_rows, 1)] = static_cast<int32_t>(n);
}

template <class T, int kMotions>
__global__ void __launch_bounds__(kWarps* kWarp)
    long_edge_gradients_kernel(const __grid_constant__ EdgeGradientParams p, bool packed,
                               const int32_t* long_rows) {
  const int64_t groups = int64_t{gridDim.x} * blockDim.x / kGroup;
  for (int listed = 1; listed <= long_rows[0]; ++listed) {
    const int64_t n = long_rows[listed];
    const Row row = p.geometry.lists.row(p.chunk[n]);
    // Edge k goes to group k % groups, so that the rows spread over all of them.
    const int64_t ahead = (global_thread_id() / kGroup + groups - row.begin % groups) % groups;
    each_edge<T, kMotions>(p, packed, n, row.begin + ahead, row.end, groups);
  }
}

}  // namespace

void edge_gradients(const CudaContext& context, const EdgeGradientParams& p) {
  auto* long_rows = context.scratch<int32_t>(1 + p.chunk.size);
  check_cuda(cudaMemsetAsync(long_rows, 0, sizeof(int32_t), context.stream));
  dispatch_floats(p.features.dtype, [&]<class T>(T) {
    const bool packed = p.features.channels % 4 == 0 && is_aligned<Pack<T, 4>>(p.features.data);
    dispatch_motions(p.geometry, [&](auto motions) {
      launch(context, edge_gradients_kernel<T, motions>,
             {ceil_div(p.chunk.size, kWarps), kWarps * kWarp}, p, packed, long_rows);
      if (p.geometry.lists.entries > p.geometry.longest_row)
        launch(context, long_edge_gradients_kernel<T, motions>,
               {4 * context.chip.multiprocessors, kWarps * kWarp}, p, packed, long_rows);
    });
  });
}

void edge_values(const CudaContext& context, const EdgeValueParams& p) {
  const EdgeValues values{p, 4};
  for_each(context, values.runs(), values);
}

}  // namespace torch_ops::continuous_conv
