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

// One block for each tile. partials: [tiles, channels].
template <class T, class A>
__global__ void reduce_tiles_kernel(Reducer<T> reducer, A* partials) {
  const ReduceParams& p = reducer.p;
  const int64_t first = block::id() * kTile;
  const int64_t i = p.rows.row_of(first);
  A* out = partials + block::id() * p.channels;
  if (i < 0 || p.rows.row(i).end < first + kTile) return block::fill(out, p.channels, poison<A>());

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

// A group of width x depth lanes of one warp takes `width` channels of a row, `depth` entries at a
// time. Both are powers of two.
template <class T, class A>
__global__ void reduce_rows_kernel(Reducer<T> reducer, const A* partials, int width, int depth) {
  const ReduceParams& p = reducer.p;
  const int64_t group = global_thread_id() / (width * depth);
  const int member = lane_id() % (width * depth);
  const int64_t slices = ceil_div(p.channels, width);
  const int64_t i = group / slices;
  const int64_t c = group % slices * width + member % width;
  const int offset = member / width;
  const bool active = i < p.rows.rows && c < p.channels;

  const Row row = active ? p.rows.row(i) : Row{};
  A total = reducer.identity();
  const auto add_entries = [&](int64_t begin, int64_t end) {
    for (int64_t k = begin + offset; k < end; k += depth)
      total = reducer(total, reducer.load(k, c));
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
  if (p.channels == 1) {
    // Adjacent entries share the search for their row.
    constexpr int kRun = 32 / sizeof(T);
    return for_each(context, ceil_div(p.lists.entries, kRun), [p] __device__(int64_t n) {
      p.lists.walk(n * kRun, lesser((n + 1) * kRun, p.lists.entries), [&](int64_t i, int64_t k) {
        static_cast<T*>(p.out)[k] = i < 0 ? poison<T>() : static_cast<const T*>(p.values)[i];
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
  int depth = 1;
  while (width * depth < kWarp && 4 * depth < p.rows.entries / p.rows.rows) depth *= 2;
  const int64_t threads = p.rows.rows * ceil_div(p.channels, width) * width * depth;
  const int64_t tiles = p.rows.entries / kTile;

  dispatch_numbers(p.dtype, [&]<class T>(T) {
    using A = typename Reducer<T>::A;
    const Reducer<T> reducer{p};
    A* partials = context.scratch<A>(tiles * p.channels);
    launch(context, reduce_tiles_kernel<T, A>, {tiles, kThreads}, reducer, partials);
    launch(context, reduce_rows_kernel<T, A>, {ceil_div(threads, kThreads), kThreads}, reducer,
           partials, width, depth);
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
