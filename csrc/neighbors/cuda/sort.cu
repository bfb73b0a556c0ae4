// A sample sort. Sorted samples cut the curve into buckets of about equal size, whatever the
// density, and a block sorts each bucket. Small clouds, which wait for the host's launches, take
// only two: blocks sort runs, and then each point finds its place in every other run.
#include <cub/device/device_scan.cuh>

#include "common/fingerprint.h"
#include "neighbors/cuda/run_sorter.cuh"
#include "neighbors/cuda/sort.cuh"

namespace torch_ops::neighbors {
namespace {

// Few runs are sorted by many threads, for latency, and many buckets by few, for throughput.
constexpr int kRunThreads = 512;
constexpr int kBucketThreads = 256;
template <class T>
using ShortRun = RunSorter<T, kRunThreads, SortPlan::kShortRun / kRunThreads>;
template <class T>
using BucketRun = RunSorter<T, kBucketThreads, longest_run(sizeof(T)) / kBucketThreads>;

// A bucket has 0.4 runs on average. With so many samples to each, one in 15,000 exceeds a run.
constexpr int kSamplesPerBucket = 12;
template <class T>
constexpr int kBucket = BucketRun<T>::kRun * 2 / 5;
constexpr int kCounterStride = 8;  // a sector each, so that the atomics spread over all of L2

// One point at random from each of `size` even parts, so that no pattern in their order misleads.
template <class T>
struct Source {
  LoadPoints<T> load;
  uint32_t size;

  __device__ Point<T> operator[](uint32_t n) const {
    const auto all = static_cast<uint32_t>(load.from.size);
    if (size < all) {
      const uint32_t first = uint64_t{n} * all / size;
      n = first + __umulhi(fingerprint_term(n, size) >> 32, all / size);
    }
    return load.read(n);
  }
};

template <class T>
__device__ uint32_t count_before(const Point<T>& point, const Point<T>* sorted, uint32_t size) {
  return partition_point(size, [&](uint32_t n) { return ZOrder<T>{}(sorted[n], point); });
}

template <class T>
__global__ void __launch_bounds__(kRunThreads)
    sort_runs_kernel(const __grid_constant__ Source<T> source, uint32_t run, Point<T>* out) {
  const uint32_t first = blockIdx.x * run;
  dynamic_shared<ShortRun<T>>().sort(
      min(run, source.size - first), [&](int i) { return source[first + i]; }, out + first);
}

// A block takes 32 points, and each of its warps one run. So the lanes of a search read much the
// same.
template <class T>
__global__ void __launch_bounds__(SortPlan::kMostRuns* kWarp)
    merge_runs_kernel(const Point<T>* runs, int size, int run, Point<T>* out) {
  __shared__ uint32_t places[kWarp];
  if (threadIdx.x < kWarp) places[lane_id()] = 0;
  const int i = blockIdx.x * kWarp + lane_id(), first = threadIdx.x / kWarp * run;
  const Point<T> point = runs[min(i, size - 1)];
  __syncthreads();
  atomicAdd(&places[lane_id()], count_before(point, runs + first, min(run, size - first)));
  __syncthreads();
  if (threadIdx.x < kWarp && i < size) out[places[lane_id()]] = point;
}

template <class T>
struct Buckets {
  uint32_t count;
  const Point<T>* samples;  // [count * kSamplesPerBucket], sorted
  uint32_t* starts;         // [count + 1], kCounterStride apart; at first the sizes
  uint2* places;            // [points]: the bucket, and the place in it
  uint32_t* members;        // [points], by bucket

  // No point of bucket n comes after it.
  __device__ const Point<T>& splitter(uint32_t n) const {
    return samples[(n + 1) * kSamplesPerBucket - 1];
  }
};

template <class T>
struct SplitterKeys {
  static constexpr int kMost = 4096;

