// A sample sort. Sorted samples cut the curve into buckets of about equal size, whatever the
// density, and a block sorts each bucket. Small clouds, which wait for the host's launches, take
// only two: blocks sort runs, and then each point finds its place in every other run.
#include <bit>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/device/device_scan.cuh>

#include "common/cuda/warp.cuh"
#include "common/fingerprint.h"
#include "neighbors/cuda/sort.cuh"
#include "neighbors/z_grid.h"

namespace torch_ops::neighbors {
namespace {

constexpr int kItems = 4;  // of a thread
template <class T>
constexpr int kRun = longest_run(sizeof(T));
template <class T>
constexpr int kThreads = kRun<T> / kItems;

// A bucket has 0.4 runs on average. With so many samples to each, five in a million exceed a run.
constexpr int kSamplesPerBucket = 16;
template <class T>
constexpr int kBucket = kRun<T> * 2 / 5;
constexpr int kCounterStride = 8;  // a sector each, so that the atomics spread over all of L2

// One point at random from each `stride` of them, so that no pattern in their order misleads.
template <class T>
struct Source {
  LoadPoints<T> load;
  uint32_t stride;
  uint32_t size;

  __device__ Point<T> operator[](uint32_t n) const {
    if (stride == 1) return load.read(n);
    return load.read(n * stride + __umulhi(fingerprint_term(n, stride) >> 32, stride));
  }
};

template <class T>
__device__ auto every(const Point<T>* points, uint32_t stride = 1) {
  return [=](uint32_t n) { return points[n * stride]; };
}

// Moves bit n to bit 3 n.
__device__ uint64_t spread(uint64_t x) {
  x = (x | x << 32) & 0x001f00000000ffff;
  x = (x | x << 16) & 0x001f0000ff0000ff;
  x = (x | x << 8) & 0x100f00f00f00f00f;
  x = (x | x << 4) & 0x10c30c30c30c30c3;
  return (x | x << 2) & 0x1249249249249249;
}

// A block's shared memory, and its sort of up to kRun points. It sorts keys of cloud, cell and
// place in `points`, since ZOrder takes 50 instructions. The grid is fitted to the run, so only
// points that all but coincide share a cell.
template <class T>
struct RunSorter {
  static constexpr int kPlaceBits = 11;
  static constexpr uint64_t kPlace = (1 << kPlaceBits) - 1;
  static_assert(kRun<T> <= kPlace + 1);

  struct Bounds {
    Box<T> box;  // its `first` is the first cloud
    int32_t last_cloud = 0;
  };
  using Reduce = cub::BlockReduce<Bounds, kThreads<T>>;
  using Sort = cub::BlockMergeSort<uint64_t, kThreads<T>, kItems>;

  Point<T> points[kRun<T>];
  union {
    typename Reduce::TempStorage reducing;
    typename Sort::TempStorage sorting;
    uint16_t order[kRun<T>];
  };
  ZGrid<T> grid;
  int bits;
  int32_t first_cloud;

  template <class Read>
  __device__ void load(int size, const Read& read) {
    Bounds own;
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      const int i = n * kThreads<T> + threadIdx.x;
      if (i >= size) break;
      const Point<T> point = points[i] = read(i);
      const auto& [x, y, z] = point.at;
      own = {own.box.joined({{x, y, z}, {x, y, z}, point.cloud}), max(own.last_cloud, point.cloud)};
    }
    const Bounds all = Reduce(reducing).Reduce(own, [](const Bounds& a, const Bounds& b) {
      return Bounds{a.box.joined(b.box), max(a.last_cloud, b.last_cloud)};
    });
    if (threadIdx.x == 0) {
      first_cloud = all.box.first;
      bits = (63 - kPlaceBits - (32 - __clz(all.last_cloud - first_cloud))) / 3;
      grid = ZGrid<T>(all.box, bits);
    }
    __syncthreads();
  }

  __device__ uint64_t key(int i) const {
    uint64_t key = uint64_t{static_cast<uint32_t>(points[i].cloud - first_cloud)} << 3 * bits;
    for (int a = 0; a < 3; ++a) key |= spread(grid.cell(points[i], a)) << (2 - a);
    return key << kPlaceBits | i;
  }

  template <class Read>
  __device__ void sort(int size, const Read& read, Point<T>* out) {
    load(size, read);
    const int first = threadIdx.x * kItems;
    uint64_t keys[kItems];
    for (int n = 0; n < kItems; ++n) keys[n] = first + n < size ? key(first + n) : ~uint64_t{0};
    const auto is_less = [&](uint64_t a, uint64_t b) {
      const bool share_a_cell = (a ^ b) - 1 < kPlace;
      return share_a_cell ? ZOrder<T>{}(points[a & kPlace], points[b & kPlace]) : a < b;
    };
    Sort(sorting).Sort(keys, is_less, size, ~uint64_t{0});
    __syncthreads();
    for (int n = 0; n < kItems; ++n) order[first + n] = keys[n] & kPlace;
    __syncthreads();

    constexpr unsigned kWords = sizeof(Point<T>) / 4;  // copied one by one, to coalesce
    for (unsigned w = threadIdx.x; w < size * kWords; w += kThreads<T>) {
      reinterpret_cast<uint32_t*>(out)[w] =
          reinterpret_cast<const uint32_t*>(&points[order[w / kWords]])[w % kWords];
    }
    __syncthreads();
  }

