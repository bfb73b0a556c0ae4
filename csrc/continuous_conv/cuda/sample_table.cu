// The second stage where the filter comes first. Sixteen lanes take one row, and each an edge at a
// time: it interpolates among eight cells of its column's table.
#include "common/cuda/launch.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 16;
constexpr int kRun = 16;  // a lane's edges that are summed apart, so that a row keeps its digits
using Cell = Pack<float, TableParams::kWidth>;

template <class T>
__global__ void __launch_bounds__(kThreads)
    sample_table_kernel(const __grid_constant__ TableParams p) {
  const Geometry& g = p.geometry;
  const int64_t n = global_thread_id() / kLanes;
  const int member = threadIdx.x % kLanes;
  const bool has_row = n < g.lists.rows;
  const int64_t i = has_row ? Chunk{p.order, 0, 0}[n] : 0;
  const Row row = has_row ? g.short_row(i) : Row{0, 0, true};

  Cell sum{}, run{};
  int in_run = 0;
  for (int64_t k = row.begin + member; k < row.end; k += kLanes) {
    const Edge<float> edge = read_edge<float>(g, i, k);
    const Sample<float> sample = sample_of(g, edge);
    const Corners<float> corners(g, sample.t);
    const Cell* table = reinterpret_cast<const Cell*>(p.table) + int64_t{edge.column} * g.cells();
    Cell values[8] = {};
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if (edge.column >= 0) values[c] = table[corners.cell(c)];
    }
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      for (int o = 0; o < TableParams::kWidth; ++o)
        run.at[o] += sample.weight * corners.weight(c) * values[c].at[o];
    }
    if (++in_run % kRun != 0) continue;
    for (int o = 0; o < TableParams::kWidth; ++o) sum.at[o] += run.at[o], run.at[o] = 0;
  }
#pragma unroll
  for (int o = 0; o < TableParams::kWidth; ++o) {
    sum.at[o] = sum_lanes(sum.at[o] + run.at[o], kLanes);
    if (has_row && member == o && o < p.out.channels)
      static_cast<T*>(p.out.data)[i * p.out.channels + o] = row.valid ? T(sum.at[o]) : poison<T>();
  }
}

template <class T>
void lay_out_as(const CudaContext& context, const SweepParams& p, float* matrix) {
  const int64_t cells = p.geometry.cells();
  for_each(context, p.column_values.channels * cells * TableParams::kWidth,
           [=, filters = p.filters, outputs = p.outputs] __device__(int64_t at) {
             const int64_t line = at / TableParams::kWidth, output = at % TableParams::kWidth;
             matrix[at] = output < outputs
                              ? widen(filters.at<const T>(line % cells, line / cells, output))
                              : 0;
           });
}

}  // namespace

void lay_out_filters(const CudaContext& context, const SweepParams& p, float* matrix) {
  dispatch<Half, BFloat16, float>(p.column_values.dtype,
                                  [&]<class T>(T) { lay_out_as<T>(context, p, matrix); });
}

void sample_table(const CudaContext& context, const TableParams& p) {
  dispatch<Half, BFloat16, float>(p.out.dtype, [&]<class T>(T) {
    launch(context, sample_table_kernel<T>,
           {ceil_div(p.geometry.lists.rows * kLanes, kThreads), kThreads}, p);
  });
}

}  // namespace torch_ops::continuous_conv
