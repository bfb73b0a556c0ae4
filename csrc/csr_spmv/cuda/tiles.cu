// Products with any matrix, over merge-path tiles, in three launches: cut, multiply, and join the
// rows that span tiles. A block takes a tile of a product with a vector. With k > 1 an entry is
// more work, and a warp takes a smaller tile and a slab of the columns of x.
#include <bit>

#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/tiles.cuh"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kThreads = 256;
constexpr int kTeam = 128;  // of vector_kernel
constexpr int kWarpItems = 256;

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
  start_dependents();
  const int64_t n = global_thread_id();
  if (n == 0) *faults = {.offsets = m.splits[0] != 0 || m.splits[m.rows] != m.entries};
  if (n <= tiles) cuts[n] = static_cast<int32_t>(rows_before(m, n * items));
}

template <class T, class Index>
__global__ void __launch_bounds__(kTeam, sizeof(T) == 8 || sizeof(Index) == 8 ? 6 : 9)
    vector_kernel(const __grid_constant__ Product p, Tiles tiles, Parts<Acc<T>> parts) {
  using A = Acc<T>;
  constexpr int kCount = kBlockItems / kTeam;
  // The entries' terms and then the rows' bounds: together they are the tile's items.
  __shared__ A terms[kBlockItems + 1];
  const int me = threadIdx.x;
  wait_for_predecessor();
  start_dependents();
  const Tile tile = tiles.at(p.matrix, blockIdx.x);
  const Entries<Index, kTeam, kCount> columns(p.matrix.index.data, tile, me);
  const Entries<T, kTeam, kCount> values(p.values, tile, me);
  const TileRows<kTeam> rows{tile, reinterpret_cast<int16_t*>(terms + tile.entries), me,
                             tiles.faults};
  rows.load(p.matrix);

  T x[kCount];
  bool good = true;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool inside = is_column(p.matrix, columns.at[i]);
    x[i] = inside ? static_cast<const T*>(p.x)[static_cast<uint32_t>(columns.at[i])] : poison<T>();
    good &= inside;
  }
  if (!good && me < tile.entries) tiles.faults->columns = 1;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i * kTeam < tile.entries - me) terms[me + i * kTeam] = widen(values.at[i]) * widen(x[i]);
  }
  __syncthreads();

  rows.for_each(0, [&](int r, int first, int end, int step, int lanes) {
    A sum = 0;
#pragma unroll 2
    for (int e = first; e < end; e += 2 * step)
      sum += terms[e] + (e + step < end ? terms[e + step] : 0);
    sum = sum_lanes(sum, lanes);
    if (r < 0 || (me & (lanes - 1)) != 0) return;
    if (rows.is_tail(r) || rows.is_head(r)) {
      (rows.is_tail(r) ? parts.tails : parts.heads)[blockIdx.x] = sum;
    } else {
      p.store<T>(tile.first_row + r, sum);
    }
  });
}

