// A thread takes a tile of runs and columns, with one SIMD lane to a column.
#include "integral_image/windows.h"
#include "common/cpu/simd.h"

#include "common/cpu/parallel.h"

namespace torch_ops::integral_image {
namespace {

// Small enough for the pages of a tile, and of its transpose, to stay in the TLB.
constexpr int64_t kTileRuns = 16;
constexpr int64_t kTileColumns = 128;
constexpr int kLanes = 4;
using Lanes = Simd<double, kLanes>;

// Value is Lanes for kLanes columns, or double for one.
template <class T, int kRun, class Value>
void sum_columns(const WindowPlan& p, int64_t b, int64_t run, int64_t x) {
  constexpr int kColumns = std::is_same_v<Value, Lanes> ? kLanes : 1;
  const auto load = [](const auto* at) {
    if constexpr (kColumns == 1) {
      return double{at[0]};
    } else {
      return Lanes{at[0], at[1], at[2], at[3]};
    }
  };
  const T* column = p.in.at<const T>(b, 0, x);
  Pack<double, kColumns> results[kLongRun];
  sum_run<kRun, std::is_same_v<T, double>>(
      p, run, p.known_rows > 0 ? load(p.middles.at<const double>(b, run, x)) : Value{},
      [&](int64_t y) { return load(column + y * p.in.row_stride); },
      [&](int i, const Value& result) { memcpy(&results[i], &result, sizeof(Value)); });

  const int64_t top = p.out_row(run);
  const auto end = lesser<int64_t>(kLongRun, p.out.height - top);
  for (int l = 0; l < kColumns; ++l) {
    T* out = p.out.at<T>(b, 0, x + l);
    for (auto i = greater<int64_t>(0, -top); i < end; ++i)
      out[(top + i) * p.out.row_stride] = static_cast<T>(results[i].at[l]);
  }
}

template <class T, int kRun>
void sum_tiles(const WindowPlan& plan) {
  const int64_t across = ceil_div(plan.in.width, kTileColumns);
  const int64_t down = ceil_div(plan.runs, kTileRuns);
  const int64_t pixels =
      lesser(plan.in.width, kTileColumns) * lesser(plan.runs, kTileRuns) * kLongRun;
  parallel_for(
      plan.in.batch * down * across, ceil_div(1 << 14, pixels), [&](int64_t begin, int64_t end) {
        const WindowPlan p = plan;
        for (int64_t tile = begin; tile < end; ++tile) {
          const int64_t b = tile / across / down;
          const int64_t first_run = tile / across % down * kTileRuns;
          const int64_t left = tile % across * kTileColumns;
          const int64_t right = lesser(left + kTileColumns, p.in.width);
          for (int64_t run = first_run; run < lesser(first_run + kTileRuns, p.runs); ++run) {
            int64_t x = left;
            for (; x + kLanes <= right; x += kLanes) sum_columns<T, kRun, Lanes>(p, b, run, x);
            for (; x < right; ++x) sum_columns<T, kRun, double>(p, b, run, x);
          }
        }
      });
}

}  // namespace

void sum_windows(const CpuContext& context, const WindowParams& p) {
  dispatch<float, double>(p.in.dtype, [&]<class T>(T) {
    dispatch_run<T>(context, p, [](const WindowPlan& plan, auto run) {
      sum_tiles<T, decltype(run)::value>(plan);
    });
  });
}

}  // namespace torch_ops::integral_image
