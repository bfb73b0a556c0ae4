// Queries come in Z-order, so a few in a row need nearly the same leaves. Such a group walks the
// tree once, and each of its queries then tests only the boxes on the group's shortlist.
#pragma once

#include <algorithm>
#include <vector>

#include "common/cpu/parallel.h"
#include "neighbors/cpu/walk.h"

namespace torch_ops::neighbors {

template <class P>
class Shortlist {
 public:
  using T = typename P::Scalar;

  // What a group asks for: all leaves within reach, unless there are more than `most`.
  struct Request {
    T reach;
    size_t most;
  };

  Shortlist(const SearchParams& p, const Tree& tree) : p_(p), tree_(tree) {}

  // Calls search(probe, is_listed) for the queries [begin, end). request(group) is given the
  // positions of some of them, and answers with a negative reach to leave them unlisted.
  template <class Ask, class Search>
  void run(int64_t begin, int64_t end, const Ask& request, const Search& search) {
    while (begin < end) {
      Row group{begin, begin + 1, true};
      while (group.size() < kGroup && group.end < end &&
             query(group.end).cloud == query(begin).cloud)
        ++group.end;
      // Among duplicates a query's own walk passes over whole boxes, which a shortlist cannot.
      const Box<T> box = bounds_of(&query(begin), group.size());
      const bool may_list = !std::ranges::equal(box.low, box.high);
      // A run of the curve can hold a long jump, which one of its halves then lacks.
      bool is_listed = false;
      for (Row part = group; may_list && !is_listed && part.size() >= kLeastGroup;
           part = part.part(0, 2)) {
        is_listed = fill(part, request(part));
        if (is_listed) group = part;
      }
      for (; begin < group.end; ++begin) search(P(p_, tree_, begin), is_listed);
    }
  }

  const Point<T>& query(int64_t n) const { return static_cast<const Point<T>*>(tree_.queries)[n]; }
  T reach() const { return reach_; }

  // The largest radius of a group, as a Probe's limit.
  T limit_of(Row group) const {
    T limit = P(p_, tree_, group.begin).limit;
    for (int64_t n = group.begin + 1; p_.radii_stride != 0 && n < group.end; ++n)
      limit = greater(limit, P(p_, tree_, n).limit);
    return limit;
  }

  // Calls visit(n) for the leaves within `bound` of a listed query, in the tree's order.
  template <class Visit>
  void for_each_leaf(const P& probe, T bound, const Visit& visit) const {
    for (size_t first = 0; first < leaves_.size(); first += kFan) {
      const Node<T>& boxes = boxes_[first / kFan];
      uint32_t slots = slots_where([&](int s) { return probe.nearest(boxes, s) <= bound; });
      slots &= ~0U >> (kFan - lesser<size_t>(leaves_.size() - first, kFan));
      while (slots != 0) visit(leaves_[first + take_lowest(slots)]);
    }
  }

 private:
  static constexpr int kGroup = 16;
  static constexpr int kLeastGroup = 4;

  bool fill(Row group, Request request) {
    const P probe(p_, tree_, group.begin);
    if (probe.begin == probe.end || !(request.reach >= 0)) return false;
    const Box<T> box = bounds_of(&query(group.begin), group.size());
    reach_ = request.reach;
    leaves_.clear();
    bool fits = true;
    const auto open = [&](int level, uint32_t n) {
      const Node<T>& node = node_of<T>(tree_, level, n);
      return slots_in_cloud(probe, level, n) & slots_where([&](int s) {
               return probe.nearest(node, s, box.low, box.high) <= request.reach;
             });
    };
    const auto pick = [&](int /*level*/, uint32_t& slots) {
      return fits ? take_lowest(slots) : -1;
    };
    walk(tree_, open, pick, [&](uint32_t n) {
      const size_t size = leaves_.size();
      fits = size < request.most;
      if (!fits) return;
      if (boxes_.size() * kFan == size) boxes_.emplace_back();
      const Node<T>& from = node_of<T>(tree_, 1, n / kFan);
      for (int a = 0; a < 3; ++a) {
        boxes_[size / kFan].low[a][size % kFan] = from.low[a][n % kFan];
        boxes_[size / kFan].high[a][size % kFan] = from.high[a][n % kFan];
      }
      leaves_.push_back(n);
    });
    return fits;
  }

  const SearchParams& p_;
  const Tree& tree_;
  T reach_ = 0;
  std::vector<Node<T>> boxes_;  // of the leaves, side by side as in a node
  std::vector<uint32_t> leaves_;
};

// Calls body(type_identity<P>, begin, end) on the threads, for runs of the queries.
template <class Body>
void for_each_run(const SearchParams& p, const Body& body) {
  const int64_t least =
      ceil_div(1 << 15, p.points.size + 32);  // fewer pairs are not worth a thread
  const int64_t grain =
      std::clamp<int64_t>(p.queries.size / (int64_t{4} * thread_count()), least, 1024);
  dispatch_probe(p, [&](auto probe) {
    parallel_for(p.queries.size, grain,
                 [&](int64_t begin, int64_t end) { body(probe, begin, end); });
  });
}

}  // namespace torch_ops::neighbors