  __device__ static RunSorter& of_this_block() {
    extern __shared__ __align__(16) char memory[];
    return *reinterpret_cast<RunSorter*>(memory);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads<T>)
    sort_runs_kernel(const __grid_constant__ Source<T> source, uint32_t run, Point<T>* out) {
  const uint32_t first = blockIdx.x * run;
  RunSorter<T>::of_this_block().sort(
      min(run, source.size - first), [&](int i) { return source[first + i]; }, out + first);
}

// A power of two of lanes takes one point, and each of them one run.
template <class T>
__global__ void merge_runs_kernel(const Point<T>* runs, int size, int run, int lanes,
                                  Point<T>* out) {
  const auto thread = static_cast<int>(global_thread_id());
  const Point<T> point = runs[min(thread / lanes, size - 1)];
  const int first = min(thread % lanes * run, size);
  const uint32_t before =
      sum_lanes(count_before(point, min(run, size - first), every(runs + first)), lanes);
  if (thread % lanes == 0 && thread / lanes < size) out[before] = point;
}

template <class T>
struct Buckets {
  static constexpr int kNear = 1280;  // splitters that a block keeps in shared memory

  uint32_t count;
  const Point<T>* samples;  // [count * kSamplesPerBucket], sorted; a bucket's last is its splitter
  uint32_t* starts;         // [count + 1], kCounterStride apart; at first the sizes
  uint2* places;            // [points]: the bucket, and the place in it
  uint32_t* members;        // [points], by bucket
};

template <class T>
__global__ void __launch_bounds__(512)
    find_buckets_kernel(const __grid_constant__ Source<T> source, const Buckets<T> b) {
  __shared__ Point<T> near[Buckets<T>::kNear];
  const uint32_t splitters = b.count - 1, step = splitters / (Buckets<T>::kNear + 1) + 1;
  for (uint32_t n = threadIdx.x; n < splitters / step; n += blockDim.x)
    near[n] = b.samples[(n + 1) * step * kSamplesPerBucket - 1];
  __syncthreads();
  for (uint32_t i = global_thread_id(); i < source.size; i += gridDim.x * blockDim.x) {
    const Point<T> point = source[i];
    uint32_t bucket = count_before(point, splitters / step, every(near)) * step;
    bucket +=
        count_before(point, min(step - 1, splitters - bucket),
                     every(b.samples + (bucket + 1) * kSamplesPerBucket - 1, kSamplesPerBucket));
    b.places[i] = {bucket, atomicAdd(&b.starts[bucket * kCounterStride], 1)};
  }
}

template <class T>
struct FillBuckets {
  Buckets<T> b;

  __device__ void operator()(int64_t i) const {
    const uint2 place = b.places[i];
    b.members[b.starts[place.x * kCounterStride] + place.y] = i;
  }
};

// The rare bucket that exceeds a run is merged from several in `spare`.
template <class T>
__global__ void __launch_bounds__(kThreads<T>, 3)
    sort_buckets_kernel(const __grid_constant__ Source<T> source, const Buckets<T> b, uint32_t run,
                        Point<T>* spare, Point<T>* out) {
  const uint32_t begin = b.starts[blockIdx.x * kCounterStride];
  const uint32_t end = b.starts[(blockIdx.x + 1) * kCounterStride];
  for (uint32_t first = begin; first < end; first += run) {
    RunSorter<T>::of_this_block().sort(
        min(run, end - first), [&](int i) { return source[b.members[first + i]]; },
        (end - begin > run ? spare : out) + first);
  }
  if (end - begin <= run) return;
  for (uint32_t i = begin + threadIdx.x; i < end; i += kThreads<T>) {
    uint32_t place = begin;
    for (uint32_t first = begin; first < end; first += run)
      place += count_before(spare[i], min(run, end - first), every(spare + first));
    out[place] = spare[i];
  }
}

template <class T>
void sort(const CudaContext& context, const Source<T>& source, Point<T>* out) {
  const uint32_t size = source.size;
  const SortPlan plan = plan_sort(size, sizeof(T), current_overrides());
  if (!plan.uses_buckets) {
    const int64_t runs = ceil_div(size, plan.run);
    Point<T>* unmerged = runs > 1 ? context.scratch<Point<T>>(size) : out;
    launch(context, sort_runs_kernel<T>, {runs, kThreads<T>, sizeof(RunSorter<T>)}, source,
           plan.run, unmerged);
    if (runs <= 1) return;
    const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(runs));
    return launch(context, merge_runs_kernel<T>, {ceil_div(size * lanes, 128), 128}, unmerged, size,
                  plan.run, lanes, out);
  }

  const auto count = static_cast<uint32_t>(ceil_div(size, kBucket<T>));
  const uint32_t sampled = count * kSamplesPerBucket, counters = count * kCounterStride + 1;
  auto* samples = context.scratch<Point<T>>(sampled);
  sort(context, Source<T>{source.load, source.stride * size / sampled, sampled}, samples);
  const Buckets<T> b{count, samples, context.scratch<uint32_t>(counters),
                     context.scratch<uint2>(size), context.scratch<uint32_t>(size)};
  check_cuda(cudaMemsetAsync(b.starts, 0, counters * sizeof(uint32_t), context.stream));
  launch(context, find_buckets_kernel<T>,
         {lesser<int64_t>(ceil_div(size, 512), 3 * context.chip.multiprocessors), 512}, source, b);
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, b.starts, counters, context.stream);
  });
  for_each(context, size, FillBuckets<T>{b});
  launch(context, sort_buckets_kernel<T>, {count, kThreads<T>, sizeof(RunSorter<T>)}, source, b,
         plan.run, context.scratch<Point<T>>(size), out);
}

}  // namespace

template <class T>
void sort_clouds(const CudaContext& context, const LoadPoints<T>& load) {
  sort(context, Source<T>{load, 1, static_cast<uint32_t>(load.from.size)}, load.out);
}

template void sort_clouds(const CudaContext&, const LoadPoints<float>&);
template void sort_clouds(const CudaContext&, const LoadPoints<double>&);

}  // namespace torch_ops::neighbors
