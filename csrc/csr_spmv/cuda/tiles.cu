// Products with any matrix, over merge-path tiles, in three launches: cut, multiply, and join the
// rows that span tiles. A block takes a tile of a product with a vector. With k > 1 an entry is
// more work, and a warp takes a smaller tile and a slab of the columns of x.
#include <bit>

#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = kBlockItems / kThreads;
constexpr int kWarpItems = kWarp * kPerThread;

// The sums of the rows that span tiles, for `slabs` slabs of `width` columns from `first_column`
// on.
template <class A>
struct Parts {
  A* heads;  // [slabs, tiles, width]
  A* tails;
  int64_t first_column;
  int64_t slabs;
  int width;  // a power of two
};

__global__ void cut_kernel(RowSplits m, int items, int64_t tiles, int32_t* cuts, Faults* faults) {
  const int64_t n = global_thread_id();
  if (n == 0) *faults = {};
  if (n <= tiles) cuts[n] = static_cast<int32_t>(rows_before(m, n * items));
}

// Sums each row of a tile, and its tail. `across` adjacent lanes take the same entries, for
// different columns of x. As many of those as there are threads for share a row; one that is still
// too long for them is left to their whole warp.
template <int kTeam, class Sums, class Add, class Store>
__device__ void sum_rows(const Tile& tile, const uint16_t* bounds, int rank, int across,
                         const Add& add, const Store& store) {
  const int parts = tile.rows + 1;
  int lanes = across;
  while (lanes < kWarp && 2 * lanes * parts <= kTeam) lanes *= 2;
  const auto sum = [&](int begin, int end, int together) {
    const int step = together / across;
    Sums sums{};
#pragma unroll 4
    for (int e = begin + (rank & (together - 1)) / across; e < end; e += step) add(e, sums);
    for (int distance = across; distance < together; distance *= 2) {
      for (auto& value : sums.at) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return sums;
  };
  for (int first = rank / kWarp * kWarp / lanes; first < parts; first += kTeam / lanes) {
    const int r = first + lane_id() / lanes;
    const int begin = r < parts ? bounds[r] : 0;
    const int end = r < parts ? bounds[r + 1] : 0;
    const bool is_long = lanes < kWarp && (end - begin) * across > 32 * lanes;
    Sums sums = sum(begin, is_long ? begin : end, lanes);
    for (unsigned left = __ballot_sync(kAllLanes, is_long && (rank & (lanes - 1)) == 0); left != 0;
         left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const Sums whole =
          sum(__shfl_sync(kAllLanes, begin, owner), __shfl_sync(kAllLanes, end, owner), kWarp);
      if ((lane_id() & -lanes) == owner) sums = whole;
    }
    if (r < parts && (rank & (lanes - 1)) < across) store(r, sums);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 4 : 6)
    vector_kernel(const __grid_constant__ Product p, Tiles tiles, Parts<Acc<T>> parts) {
  using A = Acc<T>;
  __shared__ A terms[kBlockItems];
  __shared__ uint16_t bounds[kBlockItems + 2];
  const int me = threadIdx.x;
  const Tile tile = tiles.at(p.matrix, blockIdx.x);

  T values[kPerThread];
  const T* first = static_cast<const T*>(p.values) + tile.first_entry + me;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    values[i] = me + i * kThreads < tile.entries ? load_once(first + i * kThreads) : T{};
  const auto columns = tiles.load_columns<kPerThread>(p.matrix, tile, me, kThreads);
  T x[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    x[i] = columns.at[i] >= 0 ? static_cast<const T*>(p.x)[columns.at[i]] : poison<T>();
  tiles.load_bounds(p.matrix, tile, me, kThreads, bounds);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) terms[me + i * kThreads] = widen(values[i]) * widen(x[i]);
  __syncthreads();

  sum_rows<kThreads, Pack<A, 1>>(
      tile, bounds, me, 1, [&](int e, Pack<A, 1>& sum) { sum.at[0] += terms[e]; },
      [&](int r, Pack<A, 1> sum) {
        if (r == tile.rows) {
          parts.tails[blockIdx.x] = sum.at[0];
        } else if (r == 0 && tile.has_head(p.matrix)) {
          parts.heads[blockIdx.x] = sum.at[0];
        } else {
          p.store<T>(tile.first_row + r, sum.at[0]);
        }
      });
}

// A lane takes kPack adjacent columns of x.
template <class T, int kPack>
__global__ void __launch_bounds__(kThreads, 4)
    matrix_kernel(const __grid_constant__ Product p, Tiles tiles, Parts<Acc<T>> parts) {
  using A = Acc<T>;
  using Sums = Pack<A, kPack>;
  struct alignas(2 * sizeof(A)) Entry {
    A value;
    int32_t column;
  };
  __shared__ Entry all_entries[kThreads / kWarp][kWarpItems];
  __shared__ uint16_t all_bounds[kThreads / kWarp][kWarpItems + 2];
  Entry* entries = all_entries[threadIdx.x / kWarp];
  uint16_t* bounds = all_bounds[threadIdx.x / kWarp];
  const int64_t n = global_thread_id() / kWarp;
  const int64_t slab = n / tiles.count;
  if (slab >= parts.slabs) return;
  const Tile tile = tiles.at(p.matrix, n - slab * tiles.count);

  const auto columns = tiles.load_columns<kPerThread>(p.matrix, tile, lane_id(), kWarp);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int e = lane_id() + i * kWarp;
    const bool good = columns.at[i] >= 0;
    entries[e] = {good ? widen(load_once(static_cast<const T*>(p.values) + tile.first_entry + e))
                       : poison<A>(),
                  columns.at[i]};
  }
  tiles.load_bounds(p.matrix, tile, lane_id(), kWarp, bounds);
  __syncwarp();

  const int own = lane_id() * kPack & (parts.width - 1);
  const int64_t c = parts.first_column + slab * parts.width + own;
  const T* x = static_cast<const T*>(p.x) + c;
  const auto add = [&](int e, Sums& sums) {
    const Entry entry = entries[e];
    Pack<T, kPack> row{};
    if (entry.column >= 0 && c < p.k)
      row = *reinterpret_cast<const Pack<T, kPack>*>(x + entry.column * p.k);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums.at[i] += entry.value * widen(row.at[i]);
  };
  sum_rows<kWarp, Sums>(
      tile, bounds, lane_id(), parts.width / kPack, add, [&](int r, const Sums& sums) {
        if (r == tile.rows || (r == 0 && tile.has_head(p.matrix))) {
          *reinterpret_cast<Sums*>((r == tile.rows ? parts.tails : parts.heads) + n * parts.width +
                                   own) = sums;
        } else if (c < p.k) {
          auto& out = *reinterpret_cast<Pack<T, kPack>*>(static_cast<T*>(p.y) +
                                                         (tile.first_row + r) * p.k + c);
          Pack<T, kPack> row{};
          if (p.beta != 0) row = out;
#pragma unroll
          for (int i = 0; i < kPack; ++i) row.at[i] = p.result(sums.at[i], row.at[i]);
          out = row;
        }
      });
}

// A thread takes one column of one tile's head, and adds the tails before it in float64. The whole
// block helps with a row of many tiles.
template <class T>
__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ Product p, Tiles tiles, Parts<Acc<T>> parts) {
  constexpr int kMany = 48;
  __shared__ int64_t spans[kThreads];
  __shared__ double partial[kThreads];
  const int me = threadIdx.x;
  const int per_block = kThreads / parts.width;
  const int64_t first_n = int64_t{blockIdx.x} * per_block;
  const int64_t n = first_n + me / parts.width;
  const int64_t slab = parts.slabs > 1 ? n / tiles.count : n >= tiles.count;
  const int own = me & (parts.width - 1);
  const int64_t c = parts.first_column + slab * parts.width + own;
  const int64_t number = n - slab * tiles.count;
  const bool active = slab < parts.slabs;
  const Tile tile(p.matrix, tiles.items, number, active ? tiles.cuts[number] : 0,
                  active ? tiles.cuts[number + 1] : 0);
  if (tiles.faults->offsets != 0) {
    for (int64_t i = tile.first_row; active && c < p.k && i < tiles.cuts[number + 1]; ++i)
      static_cast<T*>(p.y)[i * p.k + c] = poison<T>();
    return;
  }

  const int64_t span =
      active && tile.has_head(p.matrix) ? number - tile.first_tile(p.matrix, tiles.items) : 0;
  const auto sum_tails = [&](int64_t last, int64_t from, int64_t count, int step) {
    double sum = 0;
#pragma unroll 8
    for (int64_t back = from + 1; back <= count; back += step)
      sum += parts.tails[(last - back) * parts.width + own];
    return sum;
  };
  double sum =
      span > 0 ? parts.heads[n * parts.width + own] + sum_tails(n, 0, span < kMany ? span : 0, 1)
               : 0;
  if (own == 0) spans[me / parts.width] = span;
  if (__syncthreads_or(span >= kMany)) {
    for (int i = 0; i < per_block; ++i) {
      if (spans[i] < kMany) continue;
      partial[me] = sum_tails(first_n + i, me / parts.width, spans[i], per_block);
      for (int half = kThreads / 2; half >= parts.width; half /= 2) {
        __syncthreads();
        if (me < half) partial[me] += partial[me + half];
      }
      __syncthreads();
      if (me / parts.width == i) sum += partial[own];
      __syncthreads();
    }
  }
  if (span > 0 && c < p.k) p.store<T>(tile.first_row * p.k + c, static_cast<Acc<T>>(sum));
}

