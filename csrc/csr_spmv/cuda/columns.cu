// The transpose's product with a vector, from the structure as it is, for matrices of few columns.
//
// A warp takes a range of entries, 32 at a time, and adds their terms to a y of its own in shared
// memory. The columns within a row differ, so it needs no atomics if it goes row by row. A block
// adds its warps' vectors in order, and a second launch those of the blocks.
#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kMostWarps = 16;
constexpr int kInFlight = 8;        // entries for each lane, and as many again on their way
constexpr int kMostEntries = 4096;  // of a warp, so that no sum has over 128 terms in a row

// The last row that starts at or before an entry. The lanes probe 32 places at a time.
__device__ int64_t seek_row(const RowSplits& m, int64_t entry) {
  int64_t low = 0;
  for (int64_t span = m.rows; span > 1;) {
    span = ceil_div(span, kWarp);
    const int64_t probe = low + lane_id() * span;
    const bool starts = lane_id() > 0 && probe < m.rows && m.splits[probe] <= entry;
    low += __popc(__ballot_sync(kAllLanes, starts)) * span;
  }
  return low;
}

// Walks through the rows that a warp's entries belong to. Positions count from its first entry, and
// each lane holds one of 32 consecutive rows.
template <class T>
class RowWalk {
 public:
  int begin = 0, end = 0;  // of the current row
  Acc<T> x = 0;

  __device__ RowWalk(const Product& p, int64_t first, int count)
      : p_(p), first_(first), count_(count) {
    load(seek_row(p.matrix, first));
  }

  // Moves on to the first row that ends after a position. A search crosses long runs of empty rows.
  __device__ void advance(int position) {
    unsigned later = __ballot_sync(kAllLanes, own_end_ > position);
    for (bool searches = false; later == 0; searches = true) {
      load(greater(top_ + kWarp, searches ? seek_row(p_.matrix, first_ + position) : 0));
      later = __ballot_sync(kAllLanes, own_end_ > position);
    }
    const int lane = __ffs(later) - 1;
    begin = __shfl_sync(kAllLanes, own_begin_, lane);
    end = __shfl_sync(kAllLanes, own_end_, lane);
    x = __shfl_sync(kAllLanes, own_x_, lane);
  }

 private:
  // Rows past the last are empty and lie at the end, so broken offsets cannot stall the walk.
  __device__ void load(int64_t top) {
    const Lists& m = p_.matrix;
    const int64_t i = (top_ = top) + lane_id();
    own_x_ = i < m.rows ? widen(static_cast<const T*>(p_.x)[i]) : 0;
    const Row row = i < m.rows ? m.row(i) : Row{m.entries, m.entries, false};
    const auto own = [&](int64_t entry) {
      return static_cast<int>(lesser<int64_t>(greater<int64_t>(entry - first_, 0), count_));
    };
    own_begin_ = own(row.begin), own_end_ = own(row.end);
  }

  const Product& p_;
  int64_t first_, top_;
  int count_, own_begin_, own_end_;
  Acc<T> own_x_;
};

// For a row that is not sorted, and so may repeat a column: the first lane with a column takes all
// its terms. Idle lanes have -1.
template <class A>
__device__ __noinline__ void add_repeats(A* y, int column, A term) {
  double sum = 0;
  bool is_first = column >= 0;
  for (int lane = 0; lane < kWarp; ++lane) {
    const A other = __shfl_sync(kAllLanes, term, lane);
    if (__shfl_sync(kAllLanes, column, lane) == column) sum += other, is_first &= lane >= lane_id();
  }
  if (is_first) y[column] += static_cast<A>(sum);
}

// sums: [blocks, columns], or null to store y. A bad column makes the last result NaN, and an entry
// of no row its own.
template <class T, class Index>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    columns_kernel(const __grid_constant__ Product p, int each, Acc<T>* sums) {
  using A = Acc<T>;
  extern __shared__ uint4 shared[];
  start_dependents();
  const auto width = static_cast<int>(p.matrix.columns);
  A* y = reinterpret_cast<A*>(shared) + threadIdx.x / kWarp * width;
  const int64_t first = lesser(global_thread_id() / kWarp * each, p.matrix.entries);
  const auto count = static_cast<int>(lesser<int64_t>(each, p.matrix.entries - first));

  struct Batch {
    Index columns[kInFlight];
    T values[kInFlight];
  };
  const auto fetch = [&](int base) {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int e = base + i * kWarp + lane_id();
      batch.columns[i] =
          e < count ? load_once(static_cast<const Index*>(p.matrix.index.data) + first + e) : 0;
      batch.values[i] = e < count ? load_once(static_cast<const T*>(p.values) + first + e) : T{};
    }
    return batch;
  };
  Batch next = fetch(0);
  RowWalk<T> row(p, first, count);
  for (int j = lane_id(); j < width; j += kWarp) y[j] = 0;
  __syncwarp();

  for (int base = 0; base < count; base += kInFlight * kWarp) {
    const Batch batch = next;
    next = fetch(base + kInFlight * kWarp);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int e = base + i * kWarp + lane_id();
      const bool is_good = is_column(p.matrix, batch.columns[i]);
      const int column = is_good ? static_cast<int>(batch.columns[i]) : width - 1;
      const bool falls = __shfl_up_sync(kAllLanes, column, 1) >= column;
      for (int from = base + i * kWarp; from < min(base + (i + 1) * kWarp, count); from = row.end) {
        if (row.end <= from) row.advance(from);
        const bool is_own = from <= e && e < row.end;
        const A term = is_good && e >= row.begin ? widen(batch.values[i]) * row.x : poison<A>();
        if (__any_sync(kAllLanes, is_own && e > from && falls)) {
          add_repeats(y, is_own ? column : -1, term);
        } else if (is_own) {
          y[column] += term;
        }
        __syncwarp();
      }
    }
  }

  __syncthreads();
  for (int j = threadIdx.x; j < width; j += blockDim.x) {
    A sum = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp)
      sum += reinterpret_cast<const A*>(shared)[warp * width + j];
    if (sums == nullptr) {
      p.store<T>(j, sum);
    } else {
      sums[block::id() * width + j] = sum;
    }
  }
}

}  // namespace

void multiply_columns(const CudaContext& context, const Product& p) {
  const Lists& m = p.matrix;
  dispatch_floats(p.dtype, [&]<class T>(T) {
    // Whole waves of blocks, unless warps would then get less work than it takes to start one.
    const size_t bytes = m.columns * sizeof(Acc<T>);
    const int64_t fit = lesser<int64_t>(kMostWarps, context.chip.shared_bytes / bytes);
    const int64_t wave = fit * context.chip.multiprocessors;
    const int64_t share = ceil_div(m.entries, wave * ceil_div(m.entries, wave * kMostEntries));
    const int64_t each = greater<int64_t>(kInFlight, ceil_div(share, kWarp)) * kWarp;
    const int64_t warps = lesser(fit, ceil_div(m.entries, each));
    const int64_t blocks = ceil_div(m.entries, warps * each);
    auto* sums = blocks > 1 ? context.scratch<Acc<T>>(blocks * m.columns) : nullptr;
    dispatch_index(m, [&]<class Index>(Index) {
      launch(context, columns_kernel<T, Index>,
             {blocks, static_cast<int>(warps * kWarp), warps * bytes}, p, static_cast<int>(each),
             sums);
    });
    if (sums != nullptr) add_partial_results(context, p, sums, blocks, m.columns);
  });
}

}  // namespace torch_ops::csr_spmv
