// The rows that the other kernels leave, since they are too long for one warp, or their range is
// too wide for the fused kernels' scaling. The host does not know whether there are any, so this is
// one cooperative launch that usually ends at once.
//
// A long row is cut into pieces of `piece` edges, of which the last also takes the rest. So each
// piece holds a multiple of `piece`, whose number is its slot. Each row that is redone has one
// slot after those. A round takes as many slots as have
// room for their patches: blocks sum the pieces, threads add up each row's in float64 into its
// first, the head, and the heads then meet the filter.
#include "common/cuda/together.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/cuda/patch_tile.cuh"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kThreads = PatchTiles::kThreads;
constexpr int kBlocksEach = 3;  // on a multiprocessor

template <class T>
struct LongSweep {
  using A = Acc<T>;
  SweepParams p;
  PatchTiles tiles;
  int64_t slots, round;
  double* carried;   // [2, outputs]: the result so far of a row that spans rounds, by their parity
  A* patches;        // [round, length]
  A* filter_totals;  // [length, outputs], if there are several rounds
  int32_t* rows;     // [slots + rows that may be redone], or -1
  int32_t* found;    // [2, blocks]: whether each has seen a long row, and how many to redo

  __device__ int64_t length() const { return p.geometry.cells() * tiles.width; }
  __device__ static int64_t threads() { return int64_t{gridDim.x} * kThreads; }
  __device__ bool is_head(int64_t slot, int64_t first) const {
    return rows[slot] >= 0 && (slot == first || rows[slot - 1] != rows[slot]);
  }

  // A block's share of the rows.
  __device__ Row share() const {
    return Row{0, p.geometry.lists.rows, true}.part(blockIdx.x, gridDim.x);
  }
  __device__ bool is_redone(int64_t i) const { return p.redone != nullptr && p.redone[i]; }

  // The slots that are in use. This also tells where the block's own redone rows go.
  __device__ Row find_slots(int64_t& own) const {
    const Geometry& g = p.geometry;
    bool any = false;
    int count = 0;
    const Row rows = share();
#pragma unroll 4
    for (int64_t i = rows.begin + threadIdx.x; i < rows.end; i += kThreads)
      any |= g.lists.row(i).size() > g.longest_row, count += is_redone(i);
    any = __syncthreads_or(any);
    if (__syncthreads_or(count)) count = block::reduce(count, cg::plus<int>());
    if (threadIdx.x == 0) found[blockIdx.x] = any, found[gridDim.x + blockIdx.x] = count;
    cg::this_grid().sync();
    int all = 0, before = 0;
    for (int b = threadIdx.x; b < gridDim.x; b += kThreads) {
      const int theirs = found[gridDim.x + b];
      any |= found[b] != 0, all += theirs, before += b < blockIdx.x ? theirs : 0;
    }
    if (__syncthreads_or(all))
      all = block::reduce(all, cg::plus<int>()), before = block::reduce(before, cg::plus<int>());
    own = slots + before;
    return {__syncthreads_or(any) ? 0 : slots, slots + all, true};
  }

  // It is empty past the row's last.
  __device__ Row piece_of(Row row, int64_t slot) const {
    if (slot >= slots) return row;
    const int64_t size = p.plan.piece, n = slot - ceil_div(row.begin, size),
                  count = row.size() / size;
    if (n >= count) return {0, 0, true};
    return {row.begin + n * size, n + 1 < count ? row.begin + (n + 1) * size : row.end, true};
  }

  __device__ void find_rows(int64_t own) const {
    const Geometry& g = p.geometry;
    if (const Row all = share(); threadIdx.x < kWarp && found[gridDim.x + blockIdx.x] > 0) {
      for (int64_t i = all.begin + lane_id(); i - lane_id() < all.end; i += kWarp) {
        const unsigned redone = __ballot_sync(kAllLanes, i < all.end && is_redone(i));
        if (holds_this_lane(redone)) rows[own + rank_among(redone)] = i;
        own += __popc(redone);
      }
    }
    for (int64_t slot = global_thread_id(); slot < slots; slot += threads()) {
      const int64_t i = g.lists.row_of(slot * p.plan.piece);
      const Row row = i >= 0 ? g.lists.row(i) : Row{};
      rows[slot] = row.size() > g.longest_row && piece_of(row, slot).size() > 0 ? i : -1;
    }
  }

  __device__ void sum_pieces(int64_t first, int64_t end) const {
    for (int64_t item = blockIdx.x; item < (end - first) * tiles.count; item += gridDim.x) {
      const int64_t slot = first + item / tiles.count, i = rows[slot];
      if (i < 0) continue;
      tiles.sum<T>(p.geometry, p.column_values, i, piece_of(p.geometry.lists.row(i), slot),
                   item % tiles.count, patches + (slot - first) * length());
    }
  }

  __device__ void join_pieces(int64_t first, int64_t end) const {
    for (int64_t at = global_thread_id(); at < (end - first) * length(); at += threads()) {
      const int64_t slot = first + at / length();
      if (!is_head(slot, first)) continue;
      // Found by bisection, so that the loads below need not wait for each other.
      int64_t count = 1;
      for (int64_t step = int64_t{1} << (63 - __clzll(end - slot)); step > 0; step /= 2) {
        if (slot + count + step <= end && rows[slot + count + step - 1] == rows[slot])
          count += step;
      }
      double sum = 0;
#pragma unroll 16
      for (int64_t n = 0; n < count; ++n) sum += patches[at + n * length()];
      patches[at] = static_cast<A>(sum);
    }
  }

