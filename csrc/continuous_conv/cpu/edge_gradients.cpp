#include "common/cpu/parallel.h"
#include "continuous_conv/edge_gradient.h"

namespace torch_ops::continuous_conv {

void edge_gradients(const CpuContext& /*context*/, const EdgeGradientParams& p) {
  dispatch_floats(p.features.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const auto dot = [channels = p.features.channels](const A* a, const T* b) {
      A sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t c = 0; c < channels; ++c) sum += a[c] * widen(b[c]);
      return sum;
    };
    parallel_for(p.chunk.size, 16, [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        const Row row = p.geometry.lists.row(p.chunk[n]);
        for (int64_t k = row.begin; k < row.end; ++k)
          edge_gradient<T>(p, n, k, dot, std::identity{}, true);
      }
    });
  });
}

}  // namespace torch_ops::continuous_conv
