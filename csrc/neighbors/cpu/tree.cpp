#include "neighbors/tree.h"

#include <algorithm>

#include "common/cpu/parallel.h"

namespace torch_ops::neighbors {
namespace {

// Each thread sorts a run, and the runs are merged in pairs.
template <class T>
const Point<T>* sorted_points(const CpuContext& context, const SearchParams& p,
                              const Clouds& clouds, int64_t* fault) {
  const int64_t size = clouds.size;
  auto* points = context.scratch<Point<T>>(size);
  for_each(context, size, LoadPoints<T>{clouds, points, fault, &p.faults[4], p.period});
  int64_t run = std::max<int64_t>(1024, ceil_div(size, thread_count()));
  parallel_ranges(size, run, [&](int64_t begin, int64_t end) {
    std::sort(points + begin, points + end, ZOrder<T>{});
  });
  for (; run < size; run *= 2) {
    parallel_ranges(size, 2 * run, [&](int64_t begin, int64_t end) {
      std::inplace_merge(points + begin, points + std::min(begin + run, end), points + end,
                         ZOrder<T>{});
    });
  }
  return points;
}

}  // namespace

Tree build_tree(const CpuContext& context, const SearchParams& p) {
  Tree tree{};
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    const Point<T>* points = sorted_points<T>(context, p, p.points, &p.faults[0]);
    const Point<T>* queries =
        searches_itself(p) ? points : sorted_points<T>(context, p, p.queries, &p.faults[1]);
    const TreeBuilder<T> builder(context, points, p.points.size, queries);
    tree = builder.tree;
    for (int level = 1; level <= tree.levels; ++level) {
      parallel_ranges(nodes_at(level, p.points.size) * kFan, 256, [&](int64_t begin, int64_t end) {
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
