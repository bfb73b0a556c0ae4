#include "common/cuda/launch.cuh"
#include "common/cuda/warp.cuh"
#include "segments/elements.h"

namespace torch_ops::segments {
namespace {

// A long row is reduced in two steps, so that one huge row among short ones still fills the GPU:
// first each aligned tile of entries that lies within one row, then the row's ends and its tiles.
constexpr int kTile = 1024;
constexpr int kThreads = 256;

template <class T, class A>
struct Channel {
  const Reducer<T>& reducer;
  int64_t first;
  int64_t channel;

  __device__ A operator[](int64_t k) const { return reducer.load(first + k, channel); }
};

template <class T, class A>
__device__ void reduce_tile(const Reducer<T>& reducer, int64_t first, A* out) {
  const ReduceParams& p = reducer.p;
  if (p.channels <= 8) {
    for (int c = 0; c < p.channels; ++c) {
      const A total = block::reduce_n(Channel<T, A>{reducer, first, c}, kTile, A{}, reducer);
      if (block::thread_id() == 0) out[c] = total;
    }
    return;
  }
  for (int64_t c = block::thread_id(); c < p.channels; c += block::size()) {
    A total = reducer.identity();
#pragma unroll 8
    for (int k = 0; k < kTile; ++k) total = reducer(total, reducer.load(first + k, c));
    out[c] = total;
  }
}

// Each thread looks at a tile, and the block then reduces those that lie within a row. partials:
// [tiles, channels].
template <class T, class A>
__global__ void reduce_tiles_kernel(const __grid_constant__ Reducer<T> reducer, int64_t tiles,
                                    A* partials) {
  __shared__ bool is_within[kThreads];
  const ReduceParams& p = reducer.p;
  const auto tile_of = [&](int thread) { return blockIdx.x + int64_t{thread} * gridDim.x; };
  const int64_t own = tile_of(threadIdx.x);
  const int64_t i = own < tiles ? p.rows.row_of(own * kTile) : -1;
  is_within[threadIdx.x] = i >= 0 && p.rows.row(i).end >= (own + 1) * kTile;
  // Beside broken splits, a row may hold a tile that the search does not find in it.
  for (int64_t c = 0; c < p.channels && own < tiles && !is_within[threadIdx.x]; ++c)
    partials[own * p.channels + c] = poison<A>();
  if (!__syncthreads_or(is_within[threadIdx.x])) return;
  for (int thread = 0; thread < kThreads && tile_of(thread) < tiles; ++thread) {
    if (is_within[thread])
      reduce_tile(reducer, tile_of(thread) * kTile, partials + tile_of(thread) * p.channels);
  }
}

// A group of width x depth lanes of one warp takes `width` channels of a row, `depth` entries at a
// time. Both are powers of two. A lane has kTogether loads in flight.
template <class T, class A>
__global__ void reduce_rows_kernel(const __grid_constant__ Reducer<T> reducer, const A* partials,
                                   int width, int depth, int64_t slices) {
  constexpr int kTogether = 8;
  const ReduceParams& p = reducer.p;
  const int64_t group = global_thread_id() >> __popc(width * depth - 1);
  const int member = lane_id() & (width * depth - 1);
  const int64_t n = slices == 1 ? group : group / slices;
  const int64_t c = (group - n * slices) * width + (member & (width - 1));
  const int offset = member >> __popc(width - 1);
  const bool active = n < p.rows.rows && c < p.channels;
  const int64_t i = active && p.visit != nullptr ? p.visit[n] : n;

  const Row row = active ? p.rows.row(i) : Row{};
  const T* values = static_cast<const T*>(p.values) + c;
  A total = reducer.identity();
  const auto add_entries = [&](int64_t begin, int64_t end) {
    for (int64_t k = begin + offset; k < end; k += kTogether * depth) {
      const auto left = static_cast<int>(lesser<int64_t>(end - k, kTogether * depth));
      int64_t sources[kTogether];
      T some[kTogether];
#pragma unroll
      for (int at = 0; at < kTogether; ++at) {
        sources[at] = k + min(at * depth, left - 1);
        if (p.order != nullptr) sources[at] = p.order[sources[at]];
      }
#pragma unroll
      for (int at = 0; at < kTogether; ++at)
        some[at] = sources[at] < 0 ? poison<T>() : values[sources[at] * p.channels];
      const auto fold = [&](const auto& op) {
#pragma unroll
        for (int at = 0; at < kTogether; ++at) {
          if (at * depth < left)
            total = op(total, std::is_integral_v<T> && sources[at] < 0
                                  ? poison<A>()
                                  : static_cast<A>(widen(some[at])));
        }
      };
      !std::is_integral_v<T> && (p.reduction == Reduction::Sum || p.reduction == Reduction::Mean)
          ? fold(cg::plus<A>())
          : fold(reducer);
    }
  };
  const int64_t first_tile = ceil_div(row.begin, kTile);
  const int64_t end_tile = row.end / kTile;
  if (first_tile < end_tile) {
    add_entries(row.begin, first_tile * kTile);
    for (int64_t tile = first_tile + offset; tile < end_tile; tile += depth) {
      total = reducer(total, partials[tile * p.channels + c]);
    }
    add_entries(end_tile * kTile, row.end);
  } else {
    add_entries(row.begin, row.end);
  }
  total = reduce_lanes(total, reducer, width * depth, width);
  if (active && offset == 0) reducer.store(i, row, c, total);
}

// Single values by an index. A thread takes several, since one load at a time leaves memory idle.
constexpr int kPerThread = 8;

template <class T>
__global__ void gather_values_kernel(GatherParams p) {
  const int64_t first = block::id() * (kThreads * kPerThread) + threadIdx.x;
  const int64_t own = p.lists.entries - first;
  int64_t sources[kPerThread];
  T values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    sources[i] = i * kThreads < own ? p.lists.index[first + i * kThreads] : -1;
  __syncwarp();  // keeps the loads ahead of their uses
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    values[i] = 0 <= sources[i] && sources[i] < p.lists.columns
                    ? static_cast<const T*>(p.values)[sources[i]]
                    : poison<T>();
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (i * kThreads < own) static_cast<T*>(p.out)[first + i * kThreads] = values[i];
  }
}

template <class T>
void gather_as(const CudaContext& context, const GatherParams& p) {
  if (p.channels == 1 && p.lists.index.data != nullptr)
    return launch(context, gather_values_kernel<T>,
                  {ceil_div(p.lists.entries, kThreads * kPerThread), kThreads}, p);
  if (p.channels <= 4 && p.lists.index.data == nullptr) {
    // Adjacent entries share the search for their row.
    constexpr int kRun = 32 / sizeof(T);
    return for_each(
        context, ceil_div(p.lists.entries, kRun) * p.channels, [p] __device__(int64_t at) {
          const int64_t n = at / p.channels, c = at % p.channels;
          p.lists.walk(
              n * kRun, lesser((n + 1) * kRun, p.lists.entries), [&](int64_t i, int64_t k) {
                static_cast<T*>(p.out)[k * p.channels + c] =
                    i < 0 ? poison<T>() : static_cast<const T*>(p.values)[i * p.channels + c];
              });
        });
  }
  for_each(context, p.lists.entries * p.channels, [p] __device__(int64_t at) {
    const int64_t k = at / p.channels;
    const int64_t source = p.lists.index.data != nullptr ? p.lists.column(k) : p.lists.row_of(k);
    static_cast<T*>(p.out)[at] =
        source < 0 ? poison<T>() : static_cast<const T*>(p.values)[at + (source - k) * p.channels];
  });
}

}  // namespace

