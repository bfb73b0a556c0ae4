// Sums over a window that slides down the rows, on either device.
//
// Nothing is ever subtracted, so no digits cancel and a NaN reaches only the windows that hold it.
// The windows that start in one aligned run of rows share most of their terms:
//
//     rows      | head (the run) |      middle      | tail |
//     window i       [i .....................................i)
//
// Each is a suffix of the head, all of the middle and a prefix of the tail. A long middle is mostly
// whole runs, so it is itself a window over the runs' sums: any size costs the same for each row.
#pragma once

#include "integral_image/kernels.h"

namespace torch_ops::integral_image {

constexpr int kLongRun = 16;
constexpr int64_t kLongestDirectWindow = 128;

struct WindowPlan : WindowParams {
  // Run number r starts at row origin + r kLongRun of `in`. Its windows are the kLongRun rows of
  // `out` from origin - first + r kLongRun on, where those exist.
  int64_t origin;
  int64_t runs;
  int64_t known_rows;           // how much of each middle is already summed, in `middles`
  Images<const void*> middles;  // [batch, runs, width], float64
  double inverse_size;

  TORCH_OPS_HD int64_t out_row(int64_t run) const { return origin - first + run * kLongRun; }
};

// With kInside all rows of all the windows exist.
template <int kRun, bool kExactMean, bool kInside, class Value, class Load, class Emit>
TORCH_OPS_HD void sum_steps(const WindowPlan& p, int64_t first, Value known, const Load& load,
                            const Emit& emit) {
  const auto inside = [&](int64_t y) {
    return kInside ? y : lesser(greater<int64_t>(y, 0), p.in.height);
  };
  const auto row = [&](int64_t y) {
    return kInside || (0 <= y && y < p.in.height) ? load(y) : Value{};
  };
  for (int step = 0; step < kLongRun; step += kRun) {
    const int64_t start = first + step;
    Value head[kRun];
    Value tail[kRun];
    for (int i = 0; i < kRun; ++i) head[i] = row(start + i);
    for (int i = 1; i < kRun; ++i) tail[i] = row(start + p.size + i - 1);

    // Several loads at a time, since each would otherwise wait for the one before.
    constexpr int kAhead = kRun == 1 ? 2 : kRun == 4 ? 4 : 8;
    const int64_t middle = inside(start + kRun + p.known_rows);
    const auto length = static_cast<int>(inside(start + p.size) - middle);
    Value rest = known;
    for (int done = 0; done < length; done += kAhead) {
      Value terms[kAhead];
      for (int i = 0; i < kAhead; ++i)
        terms[i] = done + i < length ? load(middle + done + i) : Value{};
      for (const Value& term : terms) rest += term;
    }

    for (int i = kRun - 2; i >= 0; --i) head[i] += head[i + 1];
    for (int i = 0; i < kRun; ++i) {
      if (i > 0) rest += tail[i];
      Value sum = head[i] + rest;
      if (p.mean && kInside && !kExactMean) {
        sum *= p.inverse_size;
      } else if (p.mean) {
        sum /= static_cast<double>(inside(start + i + p.size) - inside(start + i));
      }
      emit(step + i, sum);
    }
  }
}

// Calls emit(i, result) for the kLongRun windows of a run, in steps of kRun <= size.
// load(y) gives an existing row as a Value, which is a double or a vector of them.
template <int kRun, bool kExactMean, class Value, class Load, class Emit>
TORCH_OPS_HD void sum_run(const WindowPlan& p, int64_t run, Value known, const Load& load,
                          const Emit& emit) {
  const int64_t first = p.origin + run * kLongRun;
  if (first >= 0 && first + kLongRun - 1 + p.size <= p.in.height) {
    sum_steps<kRun, kExactMean, true>(p, first, known, load, emit);
  } else {
    sum_steps<kRun, kExactMean, false>(p, first, known, load, emit);
  }
}

// One element of the runs' sums.
template <class In>
struct SumOfRun {
  Images<const void*> in;
  Images<void*> out;  // contiguous

  TORCH_OPS_HD void operator()(int64_t n) const {
    const int64_t x = n % out.width;
    const int64_t first = n / out.width % out.height * kLongRun;
    const In* pixel = in.at<const In>(n / out.width / out.height, first, x);
    double sum = 0;
    for (int i = 0; i < kLongRun; ++i)
      sum += first + i < in.height ? widen(pixel[i * in.row_stride]) : 0;
    static_cast<double*>(out.data)[n] = sum;
  }
};

template <class In, class Context>
WindowPlan plan_windows(const Context& context, const WindowParams& p) {
  WindowPlan plan{p, p.first & -int64_t{kLongRun}, 0, 0, {}, 1 / static_cast<double>(p.size)};
  plan.runs = ceil_div(p.out.height - plan.out_row(0), kLongRun);
  if (p.size <= kLongestDirectWindow) return plan;

  const auto sums =
      scratch_images<double>(context, p.in.batch, ceil_div(p.in.height, kLongRun), p.in.width);
  const auto middles = scratch_images<double>(context, p.in.batch, plan.runs, p.in.width);
  const int64_t whole_runs = p.size / kLongRun - 1;
  for_each(context, sums.batch * sums.batch_stride, SumOfRun<In>{p.in, sums});
  sum_windows(context, {sums.readable(), middles, plan.origin / kLongRun + 1, whole_runs, false});
  plan.known_rows = whole_runs * kLongRun;
  plan.middles = middles.readable();
  return plan;
}

// Calls body(plan, std::integral_constant<int, kRun>{}).
template <class In, class Context, class Body>
void dispatch_run(const Context& context, const WindowParams& p, const Body& body) {
  const WindowPlan plan = plan_windows<In>(context, p);
  if (p.size >= kLongRun) return body(plan, std::integral_constant<int, kLongRun>{});
  if (p.size >= 4) return body(plan, std::integral_constant<int, 4>{});
  body(plan, std::integral_constant<int, 1>{});
}

}  // namespace torch_ops::integral_image
