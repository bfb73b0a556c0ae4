// From what count_neighbors found to a row's length, on either device.
#pragma once

#include "neighbors/probe.h"

namespace torch_ops::neighbors {

// Takes the n-th query in the tree's order.
template <class P>
struct TrimCount {
  SearchParams p;
  Tree tree;
  int64_t* counts;

  TORCH_OPS_HD void operator()(int64_t n) const {
    const P probe(p, tree, n);
    const int64_t own = p.exclude_self && has_counted_itself(probe) ? 1 : 0;
    counts[probe.row] = lesser(counts[probe.row] - own, p.k);
  }

  // A cloud covers the same positions before and after the sort.
  TORCH_OPS_HD bool has_counted_itself(const P& probe) const {
    const auto row = static_cast<uint32_t>(probe.row);
    if (row < probe.begin || row >= probe.end) return false;
    const auto point = LoadPoints<typename P::Scalar>(p, kBadPoint, nullptr).read(row);
    if (probe.ignore && probe.is_at(point.at[0], point.at[1], point.at[2])) return false;
    return !p.has_radius || probe.distance(point.at[0], point.at[1], point.at[2]) <= probe.limit;
  }
};

struct EvenSplits {
  int64_t* splits;
  int64_t k;

  TORCH_OPS_HD void operator()(int64_t row) const { splits[row] = row * k; }
};

struct MakeRoom {
  RoomParams p;

  TORCH_OPS_HD void operator()(int64_t i) const {
    const bool leaves_range =
        p.leaves_range_on_device != nullptr ? *p.leaves_range_on_device : p.leaves_range;
    for (int fault = 0; p.faults != nullptr && fault < kFaults; ++fault) {
      if (p.faults[fault] != kNoFault && (fault != kExtremeCoordinate || leaves_range))
        p.splits[i] = -1;
    }
    p.room[i] = greater<int64_t>(0, lesser(p.splits[i], p.capacity));
  }
};

}  // namespace torch_ops::neighbors
