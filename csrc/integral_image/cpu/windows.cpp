// A thread takes a tile of runs and columns, with one SIMD lane to a column.
#include "integral_image/windows.h"

#include "common/cpu.h"

namespace torch_ops {
namespace {

// Small enough for the pages of a tile, and of its transpose, to stay in the TLB.
constexpr int64_t kTileRuns = 16;
constexpr int64_t kTileColumns = 128;
constexpr int kLanes = 4;
using Lanes [[gnu::vector_size(kLanes * sizeof(double))]] = double;

// With kFull the columns are adjacent in memory and all exist.
template <class T, bool kFull>
Lanes load_columns(const Images<const void*>& images, int64_t b, int64_t y, int64_t x) {
  const T* first = images.at<const T>(b, y, x);
  Lanes lanes{};
  for (int l = 0; l < kLanes; ++l) {
    if (kFull || x + l < images.width)
      lanes[l] = widen(first[kFull ? l : l * images.column_stride]);
  }
  return lanes;
}

template <class In, class Out, int kRun, bool kFull>
void sum_columns(const WindowPlan& p, int64_t b, int64_t run, int64_t x) {
  Lanes results[kLongRun];
  sum_run<kRun, std::is_same_v<Out, double>>(
      p, run, p.known_rows > 0 ? load_columns<double, kFull>(p.middles, b, run, x) : Lanes{},
      [&](int64_t y) { return load_columns<In, kFull>(p.in, b, y, x); },
      [&](int i, const Lanes& result) { results[i] = result; });

  const int64_t top = p.out_row(run);
  const int64_t end = lesser<int64_t>(kLongRun, p.out.height - top);
  for (int l = 0; l < kLanes && x + l < p.out.width; ++l) {
    Out* column = p.out.at<Out>(b, 0, x + l);
    for (int64_t i = greater<int64_t>(0, -top); i < end; ++i) {
      column[(top + i) * p.out.row_stride] = Out(static_cast<Acc<Out>>(results[i][l]));
    }
  }
}

template <class In, class Out, int kRun>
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
          for (int64_t run = first_run; run < lesser(first_run + kTileRuns, p.runs); ++run) {
            for (int64_t x = left; x < lesser(left + kTileColumns, p.in.width); x += kLanes) {
              if (x + kLanes <= p.in.width && p.in.column_stride == 1) {
                sum_columns<In, Out, kRun, true>(p, b, run, x);
              } else {
                sum_columns<In, Out, kRun, false>(p, b, run, x);
              }
            }
          }
        }
      });
}

}  // namespace

void sum_windows(const CpuContext& context, const WindowParams& p) {
  dispatch_windows(context, p, []<class In, class Out>(const WindowPlan& plan, In, Out, auto run) {
    sum_tiles<In, Out, decltype(run)::value>(plan);
  });
}

}  // namespace torch_ops
