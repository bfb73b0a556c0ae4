// One query's tests against the slots of the tree, the same on both devices.
//
// The distance to a box uses the formula and the roundings of the distance to a point. Each rounded
// operation is monotonic, so it bounds the computed distance of every point inside with no margin,
// and the search finds exactly the brute-force set.
#pragma once

#include "neighbors/tree.h"

namespace torch_ops::neighbors {

// A product that is never fused into a following sum. On the CPU, -ffp-contract=off sees to that.
template <class T>
TORCH_OPS_HD T square(T x) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 4 ? __fmul_rn(x, x) : __dmul_rn(x, x);
#else
  return x * x;
#endif
}

template <class T>
struct Candidate {
  T distance = std::numeric_limits<T>::infinity();
  int32_t index = kNoIndex;

  TORCH_OPS_HD bool operator<(const Candidate& other) const {
    return distance < other.distance || (distance == other.distance && index < other.index);
  }
};

template <class T, Metric kMetric, bool kPeriodic>
struct Probe {
  using Scalar = T;
  static constexpr bool kIsSquared = kMetric == Metric::L2;
  static constexpr bool kIsPeriodic = kPeriodic;

  T at[3];
  T period[3];
  T limit;         // the radius, squared for L2
  uint32_t begin;  // the query's cloud is the sorted positions [begin, end)
  uint32_t end;
  int32_t row;
  int32_t self;  // the point to exclude, or kNoIndex
  bool ignore;

  // The n-th query in the tree's order.
  TORCH_OPS_HD Probe(const SearchParams& p, const Tree& tree, int64_t n) {
    const Point<T> query = static_cast<const Point<T>*>(tree.queries)[n];
    for (int a = 0; a < 3; ++a) at[a] = query.at[a];
    row = query.index;
    self = p.exclude_self ? row : kNoIndex;
    ignore = p.ignore_query_point;
    const RowSplits& clouds = p.points.members;
    const Row cloud =
        clouds.splits.data != nullptr ? clouds.row(query.cloud) : Row{0, p.points.size, true};
    begin = static_cast<uint32_t>(cloud.begin);
    end = static_cast<uint32_t>(cloud.end);
    limit = static_cast<T>(p.radius);
    if (p.radii != nullptr) {
      limit = static_cast<const T*>(p.radii)[row * p.radii_stride];
      if (!(limit >= 0)) report_fault(&p.faults[kBadRadius], row * p.radii_stride);
    }
    for (int a = 0; a < 3; ++a) {
      const int64_t axis = query.cloud * p.period_stride + a;
      period[a] = period_of<T>(kPeriodic ? p.period : nullptr, axis);
      if (kPeriodic && !(static_cast<const T*>(p.period)[axis] >= 0))
        report_fault(&p.faults[kBadPeriod], axis);
      if (kPeriodic && period[a] < Box<T>::kFar && limit >= period[a] / 2)
        report_fault(&p.faults[kBadRadius], row * p.radii_stride);
    }
    if (kIsSquared) limit = square(limit);
  }

  TORCH_OPS_HD static T norm(T x, T y, T z) {
    if (kMetric == Metric::L2) return (square(x) + square(y)) + square(z);
    if (kMetric == Metric::L1) return (std::fabs(x) + std::fabs(y)) + std::fabs(z);
    return larger(larger(std::fabs(x), std::fabs(y)), std::fabs(z));
  }

  TORCH_OPS_HD T distance(T x, T y, T z) const {
    return norm(along(0, x), along(1, y), along(2, z));
  }
  TORCH_OPS_HD T distance(const Leaf<T>& leaf, int s) const {
    return distance(leaf.at[0][s], leaf.at[1][s], leaf.at[2][s]);
  }

  TORCH_OPS_HD T distance(const Spot<T>& spot) const {
    return distance(spot.at[0], spot.at[1], spot.at[2]);
  }

  // With fused products, which is quicker. It is at most loosened(distance(x, y, z)).
  TORCH_OPS_HD T rough_distance(T x, T y, T z) const {
    if (!kIsSquared) return distance(x, y, z);
    x = along(0, x), y = along(1, y), z = along(2, z);
    return std::fma(z, z, std::fma(y, y, x * x));
  }
  TORCH_OPS_HD static T loosened(T distance) {
    using Limits = std::numeric_limits<T>;
    return distance * (1 + 8 * Limits::epsilon()) + 4 * Limits::denorm_min();
  }

  // From any query in the box [low, high] to any point in the box [from, to].
  TORCH_OPS_HD T nearest(const T (&from)[3], const T (&to)[3], const T (&low)[3],
                         const T (&high)[3]) const {
    const auto gap = [&](int a) {
      const T apart = larger_or_0(from[a] - high[a], low[a] - to[a]);
      if constexpr (!kPeriodic) return apart;
      // A slot that also holds a cloud of a larger box can be wider than this period.
      return larger(smaller(apart, period[a] - larger(to[a] - low[a], high[a] - from[a])), 0);
    };
    return norm(gap(0), gap(1), gap(2));
  }
  TORCH_OPS_HD T nearest(const Node<T>& node, int s, const T (&low)[3], const T (&high)[3]) const {
    return nearest({node.low[0][s], node.low[1][s], node.low[2][s]},
                   {node.high[0][s], node.high[1][s], node.high[2][s]}, low, high);
  }
  TORCH_OPS_HD T nearest(const Node<T>& node, int s) const { return nearest(node, s, at, at); }

