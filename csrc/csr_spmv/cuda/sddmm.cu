// The values' gradient. A block takes a merge-path tile, notes the row of each entry in shared
// memory, and then deals out the entries.
#include <bit>

#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kThreads = 256;
constexpr int kCount = kBlockItems / kThreads;
constexpr int kLong = 512;  // columns, past which a lane sums in runs, so that it keeps its digits
constexpr int kRun = 32;

// Sets row_of[e] for the tile's entries, or to 0 under broken offsets. The rows' bounds follow.
__device__ void find_rows(const Lists& m, const Tiles& tiles, const Tile& tile, int16_t* row_of) {
  const TileRows<kThreads> rows{tile, row_of + tile.entries, static_cast<int>(threadIdx.x),
                                tiles.faults};
  rows.load(m);
  block::fill(row_of, tile.entries, int16_t{0});
  __syncthreads();
  bool falls = false;
  for (int r = threadIdx.x; r <= tile.rows; r += kThreads)
    falls |= rows.bounds[r + 1] < max(0, rows.bounds[r]);
  if (__syncthreads_or(falls)) {
    // The rows overlap, and their threads would race.
    tiles.faults->offsets = 1;
    return;
  }
  rows.for_each(0, [&](int r, int first, int end, int step, int) {
    for (int e = first; e < end; e += step) row_of[e] = static_cast<int16_t>(r);
  });
  __syncthreads();
}

// With kPack = 0, k is 1 and a thread takes an entry. Otherwise `lanes` lanes do, kPack adjacent
// columns at a time, and go through the entries that each of them loaded in turn.
template <class T, class Index, int kPack, bool kIsLong = false>
__global__ void __launch_bounds__(kThreads, kPack == 0 ? 6 : 3)
    sddmm_kernel(const __grid_constant__ Sampling p, Tiles tiles, int lanes) {
  __shared__ int16_t row_of[kBlockItems + 2];
  const int me = threadIdx.x;
  const Tile tile = tiles.at(p.matrix, blockIdx.x);
  const Entries<Index, kThreads, kCount> loaded(p.matrix.index.data, tile, me);
  find_rows(p.matrix, tiles, tile, row_of);
  const int rows_left = static_cast<int>(p.matrix.rows - tile.first_row);
  const auto row = [&](int e) { return e < tile.entries ? row_of[e] : 0; };
  int32_t columns[kCount];  // -1 if there is nothing to read
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool good = is_column(p.matrix, loaded.at[i]) && row(me + i * kThreads) < rows_left;
    columns[i] = good ? static_cast<int32_t>(loaded.at[i]) : -1;
  }

  const T* by_row = static_cast<const T*>(p.by_row) + tile.first_row * p.k;
  const T* by_column = static_cast<const T*>(p.by_column);
  Acc<T> results[kCount];
  if constexpr (kPack == 0) {
    T a[kCount] = {};
    T b[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (columns[i] >= 0) a[i] = by_row[row(me + i * kThreads)], b[i] = by_column[columns[i]];
    }
    __syncwarp();  // keeps the loads ahead of their uses
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = widen(a[i]) * widen(b[i]);
  } else {
    using Values = Pack<T, kPack>;
    const int member = me & (lanes - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll 4
      for (int owner = 0; owner < lanes; ++owner) {
        const int64_t column = __shfl_sync(kAllLanes, columns[i], owner, lanes);
        const auto* a =
            reinterpret_cast<const Values*>(by_row + row(me - member + owner + i * kThreads) * p.k);
        const auto* b = reinterpret_cast<const Values*>(by_column + column * p.k);
        Acc<T> sum = 0;
        double total = 0;
        int terms = 0;
#pragma unroll 2
        for (int64_t c = member; c < (column < 0 ? 0 : p.k / kPack); c += lanes) {
          const Values left = a[c];
          const Values right = b[c];
#pragma unroll
          for (int l = 0; l < kPack; ++l) sum += widen(left.at[l]) * widen(right.at[l]);
          if (kIsLong && ++terms % (kRun / kPack) == 0) total += sum, sum = 0;
        }
        if (kIsLong) sum = static_cast<Acc<T>>(total + sum);
        sum = sum_lanes(sum, lanes);
        if (member == owner) results[i] = sum;
      }
    }
  }
  T* out = static_cast<T*>(p.out) + tile.first_entry + me;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i * kThreads < tile.entries - me)
      out[i * kThreads] = columns[i] < 0 ? poison<T>() : T(results[i]);
  }
}

template <class T>
__global__ void poison_kernel(const Faults* faults, T* out, int64_t count) {
  if (faults->offsets != 0) block::fill(out, count, poison<T>());
}

}  // namespace

void sddmm(const CudaContext& context, const Sampling& p, const Layout& layout) {
  const Tiles tiles(context, p.matrix, kBlockItems, layout);
  dispatch_floats(p.dtype, [&]<class T>(T) {
    constexpr int kPack = 16 / sizeof(T);
    const bool packed = p.k % kPack == 0 && is_aligned<Pack<T, kPack>>(p.by_row) &&
                        is_aligned<Pack<T, kPack>>(p.by_column);
    const auto lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(lesser<int64_t>(p.k / (packed ? kPack : 1), packed ? 8 : kWarp)));
    dispatch_index(p.matrix, [&]<class Index>(Index) {
      const auto kernel =
          p.k == 1 ? sddmm_kernel<T, Index, 0>
          : p.k > kLong
              ? (packed ? sddmm_kernel<T, Index, kPack, true> : sddmm_kernel<T, Index, 1, true>)
          : packed ? sddmm_kernel<T, Index, kPack>
                   : sddmm_kernel<T, Index, 1>;
      launch(context, kernel, {tiles.count, kThreads}, p, tiles, lanes);
    });
    if (layout.cuts == nullptr)
      launch(context, poison_kernel<T>, {1, 1024}, tiles.faults, static_cast<T*>(p.out),
             p.matrix.entries);
  });
}

}  // namespace torch_ops::csr_spmv