template <class A>
Parts<A> new_parts(const CudaContext& context, const Tiles& tiles, int64_t slabs, int width) {
  A* memory = context.scratch<A>(2 * slabs * tiles.count * width);
  return {memory, memory + slabs * tiles.count * width, 0, slabs, width};
}

template <class T>
void join(const CudaContext& context, const Product& p, const Tiles& tiles,
          const Parts<Acc<T>>& parts) {
  launch(context, join_kernel<T>,
         {ceil_div(parts.slabs * tiles.count * parts.width, kThreads), kThreads}, p, tiles, parts);
}

template <class T, int kPack>
void multiply_slabs(const CudaContext& context, const Product& p, const Tiles& tiles) {
  const auto width = static_cast<int>(std::bit_ceil<uint64_t>(lesser<int64_t>(p.k, kWarp * kPack)));
  // As many slabs at a time as fill the GPU; more would only take more scratch memory.
  const int64_t at_once = lesser(ceil_div(p.k, width), ceil_div(1 << 16, tiles.count));
  auto parts = new_parts<Acc<T>>(context, tiles, at_once, width);
  for (; parts.first_column < p.k; parts.first_column += at_once * width) {
    parts.slabs = lesser(at_once, ceil_div(p.k - parts.first_column, width));
    launch(context, matrix_kernel<T, kPack>,
           {ceil_div(parts.slabs * tiles.count * kWarp, kThreads), kThreads}, p, tiles, parts);
    join<T>(context, p, tiles, parts);
  }
}

}  // namespace

