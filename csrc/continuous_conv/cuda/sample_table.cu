// The second stage where the filter comes first. Sixteen lanes take one row, and each an edge at a
// time: it interpolates among eight cells of its column's table. The edges' gradients do the same.
#include "common/cuda/launch.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/edge_gradient.h"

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

template <int kMotions>
__global__ void __launch_bounds__(kThreads)
    table_gradients_kernel(const __grid_constant__ TableGradientParams p, int64_t pieces) {
  const Geometry& g = p.edges.geometry;
  const int64_t n = global_thread_id() / kLanes;
  if (n >= pieces) return;
  const Piece piece(g.lists, p.edges.chunk.order, p.piece, n);
  const auto sum_at = [&](const Edge<float>& edge, const Vector<float>& t) {
    const Cell few = reinterpret_cast<const Cell*>(p.few)[p.is_by_column ? piece.row : edge.column];
    const Cell* table = reinterpret_cast<const Cell*>(p.table) +
                        (p.is_by_column ? edge.column : piece.row) * g.cells();
    return interpolate(Corners<float>(g, t), [&](int cell) {
      const Cell values = table[cell];
      float product = 0;
      for (int o = 0; o < TableParams::kWidth; ++o) product += values.at[o] * few.at[o];
      return product;
    });
  };
  for (int64_t k = piece.edges.begin + threadIdx.x % kLanes; k < piece.edges.end; k += kLanes)
    store_edge_gradient<kMotions>(p.edges, k, read_edge<float>(g, piece.row, k), sum_at, true);
}

template <class T>
struct LayOutFilters {
  FilterView<const void*> filters;
  int64_t cells, outputs;
  float* matrix;

  __device__ void operator()(int64_t at) const {
    const int64_t line = at / TableParams::kWidth, output = at % TableParams::kWidth;
    matrix[at] =
        output < outputs ? widen(filters.at<const T>(line % cells, line / cells, output)) : 0;
  }
};

}  // namespace

void lay_out_filters(const CudaContext& context, DType dtype, FilterView<const void*> filters,
                     int64_t cells, int64_t channels, int64_t outputs, float* matrix) {
  dispatch<Half, BFloat16, float>(dtype, [&]<class T>(T) {
    for_each(context, channels * cells * TableParams::kWidth,
             LayOutFilters<T>{filters, cells, outputs, matrix});
  });
}

void table_gradients(const CudaContext& context, const TableGradientParams& p) {
  const int64_t pieces = Piece::count(p.edges.geometry.lists, p.piece);
  launch(context,
         p.edges.geometry.motions == 0 ? table_gradients_kernel<0> : table_gradients_kernel<1>,
         {ceil_div(pieces * kLanes, kThreads), kThreads}, p, pieces);
}

void sample_table(const CudaContext& context, const TableParams& p) {
  dispatch<Half, BFloat16, float>(p.out.dtype, [&]<class T>(T) {
    launch(context, sample_table_kernel<T>,
           {ceil_div(p.geometry.lists.rows * kLanes, kThreads), kThreads}, p);
  });
}

}  // namespace torch_ops::continuous_conv
