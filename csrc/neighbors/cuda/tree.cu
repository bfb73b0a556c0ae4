#include <bit>
#include <cub/block/block_merge_sort.cuh>
#include <cub/device/device_merge_sort.cuh>

#include "common/cuda/warp.cuh"
#include "neighbors/tree.h"

namespace torch_ops::neighbors {
namespace {

// Sorted queries share their nodes. For fewer than this, the sort costs more than that saves.
constexpr int64_t kSortQueriesFrom = 1 << 16;

// Small clouds wait for the host's launches, so they are sorted in two: blocks sort runs, and then
// each point finds its place in every other run.
constexpr int kRunThreads = 512;
constexpr int kRunItems = 2;
constexpr int kRun = kRunThreads * kRunItems;

template <class T>
__global__ void __launch_bounds__(kRunThreads)
    sort_runs_kernel(const __grid_constant__ LoadPoints<T> load) {
  using Sort = cub::BlockMergeSort<Point<T>, kRunThreads, kRunItems>;
  __shared__ typename Sort::TempStorage storage;
  const int64_t first = global_thread_id() * kRunItems;
  Point<T> points[kRunItems];
  for (int n = 0; n < kRunItems; ++n)
    points[n] =
        first + n < load.from.size ? load.read(first + n) : Point<T>{{}, kNoIndex, kNoIndex};
  Sort(storage).Sort(points, ZOrder<T>{});
  for (int n = 0; n < kRunItems && first + n < load.from.size; ++n) load.out[first + n] = points[n];
}

// A power of two of lanes takes one point, and each of them one run.
template <class T>
__global__ void merge_runs_kernel(const Point<T>* runs, int size, int lanes, Point<T>* out) {
  const auto thread = static_cast<int>(global_thread_id());
  const Point<T> point = runs[min(thread / lanes, size - 1)];
  const int first = thread % lanes * kRun;
  int before = 0;
  for (int end = min(kRun, size - first); before < end;) {
    const int middle = (before + end) / 2;
    if (ZOrder<T>{}(runs[first + middle], point)) {
      before = middle + 1;
    } else {
      end = middle;
    }
  }
  before = sum_lanes(before, lanes);
  if (first == 0 && thread / lanes < size) out[before] = point;
}

template <class T>
const Point<T>* sort_small(const CudaContext& context, const LoadPoints<T>& load) {
  constexpr int kThreads = 128;
  const int64_t size = load.from.size, runs = ceil_div(size, kRun);
  launch(context, sort_runs_kernel<T>, {runs, kRunThreads}, load);
  if (runs <= 1) return load.out;
  auto* sorted = context.scratch<Point<T>>(size);
  const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(runs));
  launch(context, merge_runs_kernel<T>, {ceil_div(size * lanes, kThreads), kThreads}, load.out,
         size, lanes, sorted);
  return sorted;
}

template <class T>
const Point<T>* load_points(const CudaContext& context, const SearchParams& p, Fault which,
                            bool sort) {
  const Clouds& clouds = which == kBadPoint ? p.points : p.queries;
  auto* points = context.scratch<Point<T>>(clouds.size);
  const LoadPoints<T> load(p, which, points);
  if (sort && clouds.size <= kWarp * kRun) return sort_small(context, load);
  for_each(context, clouds.size, load);
  if (sort) {
    run_cub(context, [&](void* scratch, size_t& bytes) {
      return cub::DeviceMergeSort::SortKeys(
          scratch, bytes, points, static_cast<uint32_t>(clouds.size), ZOrder<T>{}, context.stream);
    });
  }
  return points;
}

// One warp for each slot of the level, one lane for each slot of its child.
template <class T>
__global__ void build_level_kernel(const __grid_constant__ TreeBuilder<T> builder, int level) {
  const auto warp = this_warp();
  const int64_t child = global_thread_id() / kWarp;
  Box<T> box = builder.child_box(level - 1, child, lane_id());
  for (int a = 0; a < 3; ++a) {
    box.low[a] = cg::reduce(warp, box.low[a], cg::less<T>());
    box.high[a] = cg::reduce(warp, box.high[a], cg::greater<T>());
  }
  box.first = cg::reduce(warp, box.first, cg::less<int32_t>());
  if (lane_id() == 0) builder.store(level, child, box);
}

}  // namespace

const void* sort_points(const CudaContext& context, const SearchParams& p) {
  if (p.dtype == DType::Float) return load_points<float>(context, p, kBadPoint, true);
  return load_points<double>(context, p, kBadPoint, true);
}

Tree build_tree(const CudaContext& context, const SearchParams& p) {
  constexpr int kWarps = 8;
  Tree tree{};
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    const Point<T>* points = load_points<T>(context, p, kBadPoint, true);
    const bool sorted = searches_itself(p) || p.queries.size >= kSortQueriesFrom;
    const Point<T>* queries =
        searches_itself(p) ? points : load_points<T>(context, p, kBadQuery, sorted);
    const TreeBuilder<T> builder(context, points, p.points.size, queries);
    tree = builder.tree;
    tree.queries_are_sorted = sorted;
    for (int level = 1; level <= tree.levels; ++level) {
      const int64_t blocks = nodes_at(level, p.points.size) * kFan / kWarps;
      launch(context, build_level_kernel<T>, {blocks, kWarps * kWarp}, builder, level);
    }
  });
  return tree;
}

}  // namespace torch_ops::neighbors