void cut_tiles(const CudaContext& context, const RowSplits& m, int items, int32_t* cuts,
               Faults* faults) {
  const int64_t tiles = count_tiles(m, items);
  launch(context, cut_kernel, {ceil_div(tiles + 1, 64), 64}, m, items, tiles, cuts, faults);
}

const Faults* multiply_vector(const CudaContext& context, const Product& p, const Layout& layout) {
  const Tiles tiles(context, p.matrix, kBlockItems, layout);
  dispatch_floats(p.dtype, [&]<class T>(T) {
    const auto parts = new_parts<Acc<T>>(context, tiles, 1, 1);
    if (int c = knob("SP_CARVE", -1); true)
      cudaFuncSetAttribute(vector_kernel<T>, cudaFuncAttributePreferredSharedMemoryCarveout, c);
    launch(context, vector_kernel<T>, {tiles.count, kThreads}, p, tiles, parts);
    join<T>(context, p, tiles, parts);
  });
  return tiles.faults;
}

const Faults* multiply_matrix(const CudaContext& context, const Product& p) {
  const Tiles tiles(context, p.matrix, kWarpItems, {});
  dispatch_floats(p.dtype, [&]<class T>(T) {
    constexpr int kPack = lesser<int>(4, 16 / sizeof(T));
    if (p.k % kPack == 0 && is_aligned<Pack<T, kPack>>(p.x) && is_aligned<Pack<T, kPack>>(p.y))
      return multiply_slabs<T, kPack>(context, p, tiles);
    multiply_slabs<T, 1>(context, p, tiles);
  });
  return tiles.faults;
}

}  // namespace torch_ops
