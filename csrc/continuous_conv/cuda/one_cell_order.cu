// A warp of one_cell.cu pays for each cell that any of its rows uses: on a surface of voxels 23 of
// 27, where a row has 13. So rows that use the same cells are brought together, but only within
// pieces of the order, which keeps those that share features close.
#include <cub/block/block_radix_sort.cuh>

#include "continuous_conv/cuda/cell_lists.cuh"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kThreads = 512;
constexpr int kRows = 4;  // of a thread

__global__ void __launch_bounds__(kThreads, 2)
    order_by_cells_kernel(const __grid_constant__ Geometry g, const int32_t* order, int32_t* out) {
  using Sort = cub::BlockRadixSort<uint32_t, kThreads, kRows, int32_t, 5>;
  __shared__ union {
    typename Sort::TempStorage sorting;
    Pack<uint32_t, kRows> masks[kThreads];
  } shared;
  const int64_t top = int64_t{blockIdx.x} * kThreads * kRows;
  const auto row_at = [&](int place) {
    return top + place < g.lists.rows ? static_cast<int32_t>(Chunk{order, top, 0}[place]) : -1;
  };
#pragma unroll 1
  for (int place = threadIdx.x; place < kThreads * kRows; place += kThreads) {
    const int32_t i = row_at(place);
    const Row row = i >= 0 ? g.short_row(i) : Row{};
    uint32_t mask = i >= 0 ? 0 : ~0U;  // the sort is stable, so no row comes after these
    if (row.size() > 0) {
      for_each_cell(
          g, i, row.begin, static_cast<int>(row.size()),
          [&](int /*e*/, int cell, int32_t /*column*/, float /*weight*/) { mask |= 1U << cell; });
    }
    shared.masks[place / kRows].at[place % kRows] = mask;
  }
  __syncthreads();
  Pack<uint32_t, kRows> masks = shared.masks[threadIdx.x];
  int32_t rows[kRows];
  for (int n = 0; n < kRows; ++n) rows[n] = row_at(threadIdx.x * kRows + n);
  __syncthreads();
  Sort(shared.sorting).SortBlockedToStriped(masks.at, rows, 0, g.cells());
  for (int n = 0; n < kRows; ++n) {
    if (rows[n] >= 0) out[top + n * kThreads + threadIdx.x] = rows[n];
  }
}

}  // namespace

void order_by_cells(const CudaContext& context, const Geometry& g, const int32_t* order,
                    int32_t* out) {
  launch(context, order_by_cells_kernel, {ceil_div(g.lists.rows, kThreads * kRows), kThreads}, g,
         order, out);
}

}  // namespace torch_ops::continuous_conv
