// KPConv's basis, on either device.
#pragma once

#include "continuous_conv/dual.h"
#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {

// Takes four adjacent numbers of the result.
template <class A>
struct Influences {
  static constexpr int kRun = 4;
  InfluenceParams p;

  TORCH_OPS_HD void operator()(int64_t n) const {
    const int64_t first = n * kRun, left = p.edges * p.count - first;
    // A division in 64 bits would take as long as the rest.
    int64_t edge = first >> 32 == 0 ? static_cast<uint32_t>(first) / static_cast<uint32_t>(p.count)
                                    : first / p.count;
    auto k = static_cast<int>(first - edge * p.count);
    Pack<A, kRun> values{};
    A from[3] = {};
    for (int at = 0; at < kRun && at < left; ++at) {
      const A* to = static_cast<const A*>(p.points) + k * p.dimensions;
      A square = 0;
      for (int a = 0; a < 3 && a < p.dimensions; ++a) {
        if (at == 0 || k == 0)
          from[a] = static_cast<const A*>(p.displacement)[edge * p.dimensions + a];
        square += (from[a] - to[a]) * (from[a] - to[a]);
      }
      values.at[at] = square >= 1 ? 0 : 1 - quick_root(square);
      if (++k == p.count) k = 0, ++edge;
    }
    A* out = static_cast<A*>(p.out) + first;
    if (left >= kRun) *reinterpret_cast<Pack<A, kRun>*>(out) = values;
    for (int at = 0; at < kRun && left < kRun && at < left; ++at) out[at] = values.at[at];
  }
};

template <class Context>
void find_influences(const Context& context, const InfluenceParams& p) {
  dispatch<float, double>(p.dtype, [&]<class A>(A) {
    for_each(context, ceil_div(p.edges * p.count, Influences<A>::kRun), Influences<A>{p});
  });
}

}  // namespace torch_ops::continuous_conv
