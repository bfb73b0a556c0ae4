// Products with a vector that read the structure as it is, in one launch. A group of lanes takes
// one row, and gathers x through L1. Rows that are too long for that go to the whole block in turn.
// A bad column or offset makes its own row NaN.
#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 8;    // entries for each lane
constexpr int kMostSteps = 16;  // of kInFlight entries, in a group's row

// The terms of entries first, first + lanes, ... of `count`, kInFlight of them.
template <class T, class Index>
__device__ Acc<T> sum_step(const Product& p, int64_t begin, int first, int count, int lanes) {
  const T* values_at = static_cast<const T*>(p.values) + begin;
  const Index* columns_at = static_cast<const Index*>(p.matrix.index.data) + begin;
  T values[kInFlight], x[kInFlight];
  Index columns[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int e = first + i * lanes;
    columns[i] = e < count ? load_once(columns_at + e) : -1;
    values[i] = e < count ? load_once(values_at + e) : T{};
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    x[i] = is_column(p.matrix, columns[i]) ? static_cast<const T*>(p.x)[columns[i]]
           : first + i * lanes < count     ? poison<T>()
                                           : T{};
  }
  Acc<T> sum = 0;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) sum += widen(values[i]) * widen(x[i]);
  return sum;
}

template <class T, class Index>
__global__ void __launch_bounds__(kThreads, sizeof(T) + sizeof(Index) > 8 ? 4 : 6)
    rows_kernel(const __grid_constant__ Product p, int lanes) {
  const int shift = __popc(lanes - 1), member = threadIdx.x & (lanes - 1);
  const int64_t i = global_thread_id() >> shift;
  const auto row_at = [&](int64_t n) {
    return n < p.matrix.rows ? p.matrix.row(n) : Row{0, 0, true};
  };
  const auto is_long = [&](Row row) { return row.size() > kMostSteps * kInFlight * lanes; };
  const Row row = row_at(i);
  const int count = is_long(row) ? 0 : static_cast<int>(row.size());
  Acc<T> sum = row.valid ? 0 : poison<Acc<T>>();
  for (int first = member; first < count; first += kInFlight * lanes)
    sum += sum_step<T, Index>(p, row.begin, first, count, lanes);
  sum = sum_lanes(sum, lanes);
  if (member == 0 && i < p.matrix.rows && !is_long(row)) p.store<T>(i, sum);

  if (!__syncthreads_or(is_long(row))) return;
  const int64_t top = int64_t{blockIdx.x} * kThreads >> shift;
  for (int64_t n = top; n < top + (kThreads >> shift); ++n) {
    const Row shared = row_at(n);
    if (!is_long(shared)) continue;
    double total = 0;
    for (int64_t begin = shared.begin; begin < shared.end; begin += kInFlight * kThreads) {
      const auto left = static_cast<int>(lesser<int64_t>(shared.end - begin, kInFlight * kThreads));
      total += sum_step<T, Index>(p, begin, threadIdx.x, left, kThreads);
    }
    total = block::reduce(total, cg::plus<double>());
    if (threadIdx.x == 0) p.store<T>(n, static_cast<Acc<T>>(total));
  }
}

}  // namespace

void multiply_rows(const CudaContext& context, const Product& p, int lanes) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    dispatch_index(p.matrix, [&]<class Index>(Index) {
      launch(context, rows_kernel<T, Index>, {ceil_div(p.matrix.rows * lanes, kThreads), kThreads},
             p, lanes);
    });
  });
}

}  // namespace torch_ops::csr_spmv
