// What the kernels over merge-path tiles share.
#pragma once

#include "common/cuda.cuh"
#include "csr_spmv/cuda/launchers.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops {

struct Tiles {
  int64_t count;
  int items;
  const int32_t* cuts;  // [count + 1]
  Faults* faults;

  // Uses the cuts of the layout if it has them.
  Tiles(const CudaContext& context, const RowSplits& m, int items, const Layout& layout)
      : count(count_tiles(m, items)), items(items), cuts(layout.cuts), faults(layout.faults) {
    if (cuts != nullptr) return;
    auto* memory = context.scratch<int32_t>(count + 3);
    faults = reinterpret_cast<Faults*>(memory);
    cuts = memory + 2;
    cut_tiles(context, m, items, memory + 2, faults);
  }

  __device__ Tile at(const RowSplits& m, int64_t n) const {
    const Tile tile(m, items, n, cuts[n], cuts[n + 1]);
    if (!tile.valid) faults->offsets = 1;
    return tile;
  }

  // bounds[r] to bounds[r + 1] become the entries of row r, and for r = tile.rows of the tail.
  __device__ void load_bounds(const RowSplits& m, const Tile& tile, int rank, int threads,
                              uint16_t* bounds) const {
#pragma unroll 2
    for (int r = rank; r < tile.rows; r += threads) {
      const int end = tile.end_of(m, r);
      if (end < 0) faults->offsets = 1;
      bounds[r + 1] = end < 0 ? 0 : end;
    }
    if (rank == 0) bounds[0] = 0, bounds[tile.rows + 1] = tile.entries;
  }

  // The columns of entries rank, rank + threads, ... of a tile; -1 if bad or past its end.
  template <int kCount>
  __device__ Pack<int32_t, kCount> load_columns(const Lists& m, const Tile& tile, int rank,
                                                int threads) const {
    Pack<int32_t, kCount> columns;
    const auto load = [&]<class Index>(const Index* index) {
      Index raw[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        raw[i] = rank + i * threads < tile.entries
                     ? __ldcs(index + tile.first_entry + rank + i * threads)
                     : -1;
      bool good = true;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool inside = static_cast<Bits<Index>>(raw[i]) < static_cast<Bits<Index>>(m.columns);
        columns.at[i] = inside ? static_cast<int32_t>(raw[i]) : -1;
        good &= inside || rank + i * threads >= tile.entries;
      }
      if (!good) faults->columns = 1;
    };
    if (m.index.wide) {
      load(static_cast<const int64_t*>(m.index.data));
    } else {
      load(static_cast<const int32_t*>(m.index.data));
    }
    return columns;
  }
};

// Reads what is needed once, so that it does not push x out of the caches.
template <class T>
__device__ T load_once(const T* at) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const Bits<T>*>(at)));
}

}  // namespace torch_ops
