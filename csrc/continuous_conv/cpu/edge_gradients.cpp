#include "common/cpu/parallel.h"
#include "continuous_conv/edge_gradient.h"
#include "continuous_conv/edge_values.h"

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
    const auto each_edge = [&](int64_t n, int64_t begin, int64_t end) {
      dispatch_motions(p.geometry, [&](auto motions) {
        for (int64_t k = begin; k < end; ++k)
          edge_gradient<T, motions>(p, n, k, dot, std::identity{}, true);
      });
    };
    LongRows long_rows;
    parallel_for(p.chunk.size, 16, [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        const Row row = p.geometry.lists.row(p.chunk[n]);
        row.size() > p.geometry.longest_row ? long_rows.add(n) : each_edge(n, row.begin, row.end);
      }
    });
    for (const int64_t n : long_rows.rows) {
      const Row row = p.geometry.lists.row(p.chunk[n]);
      parallel_for(row.size(), 64, [&](int64_t begin, int64_t end) {
        each_edge(n, row.begin + begin, row.begin + end);
      });
    }
  });
}

void edge_values(const CpuContext& /*context*/, const EdgeValueParams& p) {
  const EdgeValues values{p, 1024};
  parallel_for(values.runs(), 1, [&](int64_t n, int64_t /*end*/) { values(n); });
}

}  // namespace torch_ops::continuous_conv
