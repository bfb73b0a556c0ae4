#include "neighbors/tree.h"

#include "common/cpu/parallel.h"
#include "neighbors/cpu/sort.h"

namespace torch_ops::neighbors {
namespace {

template <class T>
const Point<T>* sorted_points(const CpuContext& context, const SearchParams& p, Fault which) {
  const Clouds& clouds = which == kBadPoint ? p.points : p.queries;
  auto* points = context.scratch<Point<T>>(clouds.size);
  for_each(context, clouds.size, LoadPoints<T>(p, which, points));
  sort_clouds(context, clouds, points);
  return points;
}

}  // namespace

const void* sort_points(const CpuContext& context, const SearchParams& p) {
  if (p.dtype == DType::Float) return sorted_points<float>(context, p, kBadPoint);
  return sorted_points<double>(context, p, kBadPoint);
}

Tree build_tree(const CpuContext& context, const SearchParams& p) {
  Tree tree{};
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    const Point<T>* points = sorted_points<T>(context, p, kBadPoint);
    const Point<T>* queries = searches_itself(p) ? points : sorted_points<T>(context, p, kBadQuery);
    const TreeBuilder<T> builder(context, points, p.points.size, queries);
    tree = builder.tree;
    for (int level = 1; level <= tree.levels; ++level) {
      parallel_for(nodes_at(level, p.points.size) * kFan, 256, [&](int64_t begin, int64_t end) {
        for (int64_t child = begin; child < end; ++child) {
          Box<T> box;
          for (int slot = 0; slot < kFan; ++slot)
            box = box.joined(builder.child_box(level - 1, child, slot));
          builder.store(level, child, box);
        }
      });
    }
  });
  return tree;
}

}  // namespace torch_ops::neighbors