void reduce_rows(const CudaContext& context, const ReduceParams& p) {
  int width = 1;
  while (width < kWarp && width < p.channels) width *= 2;
  const bool is_large = p.rows.rows * width >= 1024 * context.chip.multiprocessors;
  int depth = 1;
  while (width * depth < kWarp && (is_large ? 24 : 8) * depth < p.rows.entries / p.rows.rows)
    depth *= 2;
  const int64_t threads = p.rows.rows * ceil_div(p.channels, width) * width * depth;
  const int64_t tiles = p.rows.entries / kTile;

  dispatch_numbers(p.dtype, [&]<class T>(T) {
    using A = typename Reducer<T>::A;
    const Reducer<T> reducer{p};
    A* partials = context.scratch<A>(tiles * p.channels);
    launch(context, reduce_tiles_kernel<T, A>,
           {greater(lesser<int64_t>(tiles, 8 * context.chip.multiprocessors),
                    ceil_div(tiles, kThreads)),
            kThreads},
           reducer, tiles, partials);
    launch(context, reduce_rows_kernel<T, A>, {ceil_div(threads, kThreads), kThreads}, reducer,
           partials, width, depth, ceil_div(p.channels, width));
  });
}

void gather(const CudaContext& context, const GatherParams& p) {
  dispatch_numbers(p.dtype, [&]<class T>(T) { gather_as<T>(context, p); });
}

void clear_spare_room(const CudaContext& context, const SpareParams& p) {
  const int64_t lanes = lesser<int64_t>(p.size, 4 * kThreads * context.chip.multiprocessors);
  dispatch_numbers(p.dtype,
                   [&]<class T>(T) { for_each(context, lanes, ClearSpareRoom<T>{p, lanes}); });
}

void find_faults(const CudaContext& context, const CheckParams& p) {
  const FindFaults check{p};
  for_each(context, check.positions(), check);
}

}  // namespace torch_ops::segments
