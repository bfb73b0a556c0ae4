// Radius search.
#include <numeric>

#include "neighbors/cpu/shortlist.h"
#include "neighbors/row_lengths.h"

namespace torch_ops::neighbors {
namespace {

constexpr size_t kMostLeaves = 256;  // on a shortlist

// Calls visit(n) for the leaves within the radius. If there is a `count`, boxes that lie wholly
// within it are added to that instead, and the walk ends once it is above `most`.
template <class P, class Visit>
void walk_within(const P& probe, const Tree& tree, int64_t* count, int64_t most,
                 const Visit& visit) {
  using T = typename P::Scalar;
  if (probe.begin == probe.end || !(probe.limit >= 0)) return;
  const auto open = [&](int level, uint32_t n) {
    const Node<T>& node = node_of<T>(tree, level, n);
    uint32_t slots = slots_where([&](int s) { return probe.nearest(node, s) <= probe.limit; }) &
                     eligible(probe, node, level, n);
    for (uint32_t rest = count != nullptr && level > 1 ? slots : 0; rest != 0;) {
      const int s = take_lowest(rest);
      if (!probe.swallows(node, s)) continue;
      *count += probe.members(level, n * kFan + s);
      slots &= ~(1U << s);
    }
    return slots;
  };
  const auto pick = [&](int /*level*/, uint32_t& slots) {
    return count != nullptr && *count > most ? -1 : take_lowest(slots);
  };
  walk(tree, open, pick, visit);
}

// Calls body(probe, within) for each query. within(count, found) then calls found(leaf, slots,
// distances) for its points.
template <class Body>
void for_each_query(const SearchParams& p, const Tree& tree, const Body& body) {
  for_each_run(p, [&]<class P>(std::type_identity<P>, int64_t begin, int64_t end) {
    using T = typename P::Scalar;
    const int64_t most = p.has_radius ? p.k : p.points.size;
    Shortlist<P> shortlist(p, tree);
    const auto request = [&](Row group) {
      return typename Shortlist<P>::Request{shortlist.limit_of(group), kMostLeaves};
    };
    shortlist.run(begin, end, request, [&](const P& probe, bool is_listed) {
      body(probe, [&](int64_t* count, const auto& found) {
        const auto visit = [&](uint32_t n) {
          if (count != nullptr && *count > most) return;
          const Leaf<T>& leaf = leaf_of<T>(tree, n);
          alignas(64) T distances[kFan];
          const uint32_t slots = slots_where([&](int s) {
            distances[s] = probe.distance(leaf, s);
            return distances[s] <= probe.limit;
          });
          found(leaf, slots & eligible(probe, leaf, 0, n), distances);
        };
        is_listed ? shortlist.for_each_leaf(probe, probe.limit, visit)
                  : walk_within(probe, tree, count, most, visit);
      });
    });
  });
}

}  // namespace

void count_neighbors(const CpuContext& context, const SearchParams& p, const Tree& tree,
                     int64_t* counts) {
  // With nothing to take off, rows of the k nearest need no walk.
  if (p.radii == nullptr && p.radius < 0) {
    return dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
      for_each(context, p.queries.size, [&](int64_t n) {
        const P probe(p, tree, n);
        counts[probe.row] = probe.row_length(p, 0);
      });
    });
  }
  for_each_query(p, tree, [&](const auto& probe, const auto& within) {
    int64_t count = 0;
    within(&count, [&](const auto& /*leaf*/, uint32_t slots, const auto* /*distances*/) {
      count += std::popcount(slots);
    });
    counts[probe.row] = probe.row_length(p, count);
  });
}

void trim_counts(const CpuContext& context, const SearchParams& p, const Tree& tree,
                 int64_t* counts) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    for_each(context, p.queries.size, TrimCount<P>{p, tree, counts});
  });
}

void sum_counts(const CpuContext& /*context*/, int64_t* counts, int64_t rows) {
  counts[rows] = 0;
  std::exclusive_scan(counts, counts + rows + 1, counts, int64_t{0});
}

void even_splits(const CpuContext& context, int64_t* splits, int64_t rows, int64_t k) {
  for_each(context, rows + 1, EvenSplits{splits, k});
}

void make_room(const CpuContext& context, const RoomParams& p) {
  for_each(context, p.rows + 1, MakeRoom{p});
}

void list_within(const CpuContext& /*context*/, const SearchParams& p, const Tree& tree,
                 const SearchResult& out) {
  for_each_query(p, tree, [&](const auto& probe, const auto& within) {
    int64_t edge = out.row_splits[probe.row];
    const int64_t end = out.row_splits[probe.row + 1];
    if (edge == end) return;
    within(nullptr, [&]<class T>(const Leaf<T>& leaf, uint32_t slots, const T* distances) {
      for (; slots != 0 && edge < end; ++edge) {
        const int s = take_lowest(slots);
        out.index[edge] = leaf.index[s];
        static_cast<T*>(out.distance)[edge] = distances[s];
      }
    });
  });
}

}  // namespace torch_ops::neighbors