// A lane takes kPack adjacent columns of x.
template <class T, class Index, int kPack>
__global__ void __launch_bounds__(kThreads, 4)
    matrix_kernel(const __grid_constant__ Product p, Tiles tiles, Parts<Acc<T>> parts) {
  using A = Acc<T>;
  constexpr int kCount = kWarpItems / kWarp;
  struct alignas(2 * sizeof(A)) Entry {
    A value;
    int32_t column;  // -1 if it is bad
  };
  __shared__ Entry of_warp[kThreads / kWarp][kWarpItems + 1];  // followed by the rows' bounds
  Entry* entries = of_warp[threadIdx.x / kWarp];
  const int64_t n = global_thread_id() / kWarp;
  const int64_t slab = parts.slabs > 1 ? n / tiles.count : n >= tiles.count;
  wait_for_predecessor();
  if (slab >= parts.slabs) return;
  const Tile tile = tiles.at(p.matrix, n - slab * tiles.count);
  const Entries<Index, kWarp, kCount> columns(p.matrix.index.data, tile, lane_id());
  const Entries<T, kWarp, kCount> values(p.values, tile, lane_id());
  const TileRows<kWarp> rows{tile, reinterpret_cast<int16_t*>(entries + tile.entries), lane_id(),
                             tiles.faults};
  rows.load(p.matrix);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int e = lane_id() + i * kWarp;
    if (e >= tile.entries) break;
    const bool good = is_column(p.matrix, columns.at[i]);
    if (!good) tiles.faults->columns = 1;
    entries[e] = good ? Entry{widen(values.at[i]), static_cast<int32_t>(columns.at[i])}
                      : Entry{poison<A>(), -1};
  }
  __syncwarp();

  const int across = parts.width / kPack;
  const int own = (lane_id() & (across - 1)) * kPack;
  const int64_t c = parts.first_column + slab * parts.width + own;
  const T* x = static_cast<const T*>(p.x) + c;
  rows.for_each(__popc(across - 1), [&](int r, int first, int end, int step, int lanes) {
    constexpr int kInFlight = 4;
    Pack<A, kPack> sums{};
    for (int e = first; e < (c < p.k ? end : 0); e += kInFlight * step) {
      A factors[kInFlight];
      Pack<T, kPack> gathered[kInFlight] = {};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const Entry entry = e + j * step < end ? entries[e + j * step] : Entry{0, -1};
        factors[j] = entry.value;
        if (entry.column >= 0)
          gathered[j] = *reinterpret_cast<const Pack<T, kPack>*>(x + entry.column * p.k);
      }
#pragma unroll
      for (int at = 0; at < kInFlight * kPack; ++at)
        sums.at[at % kPack] += factors[at / kPack] * widen(gathered[at / kPack].at[at % kPack]);
    }
    sums = sum_lanes(sums, lanes, across);
    if (r < 0 || (lane_id() & (lanes - 1)) >= across) return;
    if (rows.is_tail(r) || rows.is_head(r)) {
      *reinterpret_cast<Pack<A, kPack>*>((rows.is_tail(r) ? parts.tails : parts.heads) +
                                         n * parts.width + own) = sums;
    } else if (c < p.k) {
      const int64_t at = (tile.first_row + r) * p.k + c;
      Pack<T, kPack> row{};
      if (p.beta != 0)
        row = *reinterpret_cast<const Pack<T, kPack>*>(static_cast<const T*>(p.addend) + at);
#pragma unroll
      for (int i = 0; i < kPack; ++i) row.at[i] = p.result(sums.at[i], row.at[i]);
      *reinterpret_cast<Pack<T, kPack>*>(static_cast<T*>(p.y) + at) = row;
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
  wait_for_predecessor();
  const Tile tile(p.matrix, tiles.items, number, active ? tiles.cuts[number] : 0,
                  active ? tiles.cuts[number + 1] : 0);
  if (tiles.faults->offsets != 0) {
    for (int64_t i = tile.first_row; active && c < p.k && i < tiles.cuts[number + 1]; ++i)
      static_cast<T*>(p.y)[i * p.k + c] = poison<T>();
    return;
  }

  const int64_t span = active && tile.has_head(p.matrix)
                           ? number - first_tile(p.matrix, tile.first_row, tiles.items)
                           : 0;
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
  launch_dependent(context, join_kernel<T>,
                   {ceil_div(parts.slabs * tiles.count * parts.width, kThreads), kThreads}, p,
                   tiles, parts);
}

template <class T, int kPack>
void multiply_slabs(const CudaContext& context, const Product& p, const Tiles& tiles) {
  const auto width = static_cast<int>(std::bit_ceil<uint64_t>(lesser<int64_t>(p.k, kWarp * kPack)));
  // As many slabs at a time as fill the GPU; more would only take more scratch memory.
  const int64_t at_once = lesser(ceil_div(p.k, width), ceil_div(1 << 16, tiles.count));
  auto parts = new_parts<Acc<T>>(context, tiles, at_once, width);
  for (; parts.first_column < p.k; parts.first_column += at_once * width) {
    parts.slabs = lesser(at_once, ceil_div(p.k - parts.first_column, width));
    dispatch_index(p.matrix, [&]<class Index>(Index) {
      launch_dependent(context, matrix_kernel<T, Index, kPack>,
                       {ceil_div(parts.slabs * tiles.count * kWarp, kThreads), kThreads}, p, tiles,
                       parts);
    });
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
    dispatch_index(p.matrix, [&]<class Index>(Index) {
      // L1 holds the gathers in flight and the popular part of x, so scattered columns do better
      // with fewer blocks and more of it.
      const bool is_far = layout.scatter == Scatter::Far && sizeof(T) < 8;
      const int shared_percent = layout.scatter == Scatter::None ? -1 : is_far ? 14 : 28;
      launch_dependent(context, vector_kernel<T, Index>, {tiles.count, kTeam, 0, shared_percent}, p,
                       tiles, parts);
    });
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

}  // namespace torch_ops::csr_spmv
