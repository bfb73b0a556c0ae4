// The values' gradient. A block takes a merge-path tile, and a group of lanes one of its entries.
#include <bit>

#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = kBlockItems / kThreads;

// A lane takes kPack adjacent columns at a time.
template <class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    sample_kernel(const __grid_constant__ Sampling p, Tiles tiles, int lanes) {
  using Values = Pack<T, kPack>;
  __shared__ uint16_t bounds[kBlockItems + 2];
  const int me = threadIdx.x;
  const Tile tile = tiles.at(p.matrix, blockIdx.x);
  auto columns = tiles.load_columns<kPerThread>(p.matrix, tile, me, kThreads);
  tiles.load_bounds(p.matrix, tile, me, kThreads, bounds);
  __syncthreads();

  int rows[kPerThread] = {};
  for (int step = 1 << (31 - __clz(tile.rows | 1)); step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (rows[i] + step <= tile.rows && bounds[rows[i] + step] <= me + i * kThreads)
        rows[i] += step;
    }
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (tile.first_row + rows[i] >= p.matrix.rows) columns.at[i] = -1;
  }

  // The group goes through the entries of each of its lanes in turn.
  const int member = me & (lanes - 1);
  Acc<T> results[kPerThread];
  for (int owner = 0; owner < lanes; ++owner) {
    const Values* by_row[kPerThread];
    const Values* by_column[kPerThread];
    Acc<T> sums[kPerThread] = {};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t row = tile.first_row + __shfl_sync(kAllLanes, rows[i], owner, lanes);
      const int64_t column = __shfl_sync(kAllLanes, columns.at[i], owner, lanes);
      by_row[i] = static_cast<const Values*>(p.by_row) + row * (p.k / kPack);
      by_column[i] =
          column < 0 ? nullptr : static_cast<const Values*>(p.by_column) + column * (p.k / kPack);
    }
    for (int64_t c = member; c < p.k / kPack; c += lanes) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const Values a = by_column[i] != nullptr ? by_row[i][c] : Values{};
        const Values b = by_column[i] != nullptr ? by_column[i][c] : Values{};
#pragma unroll
        for (int l = 0; l < kPack; ++l) sums[i] += widen(a.at[l]) * widen(b.at[l]);
      }
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (auto& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) results[i] = member == owner ? sums[i] : results[i];
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int e = me + i * kThreads;
    if (e < tile.entries)
      static_cast<T*>(p.out)[tile.first_entry + e] =
          columns.at[i] < 0 ? poison<T>() : T(results[i]);
  }
}

template <class T>
__global__ void poison_kernel(const Faults* faults, T* out, int64_t count) {
  if (faults->offsets != 0) block::fill(out, count, poison<T>());
}

}  // namespace

void sample(const CudaContext& context, const Sampling& p, const Layout& layout) {
  const Tiles tiles(context, p.matrix, kBlockItems, layout);
  dispatch_floats(p.dtype, [&]<class T>(T) {
    constexpr int kPack = 16 / sizeof(T);
    const bool packed = p.k % kPack == 0 && is_aligned<Pack<T, kPack>>(p.by_row) &&
                        is_aligned<Pack<T, kPack>>(p.by_column);
    const auto lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(lesser<int64_t>(p.k / (packed ? kPack : 1), packed ? 8 : kWarp)));
    launch(context, packed ? sample_kernel<T, kPack> : sample_kernel<T, 1>, {tiles.count, kThreads},
           p, tiles, lanes);
    if (layout.cuts == nullptr)
      launch(context, poison_kernel<T>, {1, 1024}, tiles.faults, static_cast<T*>(p.out),
             p.matrix.entries);
  });
}

}  // namespace torch_ops
