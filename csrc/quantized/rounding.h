// quantize's arithmetic, the same on both devices: a true division, never a product with the
// reciprocal, which rounds some halves the other way.
#pragma once

#include "quantized/kernels.h"

namespace torch_ops::quantized {

// Takes up to `run` adjacent elements of one group.
template <class T>
struct RoundRun {
  using A = Acc<T>;
  Rounding p;
  int64_t run;
  int64_t groups = ceil_div(p.length, p.group);
  int64_t runs_in_group = ceil_div(p.group, run);

  int64_t count() const { return p.rows * groups * runs_in_group; }

  TORCH_OPS_HD void operator()(int64_t n) const {
    const int64_t number = n / runs_in_group, row = number / groups, group = number - row * groups;
    const A scale = p.scales.at<A>(row, group, static_cast<A>(p.scale));
    const A zero_point = p.zero_points.at<A>(row, group, static_cast<A>(p.zero_point));
    const bool is_bad = p.fault != nullptr && (scale == 0 || !std::isfinite(scale));
    if (is_bad) report_fault(p.fault, number);
    const A low = is_bad ? (p.is_signed ? -128 : 0) : p.low, high = is_bad ? low : p.high;

    const int64_t first = group * p.group + (n - number * runs_in_group) * run;
    const int64_t size = lesser(lesser((group + 1) * p.group, p.length) - first, run);
    const T* __restrict x = static_cast<const T*>(p.x) + row * p.length + first;
    uint8_t* __restrict values = p.values + row * p.length + first;
    for (int64_t k = 0; k < size; ++k) {
      const A steps = std::rint(widen(x[k]) / scale);
      const A value = (is_nan(steps) ? 0 : steps) + zero_point;
      values[k] = static_cast<uint8_t>(static_cast<int>(lesser(greater(value, low), high)));
    }
  }
};

}  // namespace torch_ops::quantized
