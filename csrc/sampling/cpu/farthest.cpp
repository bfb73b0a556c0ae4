// Farthest points, with a thread and a tree for each cloud. Each slot of the tree knows the point
// below it that lies farthest from the samples so far. A new sample visits only the slots whose
// boxes are nearer to it than that, and those are soon just a few.
#include <memory>

#include "common/cpu/parallel.h"
#include "neighbors/cpu/walk.h"
#include "sampling/kernels.h"

namespace torch_ops::sampling {
namespace {

using neighbors::kFan;
using neighbors::kNoIndex;
using neighbors::Tree;

template <class T>
using L2Probe = neighbors::Probe<T, neighbors::Metric::L2, false>;

template <class T>
struct Farthest {
  T distance;
  int32_t index;
};

// For so few samples or points that no tree pays: each sample meets every point.
template <class T>
struct Scanner {
  const T* positions;
  std::vector<T> distances;  // -1 for a taken point

  Farthest<T> take(int32_t index) {
    const T* own = positions + int64_t{3} * index;
    distances[index] = -1;
    Farthest<T> farthest{-1, 0};
    for (size_t i = 0; i < distances.size(); ++i) {
      const T* at = positions + 3 * i;
      distances[i] =
          lesser(distances[i], L2Probe<T>::norm(at[0] - own[0], at[1] - own[1], at[2] - own[2]));
      if (distances[i] > farthest.distance) farthest = {distances[i], static_cast<int32_t>(i)};
    }
    return farthest;
  }
};

template <class T>
class Sampler {
 public:
  // The bits of a squared distance, which order as it does. They are -1 for no point, or a taken
  // one.
  using Key = std::make_signed_t<Bits<T>>;

  Sampler(const neighbors::SearchParams& search, const Tree& tree)
      : search_(search), tree_(tree), places_(search.points.size) {
    const auto* sorted = static_cast<const neighbors::Point<T>*>(tree.queries);
    for (int64_t n = 0; n < search.points.size; ++n)
      places_[sorted[n].index] = static_cast<uint32_t>(n);
    for (int level = 0; level <= tree.levels; ++level) {
      levels_[level].resize(neighbors::nodes_at(level, search.points.size));
      for (uint32_t n = 0; n < levels_[level].size(); ++n) {
        const int32_t* first = level == 0 ? neighbors::leaf_of<T>(tree, n).index
                                          : neighbors::node_of<T>(tree, level, n).first;
        Slots& slots = levels_[level][n];
        for (int s = 0; s < kFan; ++s) {
          slots.distance[s] = first[s] == kNoIndex ? -1 : std::numeric_limits<Key>::max();
          slots.index[s] = first[s];
        }
      }
    }
  }

  // Takes a point, and returns the one that is then farthest.
  Farthest<T> take(int32_t index) {
    const uint32_t place = places_[index];
    const L2Probe<T> probe(search_, tree_, place);
    levels_[0][place / kFan].distance[place % kFan] = -1;

    visited_[tree_.levels].assign(1, 0);
    for (int level = tree_.levels; level > 0; --level) {
      const uint32_t own = place >> (5 * level);  // its boxes change even if the distance is 0
      visited_[level - 1].clear();
      for (const uint32_t n : visited_[level]) {
        const auto& node = neighbors::node_of<T>(tree_, level, n);
        const Key* distance = levels_[level][n].distance;
        uint32_t slots = neighbors::slots_where(
            [&](int s) { return bit_cast<Key>(probe.nearest(node, s)) < distance[s]; });
        slots |= own / kFan == n ? 1U << (own % kFan) : 0;
        while (slots != 0) visited_[level - 1].push_back(n * kFan + neighbors::take_lowest(slots));
      }
    }
    for (const uint32_t n : visited_[0]) {
      const auto& leaf = neighbors::leaf_of<T>(tree_, n);
      Key* distance = levels_[0][n].distance;
#pragma omp simd
      for (int s = 0; s < kFan; ++s)
        distance[s] = lesser(distance[s], bit_cast<Key>(probe.distance(leaf, s)));
    }
    for (int level = 0; level < tree_.levels; ++level) {
      for (const uint32_t n : visited_[level]) {
        const Farthest<Key> farthest = levels_[level][n].farthest();
        Slots& parent = levels_[level + 1][n / kFan];
        parent.distance[n % kFan] = farthest.distance, parent.index[n % kFan] = farthest.index;
      }
    }
    const Farthest<Key> top = levels_[tree_.levels][0].farthest();
    return {bit_cast<T>(top.distance), top.index};
  }