  uint64_t keys[kMost];
  uint32_t counts[kMost + 1];  // of the block's points, if every splitter has a key
  Bounds<T> bounds[kWarp];
  ZKeys<T> key_of;
};

// The keys of every `step`-th splitter are in shared memory. Their box is that of the splitters,
// and so a far outlier does not coarsen them.
template <class T>
__global__ void __launch_bounds__(1024)
    find_buckets_kernel(const __grid_constant__ Source<T> source, const Buckets<T> b) {
  auto& [keys, counts, bounds, key_of] = dynamic_shared<SplitterKeys<T>>();
  const uint32_t splitters = b.count - 1, step = splitters / (SplitterKeys<T>::kMost + 1) + 1,
                 keyed = splitters / step;
  const auto splitter = [&](uint32_t n) -> const auto& { return b.splitter((n + 1) * step - 1); };
  Bounds<T> own = Bounds<T>{}.with(b.samples[0]).with(b.splitter(splitters));
  for (uint32_t n = threadIdx.x; n < keyed; n += blockDim.x) own = own.with(splitter(n));
  key_of.fit(own, bounds);
  for (uint32_t n = threadIdx.x; n < keyed; n += blockDim.x) keys[n] = key_of(splitter(n));
  block::fill(counts, keyed + 1, 0U);
  __syncthreads();

  const uint32_t threads = gridDim.x * blockDim.x;
  for (uint32_t i = global_thread_id(); i < source.size; i += threads) {
    const Point<T> point = source[i];
    uint32_t first = 0, last = keyed;  // the keys leave the answer in this range
    if (key_of.covers(point)) {
      const uint64_t key = key_of(point);
      first = last = partition_point(keyed, [&](uint32_t n) { return keys[n] < key; });
      if (first < keyed && keys[first] == key)
        last = partition_point(keyed, [&](uint32_t n) { return keys[n] <= key; });
    }
    first *= step, last = min(last * step + step - 1, splitters);
    const uint32_t bucket = first + partition_point(last - first, [&](uint32_t n) {
                              return ZOrder<T>{}(b.splitter(first + n), point);
                            });
    // A counter in L2 takes its additions one by one, so few buckets are first counted by block.
    b.places[i] = {bucket, step == 1 ? atomicAdd(&counts[bucket], 1)
                                     : atomicAdd(&b.starts[bucket * kCounterStride], 1)};
  }
  if (step > 1) return;
  __syncthreads();
  for (uint32_t n = threadIdx.x; n < b.count; n += blockDim.x) {
    if (counts[n] > 0) counts[n] = atomicAdd(&b.starts[n * kCounterStride], counts[n]);
  }
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = global_thread_id(); i < source.size; i += threads) {
    const uint2 place = b.places[i];
    b.places[i] = {place.x, place.y + counts[place.x]};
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
__global__ void __launch_bounds__(kBucketThreads)
    sort_buckets_kernel(const __grid_constant__ Source<T> source, const Buckets<T> b, uint32_t run,
                        Point<T>* spare, Point<T>* out) {
  const uint32_t begin = b.starts[blockIdx.x * kCounterStride];
  const uint32_t end = b.starts[(blockIdx.x + 1) * kCounterStride];
  for (uint32_t first = begin; first < end; first += run) {
    dynamic_shared<BucketRun<T>>().sort(
        min(run, end - first), [&](int i) { return source[b.members[first + i]]; },
        (end - begin > run ? spare : out) + first);
  }
  if (end - begin <= run) return;
  for (uint32_t i = begin + threadIdx.x; i < end; i += kBucketThreads) {
    uint32_t place = begin;
    for (uint32_t first = begin; first < end; first += run)
      place += count_before(spare[i], spare + first, min(run, end - first));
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
    launch(context, sort_runs_kernel<T>, {runs, kRunThreads, sizeof(ShortRun<T>)}, source, plan.run,
           unmerged);
    if (runs <= 1) return;
    return launch(context, merge_runs_kernel<T>,
                  {ceil_div(size, kWarp), static_cast<int>(runs) * kWarp}, unmerged, size, plan.run,
                  out);
  }

  const auto count = static_cast<uint32_t>(ceil_div(size, kBucket<T>));
  const uint32_t sampled = count * kSamplesPerBucket, counters = count * kCounterStride + 1;
  auto* samples = context.scratch<Point<T>>(sampled);
  sort(context, Source<T>{source.load, sampled}, samples);
  const Buckets<T> b{count, samples, context.scratch<uint32_t>(counters),
                     context.scratch<uint2>(size), context.scratch<uint32_t>(size)};
  check_cuda(cudaMemsetAsync(b.starts, 0, counters * sizeof(uint32_t), context.stream));
  launch(context, find_buckets_kernel<T>,
         {lesser<int64_t>(ceil_div(size, 1024), context.chip.multiprocessors), 1024,
          sizeof(SplitterKeys<T>)},
         source, b);
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, b.starts, counters, context.stream);
  });
  for_each(context, size, FillBuckets<T>{b});
  launch(context, sort_buckets_kernel<T>, {count, kBucketThreads, sizeof(BucketRun<T>)}, source, b,
         plan.run, context.scratch<Point<T>>(size), out);
}

}  // namespace

template <class T>
void sort_clouds(const CudaContext& context, const LoadPoints<T>& load) {
  sort(context, Source<T>{load, static_cast<uint32_t>(load.from.size)}, load.out);
}

template void sort_clouds(const CudaContext&, const LoadPoints<float>&);
template void sort_clouds(const CudaContext&, const LoadPoints<double>&);

}  // namespace torch_ops::neighbors
