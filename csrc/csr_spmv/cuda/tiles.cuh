// What the kernels over merge-path tiles share. A team of threads, a block or a warp, takes a tile.
#pragma once

#include "common/cuda/cp_async.cuh"
#include "common/cuda/launch.cuh"
#include "csr_spmv/cuda/launchers.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops::csr_spmv {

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
};

// Reads what is needed once, so that it does not push x out of the caches.
template <class T>
__device__ T load_once(const T* at) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const Bits<T>*>(at)));
}

// The whole block copies a part of x to aligned shared memory, and waits for it.
template <class T>
__device__ void stage_vector(const T* from, int count, T* to) {
  const int vectors = is_aligned<uint4>(from) ? count * sizeof(T) / 16 : 0;
  for (int v = threadIdx.x; v < vectors; v += blockDim.x)
    copy_async(reinterpret_cast<uint4*>(to) + v, reinterpret_cast<const uint4*>(from) + v);
  const int done = vectors * (16 / sizeof(T));
  block::copy(from + done, count - done, to + done);
  wait_for_copies();
  __syncthreads();
}

// Entries rank, rank + kTeam, ... of a tile. Past its end, nothing is loaded.
template <class T, int kTeam, int kCount>
struct Entries {
  T at[kCount];

  __device__ Entries(const void* array, const Tile& tile, int rank) {
    const T* first = static_cast<const T*>(array) + tile.first_entry + rank;
    const int own = tile.entries - rank;
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = i * kTeam < own ? load_once(first + i * kTeam) : T{};
  }
};

template <class Index>
__device__ bool is_column(const Lists& m, Index j) {
  return static_cast<Bits<Index>>(j) < static_cast<Bits<Index>>(m.columns);
}

// Calls body(Index{}) for the type of the columns.
template <class Body>
void dispatch_index(const Lists& m, const Body& body) {
  dispatch<int32_t, int64_t>(m.index.wide ? DType::Int64 : DType::Int32, body);
}

// A tile's rows, in shared memory. Row r has the entries from bounds[r] to bounds[r + 1], and the
// tail counts as row tile.rows. bounds[0] is -1 for a head.
template <int kTeam>
struct TileRows {
  const Tile& tile;
  int16_t* bounds;  // [tile.rows + 2]
  int rank;
  Faults* faults;

  // Checks that the ends lie in the tile. for_each checks that they rise.
  __device__ void load(const RowSplits& m) const {
    const auto load_from = [&]<class Offset>(const Offset* splits) {
      constexpr int kInFlight = 16 / sizeof(Offset);
      const auto first_entry = static_cast<Bits<Offset>>(tile.first_entry);
      bool good = true;
#pragma unroll 1
      for (int first = rank; first <= tile.rows; first += kInFlight * kTeam) {
        const Offset* from = splits + tile.first_row + first;
        Bits<Offset> offsets[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          offsets[i] = first + i * kTeam <= tile.rows ? from[i * kTeam] : first_entry;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int r = first + i * kTeam;
          const bool inside = offsets[i] - first_entry <= tile.entries;
          good &= inside || r == 0;
          if (r <= tile.rows)
            bounds[r] = inside ? static_cast<int16_t>(offsets[i] - first_entry) : -1;
        }
      }
      if (!good) faults->offsets = 1;
    };
    if (m.splits.wide) {
      load_from(static_cast<const int64_t*>(m.splits.data));
    } else {
      load_from(static_cast<const int32_t*>(m.splits.data));
    }
    if (rank == 0) bounds[tile.rows + 1] = static_cast<int16_t>(tile.entries);
  }

  // Whether a row's sum is only a part of it, to be joined with those of other tiles.
  __device__ bool is_tail(int r) const { return r == tile.rows; }
  __device__ bool is_head(int r) const { return r == 0 && bounds[0] < 0; }

  // Calls body(r, first, end, step, lanes) in all lanes of a warp at once, where `lanes` adjacent
  // ones share row r and this one takes entries first, first + step, ... of it. Idle lanes have r =
  // -1.
  //
  // 2^across lanes take the same entries, for different columns of x. A row gets as many of those
  // as the team has to spare; one that is still too long for them is left to their whole warp.
  template <class Body>
  __device__ void for_each(int across, const Body& body) const {
    const int spare = __clz(tile.rows) - __clz(kTeam - 1);
    const int shift = spare < across ? across : spare < 5 ? spare : 5;
    const int lanes = 1 << shift;
    for (int first = (rank & -kWarp) >> shift; first <= tile.rows; first += kTeam >> shift) {
      const int r = first + (lane_id() >> shift);
      const bool exists = r <= tile.rows;
      const int begin = exists ? max(0, bounds[r]) : 0;
      const int end = exists ? bounds[r + 1] : 0;
      if (end < begin) faults->offsets = 1;
      const bool is_long = shift < 5 && end - begin > 32 << (shift - across);
      const int member = lane_id() & (lanes - 1);
      body(exists && !is_long ? r : -1, begin + (member >> across), is_long ? 0 : end,
           lanes >> across, lanes);
      for (unsigned left = __ballot_sync(kAllLanes, is_long && member == 0); left != 0;
           left &= left - 1) {
        const int row = first + ((__ffs(left) - 1) >> shift);
        body(row, max(0, bounds[row]) + (lane_id() >> across), bounds[row + 1], kWarp >> across,
             kWarp);
      }
    }
  }
};

}  // namespace torch_ops::csr_spmv