 private:
  struct alignas(64) Slots {
    Key distance[kFan];
    int32_t index[kFan];

    Farthest<Key> farthest() const {
      Key most = -1;
#pragma omp simd reduction(max : most)
      for (int s = 0; s < kFan; ++s) most = greater(most, distance[s]);
      int32_t first = kNoIndex;
#pragma omp simd reduction(min : first)
      for (int s = 0; s < kFan; ++s)
        first = lesser(first, index[s] | (distance[s] == most ? 0 : kNoIndex));
      return {most, first};
    }
  };

  const neighbors::SearchParams& search_;
  const Tree& tree_;
  std::vector<uint32_t> places_;  // of each point among the sorted ones
  std::array<std::vector<Slots>, Tree::kMaxLevels + 1> levels_;
  std::array<std::vector<uint32_t>, Tree::kMaxLevels + 1> visited_;
};

template <class Finder>
void pick(const FarthestParams& p, int64_t cloud, bool is_extreme, Finder finder) {
  auto next = static_cast<int32_t>(p.starts[cloud]);
  for (int64_t n = p.out_splits[cloud]; n < p.out_splits[cloud + 1]; ++n) {
    p.index[n] = p.splits[cloud] + next;
    if (n + 1 == p.out_splits[cloud + 1]) break;
    const auto [distance, index] = finder.take(next);
    next = index;
    if (is_extreme && is_out_of_range(distance)) return report_fault(p.out_of_range, cloud);
  }
}

template <class T>
void sample_cloud(const FarthestParams& p, int64_t cloud) {
  const int64_t first = p.splits[cloud], size = p.splits[cloud + 1] - first;
  const int64_t count = p.out_splits[cloud + 1] - p.out_splits[cloud];
  const T* positions = static_cast<const T*>(p.positions) + 3 * first;
  bool is_extreme = false;
  for (int64_t at = 0; at < 3 * size; ++at) {
    if (!std::isfinite(positions[at])) return report_fault(p.bad_point, first + at / 3);
    is_extreme |= neighbors::is_extreme(positions[at]);
  }
  if (count <= 16 || size <= 64) {
    std::vector<T> distances(count > 1 ? size : 0, std::numeric_limits<T>::infinity());
    return pick(p, cloud, is_extreme, Scanner<T>{positions, std::move(distances)});
  }

  // The operator's context serves one thread, and would keep every cloud's tree to the end.
  std::vector<std::unique_ptr<std::byte[]>> memory;
  const CpuContext context{{[&](int64_t bytes) -> void* {
    return memory.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  }}};
  std::array<int64_t, neighbors::kFaults> faults{};  // nothing reads them
  const auto search = neighbors::plain_search(p.dtype, {positions, {}, size}, faults.data());
  const Tree tree = neighbors::build_tree(context, search);
  pick(p, cloud, is_extreme, Sampler<T>(search, tree));
}

}  // namespace

void farthest_points(const CpuContext& /*context*/, const FarthestParams& p) {
  const int64_t grain = ceil_div(2048 * (p.clouds + 1), p.splits[p.clouds] + 1);
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    parallel_for(p.clouds, grain, [&](int64_t begin, int64_t end) {
      for (int64_t cloud = begin; cloud < end; ++cloud) sample_cloud<T>(p, cloud);
    });
  });
}

}  // namespace torch_ops::sampling
