// Products with a vector that read the structure as it is, in one launch. A group of lanes takes
// one row at a time, and gathers x from shared memory or through L1. Rows that are too long for
// that go to the whole block afterwards. A bad column or offset makes its own row NaN.
#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kThreads = 512;
constexpr int kInFlight = 8;    // entries for each lane
constexpr int kMostSteps = 16;  // of kInFlight entries, in a group's row

// The terms of entries first, first + lanes, ... of `count`, kInFlight of them.
template <class T, class Index>
__device__ Acc<T> sum_step(const Product& p, const T* x, int64_t begin, int first, int count,
                           int lanes) {
  const T* values_at = static_cast<const T*>(p.values) + begin;
  const Index* columns_at = static_cast<const Index*>(p.matrix.index.data) + begin;
  T values[kInFlight], factors[kInFlight];
  Index columns[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int e = first + i * lanes;
    columns[i] = e < count ? __ldg(columns_at + e) : -1;
    values[i] = e < count ? values_at[e] : T{};
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    factors[i] = is_column(p.matrix, columns[i]) ? x[columns[i]]
                 : first + i * lanes < count     ? poison<T>()
                                                 : T{};
  }
  Acc<T> sum = 0;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) sum += widen(values[i]) * widen(factors[i]);
  return sum;
}

template <class T, class Index, bool kStagesX>
__global__ void __launch_bounds__(kThreads, sizeof(T) + sizeof(Index) > 8 ? 2 : 3)
    rows_kernel(const __grid_constant__ Product p, int lanes) {
  extern __shared__ uint4 shared[];
  const int shift = __popc(lanes - 1), member = threadIdx.x & (lanes - 1);
  const int64_t step = int64_t{gridDim.x} * kThreads >> shift;
  const auto row_at = [&](int64_t n) {
    return n < p.matrix.rows ? p.matrix.row(n) : Row{0, 0, true};
  };
  const auto is_long = [&](Row row) { return row.size() > kMostSteps * kInFlight * lanes; };
  int64_t i = global_thread_id() >> shift;
  Row row = row_at(i);
  const T* x = static_cast<const T*>(p.x);
  if constexpr (kStagesX) {
    stage_vector(x, static_cast<int>(p.matrix.columns), reinterpret_cast<T*>(shared));
    x = reinterpret_cast<const T*>(shared);
  }

  bool has_long = false;
  for (; i - (lane_id() >> shift) < p.matrix.rows; row = row_at(i += step)) {
    const int count = is_long(row) ? 0 : static_cast<int>(row.size());
    Acc<T> sum = row.valid ? 0 : poison<Acc<T>>();
    for (int first = member; first < count; first += kInFlight * lanes)
      sum += sum_step<T, Index>(p, x, row.begin, first, count, lanes);
    sum = sum_lanes(sum, lanes);
    if (member == 0 && i < p.matrix.rows && !is_long(row)) p.store<T>(i, sum);
    has_long |= is_long(row);
  }

  if (!__syncthreads_or(has_long)) return;
  for (int64_t top = block::id() * kThreads >> shift; top < p.matrix.rows; top += step) {
    if (!__syncthreads_or(is_long(row_at(top + (threadIdx.x >> shift))))) continue;
    for (int64_t n = top; n < top + (kThreads >> shift); ++n) {
      const Row all = row_at(n);
      if (!is_long(all)) continue;
      double total = 0;
      for (int64_t begin = all.begin; begin < all.end; begin += kInFlight * kThreads) {
        const auto left = static_cast<int>(lesser<int64_t>(all.end - begin, kInFlight * kThreads));
        total += sum_step<T, Index>(p, x, begin, threadIdx.x, left, kThreads);
      }
      total = block::reduce(total, cg::plus<double>());
      if (threadIdx.x == 0) p.store<T>(n, static_cast<Acc<T>>(total));
    }
  }
}

}  // namespace

void multiply_rows(const CudaContext& context, const Product& p, int lanes) {
  const Lists& m = p.matrix;
  dispatch_floats(p.dtype, [&]<class T>(T) {
    dispatch_index(m, [&]<class Index>(Index) {
      // With x staged there is one wave of blocks, each of which has to read more entries than x
      // has.
      const int64_t blocks = ceil_div(m.rows * lanes, kThreads);
      const size_t bytes = m.columns * sizeof(T);
      if (bytes > lesser(64 << 10, context.chip.shared_bytes) ||
          m.entries < 2 * m.columns * context.chip.multiprocessors)
        return launch(context, rows_kernel<T, Index, false>, {blocks, kThreads}, p, lanes);
      const auto kernel = rows_kernel<T, Index, true>;
      const int64_t wave = resident_blocks(context, kernel, kThreads, bytes);
      launch(context, kernel, {lesser(blocks, wave), kThreads, bytes}, p, lanes);
    });
  });
}

}  // namespace torch_ops::csr_spmv
