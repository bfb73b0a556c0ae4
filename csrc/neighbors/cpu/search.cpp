// One query at a time; the loops over a node's 32 slots are what the compiler vectorises.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "neighbors/probe.h"

namespace torch_ops::neighbors {
namespace {

constexpr int64_t kQueriesPerTask = 128;

// Bit s is test(s).
template <class Test>
uint32_t slots_where(const Test& test) {
  uint32_t mask = 0;
#pragma omp simd reduction(| : mask)
  for (int s = 0; s < kFan; ++s) mask |= static_cast<uint32_t>(test(s)) << s;
  return mask;
}

int take_lowest(uint32_t& mask) {
  const int slot = std::countr_zero(mask);
  mask &= mask - 1;
  return slot;
}

// The slots of a leaf or node that belong to the query's cloud and that it does not ignore.
template <class P, class Slots>
uint32_t eligible(const P& probe, const Slots& slots, int level, uint32_t n) {
  const uint32_t mask = slots_where([&](int s) { return probe.in_cloud(level, n * kFan + s); });
  if (!probe.ignore) return mask;
  return mask & ~slots_where([&](int s) { return probe.ignores(slots, s); });
}

// Walks the tree depth first without recursion, which `flatten` could not inline.
//   open(level, n) gives the slots of a node to consider;
//   pick(level, slots) removes the next one and returns it, or -1 to leave the node;
//   visit(n) handles a leaf.
template <class Open, class Pick, class Visit>
void walk(const Tree& tree, const Open& open, const Pick& pick, const Visit& visit) {
  std::array<uint32_t, Tree::kMaxLevels + 1> pending{};
  uint32_t n = 0;
  int level = tree.levels;
  pending[level] = open(level, n);
  while (level <= tree.levels) {
    const int slot = pending[level] == 0 ? -1 : pick(level, pending[level]);
    if (slot < 0) {
      ++level;
      n /= kFan;
    } else if (level == 1) {
      visit(n * kFan + slot);
    } else {
      n = n * kFan + slot;
      --level;
      pending[level] = open(level, n);
    }
  }
}

// Calls found(leaf, slots) for the points within the radius. If `whole` is given, boxes that lie
// wholly within it are counted there instead.
template <class P, class Found>
void walk_within(const P& probe, const Tree& tree, int64_t* whole, const Found& found) {
  using T = typename P::Scalar;
  if (probe.begin == probe.end) return;
  const auto open = [&](int level, uint32_t n) {
    const Node<T>& node = node_of<T>(tree, level, n);
    uint32_t slots = slots_where([&](int s) { return probe.nearest(node, s) <= probe.limit; }) &
                     eligible(probe, node, level, n);
    for (uint32_t rest = whole != nullptr && level > 1 ? slots : 0; rest != 0;) {
      const int s = take_lowest(rest);
      if (!probe.swallows(node, s)) continue;
      *whole += probe.members(level, n * kFan + s);
      slots &= ~(1U << s);
    }
    return slots;
  };
  walk(
      tree, open, [](int /*level*/, uint32_t& slots) { return take_lowest(slots); },
      [&](uint32_t n) {
        const Leaf<T>& leaf = leaf_of<T>(tree, n);
        const uint32_t slots =
            slots_where([&](int s) { return probe.distance(leaf, s) <= probe.limit; });
        if (slots != 0) found(leaf, slots & eligible(probe, leaf, 0, n));
      });
}

// `best` is a max-heap that starts full of candidates worse than any point. Nearer boxes go first.
template <class P, class T>
void find_nearest(const P& probe, const Tree& tree, std::vector<Candidate<T>>& best) {
  std::array<std::array<Candidate<T>, kFan>, Tree::kMaxLevels + 1> bounds;
  const auto open = [&](int level, uint32_t n) {
    const Node<T>& node = node_of<T>(tree, level, n);
    for (int s = 0; s < kFan; ++s) bounds[level][s] = {probe.nearest(node, s), node.first[s]};
    return eligible(probe, node, level, n);
  };
  const auto pick = [&](int level, uint32_t& slots) {
    const auto& bound = bounds[level];
    const T worst = best.front().distance;
    slots &= slots_where([&](int s) { return bound[s].distance <= worst; });
    int next = -1;
    for (uint32_t rest = slots; rest != 0;) {
      const int s = take_lowest(rest);
      if (bound[s] < (next < 0 ? best.front() : bound[next])) next = s;
    }
    if (next >= 0) slots &= ~(1U << next);
    return next;
  };
  walk(tree, open, pick, [&](uint32_t n) {
    const Leaf<T>& leaf = leaf_of<T>(tree, n);
    const T worst = best.front().distance;
    uint32_t slots = slots_where([&](int s) { return probe.distance(leaf, s) <= worst; });
    for (slots &= eligible(probe, leaf, 0, n); slots != 0;) {
      const int s = take_lowest(slots);
      const Candidate<T> candidate{probe.distance(leaf, s), leaf.index[s]};
      if (!(candidate < best.front())) continue;
      std::pop_heap(best.begin(), best.end());
      best.back() = candidate;
      std::push_heap(best.begin(), best.end());
    }
  });
  std::sort_heap(best.begin(), best.end());
}

template <class Body>
void for_each_probe(const SearchParams& p, const Tree& tree, const Body& body) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    parallel_for(p.queries.size, kQueriesPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) body(P(p, tree, n));
    });
  });
}

}  // namespace

void count_neighbors(const CpuContext& /*context*/, const SearchParams& p, const Tree& tree,
                     int64_t* counts) {
  for_each_probe(p, tree, [&](const auto& probe) {
    int64_t count = 0;
    walk_within(probe, tree, &count,
                [&](const auto& /*leaf*/, uint32_t slots) { count += std::popcount(slots); });
    counts[probe.row] = probe.row_length(p, count);
  });
}

void sum_counts(const CpuContext& /*context*/, int64_t* counts, int64_t rows) {
  counts[rows] = 0;
  std::exclusive_scan(counts, counts + rows + 1, counts, int64_t{0});
}

void list_within(const CpuContext& /*context*/, const SearchParams& p, const Tree& tree,
                 const SearchResult& out) {
  for_each_probe(p, tree, [&](const auto& probe) {
    int64_t edge = out.row_splits[probe.row];
    const int64_t end = out.row_splits[probe.row + 1];
    walk_within(probe, tree, nullptr, [&]<class T>(const Leaf<T>& leaf, uint32_t slots) {
      for (; slots != 0 && edge < end; ++edge) {
        const int s = take_lowest(slots);
        out.index[edge] = leaf.index[s];
        static_cast<T*>(out.distance)[edge] = probe.distance(leaf, s);
      }
    });
  });
}

void list_nearest(const CpuContext& /*context*/, const SearchParams& p, const Tree& tree,
                  const SearchResult& out) {
  for_each_probe(p, tree, [&]<class P>(const P& probe) {
    using T = typename P::Scalar;
    int64_t edge = out.row_splits[probe.row];
    std::vector<Candidate<T>> best(out.row_splits[probe.row + 1] - edge);
    if (!best.empty()) find_nearest(probe, tree, best);
    for (const Candidate<T>& candidate : best) {
      out.index[edge] = candidate.index;
      static_cast<T*>(out.distance)[edge++] = candidate.distance;
    }
  });
}

}  // namespace torch_ops::neighbors