  // A block takes a head and 32 outputs, and its warps deal out the cells' channels.
  __device__ void store_row_results(int64_t first, int64_t end) const {
    constexpr int kWarps = kThreads / kWarp;
    __shared__ double parts[kWarps][kWarp];
    const int64_t across = ceil_div(p.outputs, kWarp), parity = first / round % 2;
    for (int64_t item = blockIdx.x; item < (end - first) * across; item += gridDim.x) {
      const int64_t slot = first + item / across, b = item % across * kWarp + lane_id();
      if (!is_head(slot, first)) continue;
      const A* patch = patches + (slot - first) * length();
      double sum = 0;
      for (int cell = 0; cell < p.geometry.cells() && b < p.outputs; ++cell) {
#pragma unroll 8
        for (int64_t a = threadIdx.x / kWarp; a < tiles.width; a += kWarps)
          sum += static_cast<double>(patch[cell * tiles.width + a]) *
                 widen(p.filters.at<const T>(cell, a, b));
      }
      parts[threadIdx.x / kWarp][lane_id()] = sum;
      __syncthreads();
      if (threadIdx.x < kWarp && b < p.outputs) {
        for (int w = 1; w < kWarps; ++w) sum += parts[w][lane_id()];
        if (slot > 0 && rows[slot - 1] == rows[slot]) sum += carried[(1 - parity) * p.outputs + b];
        if (end < slots && rows[end] == rows[slot]) {
          carried[parity * p.outputs + b] = sum;
        } else {
          static_cast<T*>(p.row_result)[rows[slot] * p.outputs + b] = T(static_cast<A>(sum));
        }
      }
      __syncthreads();
    }
  }

  // A thread takes an element of the filter, and its warp looks for heads 32 slots at a time.
  __device__ void add_filter_result(int64_t first, int64_t end, Row used) const {
    const int64_t count = length() * p.outputs;
    for (int64_t own = global_thread_id(); own - lane_id() < count; own += threads()) {
      const int64_t at = lesser(own, count - 1), k = at / p.outputs, b = at % p.outputs;
      double sum = 0;
      for (int64_t base = first; base < end; base += kWarp) {
        unsigned heads =
            __ballot_sync(kAllLanes, base + lane_id() < end && is_head(base + lane_id(), first));
        for (; heads != 0; heads &= heads - 1) {
          const int64_t slot = base + __ffs(heads) - 1;
          sum += static_cast<double>(patches[(slot - first) * length() + k]) *
                 widen(static_cast<const T*>(p.row_values)[rows[slot] * p.outputs + b]);
        }
      }
      if (own >= count) continue;
      T& out = p.filter_result.at<T>(k / tiles.width, k % tiles.width, b);
      sum += first == used.begin ? widen(out) : filter_totals[at];
      if (end < used.end) {
        filter_totals[at] = static_cast<A>(sum);
      } else {
        out = T(static_cast<A>(sum));
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksEach + 1)
    long_rows_kernel(const __grid_constant__ LongSweep<T> s) {
  int64_t own = 0;
  const Row used = s.find_slots(own);
  if (used.size() == 0) return;
  const auto grid = cg::this_grid();
  s.find_rows(own);
  for (int64_t first = used.begin; first < used.end; first += s.round) {
    const int64_t end = lesser(first + s.round, used.end);
    grid.sync();
    s.sum_pieces(first, end);
    grid.sync();
    s.join_pieces(first, end);
    grid.sync();
    if (s.p.row_result != nullptr) s.store_row_results(first, end);
    if (s.p.filter_result.data != nullptr) s.add_filter_result(first, end, used);
  }
}

}  // namespace

void add_long_rows(const CudaContext& context, const SweepParams& p) {
  const Geometry& g = p.geometry;
  if (g.lists.entries <= (p.redone != nullptr ? 0 : g.longest_row)) return;
  dispatch_floats(p.column_values.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const int64_t slots = ceil_div(g.lists.entries, p.plan.piece);
    const int64_t most = slots + (p.redone != nullptr ? g.lists.rows : 0);
    LongSweep<T> s{p, PatchTiles(g, p.column_values.channels), slots,
                   lesser(most, p.plan.pieces_at_once)};
    // Where the shared memory allows, the grid leaves room for other streams' kernels.
    // Fewer blocks find sooner that there is nothing to do.
    const int each = lesser<int>(g.lists.entries < 1 << 20 ? 1 : kBlocksEach,
                                 context.chip.shared_bytes / ((24 << 10) * sizeof(A) / 4));
    const int64_t blocks =
        lesser<int64_t>(each * context.chip.multiprocessors, most * s.tiles.count);

    const int64_t length = g.cells() * s.tiles.width;
    allocate_together(context, [&](const auto& place) {
      place(s.carried, 2 * p.outputs);
      place(s.patches, s.round * length);
      if (s.round < most && p.filter_result.data != nullptr)
        place(s.filter_totals, length * p.outputs);
      place(s.rows, most);
      place(s.found, 2 * blocks);
    });
    launch_cooperative(context, long_rows_kernel<T>, {blocks, kThreads}, s);
  });
}

}  // namespace torch_ops::continuous_conv
