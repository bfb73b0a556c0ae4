// A warp takes one row, and a group of eight lanes one of its edges, dealing out the channels.
#include "common/cuda/launch.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/edge_gradient.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kWarps = 4;
constexpr int kGroup = 8;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    edge_gradients_kernel(const __grid_constant__ EdgeGradientParams p, bool packed) {
  using A = Acc<T>;
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.chunk.size) return;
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
  const Row row = p.geometry.lists.row(p.chunk[n]);
  for (int64_t k = row.begin + lane_id() / kGroup; k < row.end; k += kWarp / kGroup) {
    edge_gradient<T>(p, n, k, dot, total, member == 0);
  }
}

}  // namespace

void edge_gradients(const CudaContext& context, const EdgeGradientParams& p) {
  dispatch_floats(p.features.dtype, [&]<class T>(T) {
    const bool packed = p.features.channels % 4 == 0 && is_aligned<Pack<T, 4>>(p.features.data);
    launch(context, edge_gradients_kernel<T>, {ceil_div(p.chunk.size, kWarps), kWarps * kWarp}, p,
           packed);
  });
}

}  // namespace torch_ops::continuous_conv