  TORCH_OPS_HD bool is_at(T x, T y, T z) const {
    return (x == at[0]) & (y == at[1]) & (z == at[2]);
  }

  // Whether the point is dropped, or every point of the box is for lying on the query.
  TORCH_OPS_HD bool ignores(const Leaf<T>& leaf, int s) const {
    return (ignore & is_query(leaf.at, s)) | (leaf.index[s] == self);
  }
  TORCH_OPS_HD bool ignores(const Spot<T>& spot) const {
    return (ignore & is_at(spot.at[0], spot.at[1], spot.at[2])) | (spot.index == self);
  }
  TORCH_OPS_HD bool ignores(const Node<T>& node, int s) const {
    return ignore && (is_query(node.low, s) & is_query(node.high, s));
  }

  // No point of the box is further away.
  TORCH_OPS_HD T farthest(const Node<T>& node, int s) const {
    const auto reach = [&](int a) {
      return larger(node.high[a][s] - at[a], at[a] - node.low[a][s]);
    };
    return norm(reach(0), reach(1), reach(2));
  }

  // The order in which to visit slots. Boxes overlap, and of those around the query the tightest is
  // the likeliest to hold its neighbours. It need not be exact, so a float's bits will do.
  TORCH_OPS_HD uint32_t remoteness(const Node<T>& node, int s) const {
    return bit_cast<uint32_t>(static_cast<float>(nearest(node, s) + farthest(node, s) / 16));
  }

  // Whether every point of the box is a neighbour. Counting such boxes whole makes the refusal of
  // an impossibly large result quick.
  TORCH_OPS_HD bool swallows(const Node<T>& node, int s) const {
    return farthest(node, s) <= limit && (!ignore || nearest(node, s) > 0);
  }

  // How many points of the query's cloud lie below a slot. `slot` counts through the whole level.
  TORCH_OPS_HD uint32_t members(int level, uint32_t slot) const {
    const uint64_t first = uint64_t{slot} << (5 * level);
    const uint64_t from = greater<uint64_t>(first, begin);
    const uint64_t to = lesser<uint64_t>(first + (uint64_t{1} << (5 * level)), end);
    return from < to ? static_cast<uint32_t>(to - from) : 0;
  }

  // The same test for zero, more cheaply. The cloud is not empty.
  TORCH_OPS_HD bool in_cloud(int level, uint32_t slot) const {
    return (slot >= begin >> (5 * level)) & (slot <= (end - 1) >> (5 * level));
  }

  // See count_neighbors.
  TORCH_OPS_HD int64_t row_length(const SearchParams& p, int64_t within) const {
    return p.has_radius ? within : lesser<int64_t>(p.k, end - begin - within);
  }

 private:
  TORCH_OPS_HD T along(int a, T x) const {
    const T d = x - at[a];
    return kPeriodic ? smaller(std::fabs(d), period[a] - std::fabs(d)) : d;
  }

  TORCH_OPS_HD static T larger(T a, T b) {
#ifdef __CUDA_ARCH__
    return fmax(a, b);
#else
    return greater(a, b);
#endif
  }

  // Neither is NaN. Floats that are not negative order as their bits do, and for integers Hopper
  // has this as one instruction.
  TORCH_OPS_HD static T larger_or_0(T a, T b) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4)
      return __int_as_float(__vimax_s32_relu(__float_as_int(a), __float_as_int(b)));
#endif
    return larger(larger(a, b), 0);
  }

  // a, if b is NaN.
  TORCH_OPS_HD static T smaller(T a, T b) {
#ifdef __CUDA_ARCH__
    return fmin(a, b);
#else
    return lesser(a, b);
#endif
  }

  TORCH_OPS_HD bool is_query(const T (&point)[3][kFan], int s) const {
    return is_at(point[0][s], point[1][s], point[2][s]);
  }
};

template <class T>
TORCH_OPS_HD const Leaf<T>& leaf_of(const Tree& tree, uint32_t n) {
  return static_cast<const Leaf<T>*>(tree.nodes[0])[n];
}

template <class T>
TORCH_OPS_HD const Node<T>& node_of(const Tree& tree, int level, uint32_t n) {
  return static_cast<const Node<T>*>(tree.nodes[level])[n];
}

// The point at a sorted position, on a GPU.
template <class T>
TORCH_OPS_HD Spot<T> spot_at(const Tree& tree, uint32_t position) {
  return static_cast<const Spot<T>*>(tree.nodes[0])[position];
}

// Calls body(std::type_identity<P>) with the Probe type P for a search.
template <class Body>
void dispatch_probe(const SearchParams& p, const Body& body) {
  const auto by_metric = [&]<class T, bool kPeriodic>(T, std::bool_constant<kPeriodic>) {
    if (p.metric == Metric::L1) body(std::type_identity<Probe<T, Metric::L1, kPeriodic>>{});
    if (p.metric == Metric::L2) body(std::type_identity<Probe<T, Metric::L2, kPeriodic>>{});
    if (p.metric == Metric::Linf) body(std::type_identity<Probe<T, Metric::Linf, kPeriodic>>{});
  };
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    p.period != nullptr ? by_metric(T{}, std::true_type{}) : by_metric(T{}, std::false_type{});
  });
}

}  // namespace torch_ops::neighbors
