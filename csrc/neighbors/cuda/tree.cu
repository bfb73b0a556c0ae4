#include "common/cuda/warp.cuh"
#include "neighbors/cuda/hits.cuh"
#include "neighbors/cuda/sort.cuh"

namespace torch_ops::neighbors {
namespace {

template <class T>
const Point<T>* load_points(const CudaContext& context, const SearchParams& p, Fault which,
                            bool sort) {
  const int64_t size = which == kBadPoint ? p.points.size : p.queries.size;
  const LoadPoints<T> load(p, which, context.scratch<Point<T>>(size));
  sort ? sort_clouds(context, load) : for_each(context, size, load);
  return load.out;
}

// One warp for each slot of the level, one lane for each slot of its child. `to_clear` saves a
// launch.
template <class T>
__global__ void build_level_kernel(const __grid_constant__ TreeBuilder<T, PackedLeaf<T>> builder,
                                   int level, int* to_clear) {
  if (to_clear != nullptr && global_thread_id() == 0) *to_clear = 0;
  const int64_t child = global_thread_id() / kWarp;
  Box<T> box = builder.child_box(level - 1, child, lane_id());
  for (int a = 0; a < 3; ++a) {
    box.low[a] = least_of_lanes(box.low[a]);
    box.high[a] = greatest_of_lanes(box.high[a]);
  }
  box.first = least_of_lanes(box.first);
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
    const SearchPlan plan = planned([&](const Overrides& overrides) {
      return plan_search({p.queries.size, sizeof(T), searches_itself(p), p.lists_within},
                         context.chip, overrides);
    });
    const Point<T>* points = load_points<T>(context, p, kBadPoint, true);
    const Point<T>* queries =
        searches_itself(p) ? points : load_points<T>(context, p, kBadQuery, plan.sorts_queries);
    const TreeBuilder<T, PackedLeaf<T>> builder(context, points, p.points.size, queries);
    tree = builder.tree;
    tree.plan = plan;
    tree.hits = context.scratch<KeptHits>(plan.kept_groups + plan.spare_hits);
    auto* taken = plan.kept_groups > 0 ? &static_cast<KeptHits*>(tree.hits)->spares_taken : nullptr;
    for (int level = 1; level <= tree.levels; ++level) {
      const int64_t blocks = nodes_at(level, p.points.size) * kFan / kWarps;
      launch(context, build_level_kernel<T>, {blocks, kWarps * kWarp}, builder, level, taken);
    }
  });
  return tree;
}

}  // namespace torch_ops::neighbors
