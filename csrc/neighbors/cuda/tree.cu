#include <cub/device/device_merge_sort.cuh>

#include "common/warp.cuh"
#include "neighbors/tree.h"

namespace torch_ops {
namespace {

// Sorted queries share their nodes. For fewer than this, the sort costs more than that saves.
constexpr int64_t kSortQueriesFrom = 1 << 16;

template <class T>
const Point<T>* load_points(const CudaContext& context, const SearchParams& p, const Clouds& clouds,
                            int64_t* fault, bool sort) {
  auto* points = context.scratch<Point<T>>(clouds.size);
  for_each(context, clouds.size, LoadPoints<T>{clouds, points, fault, p.period});
  if (sort && clouds.size > 1) {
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

Tree build_tree(const CudaContext& context, const SearchParams& p) {
  constexpr int kWarps = 8;
  Tree tree{};
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    const Point<T>* points = load_points<T>(context, p, p.points, &p.faults[0], true);
    const bool sorted = searches_itself(p) || p.queries.size >= kSortQueriesFrom;
    const Point<T>* queries =
        searches_itself(p) ? points : load_points<T>(context, p, p.queries, &p.faults[1], sorted);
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

}  // namespace torch_ops
