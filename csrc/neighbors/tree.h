// A tree of bounding boxes with 32 children to a node, the same on both devices.
//
// The points are sorted by cloud and then along a Z-order curve. Each run of 32 is a leaf, each run
// of 32 leaves a node of level 1, and so on, so the tree needs no pointers: slot s of node n at
// level l covers the sorted positions from (32 n + s) 32^l on. Unlike a grid it has no cell size,
// so outliers, duplicates, uneven density and radii that vary by query cost nothing special.
#pragma once

#include "neighbors/kernels.h"

namespace torch_ops::neighbors {

constexpr int kFan = 32;
constexpr int32_t kNoIndex = std::numeric_limits<int32_t>::max();

template <class T>
struct Point {
  T at[3];
  int32_t index;
  int32_t cloud;
};

// A point whose cloud is known, which a GPU loads at once.
template <class T>
struct alignas(16) Spot {
  T at[3];
  int32_t index;
};

// Slots are the fastest axis: one for each lane of a warp or of a SIMD register.
template <class T>
struct Leaf {
  T at[3][kFan];
  int32_t index[kFan];

  void set(int slot, const Spot<T>& spot) {
    for (int a = 0; a < 3; ++a) at[a][slot] = spot.at[a];
    index[slot] = spot.index;
  }
};

// The GPU's, since it also gathers single points.
template <class T>
struct PackedLeaf {
  Spot<T> spots[kFan];

  TORCH_OPS_HD void set(int slot, const Spot<T>& spot) { spots[slot] = spot; }
};

template <class T>
struct Node {
  T low[3][kFan];
  T high[3][kFan];
  int32_t first[kFan];  // the lowest index below the slot, which settles ties without a visit
};

// The bounds of one slot while the tree is built. The default is empty.
template <class T>
struct Box {
  static constexpr T kFar = std::numeric_limits<T>::infinity();
  T low[3] = {kFar, kFar, kFar};
  T high[3] = {-kFar, -kFar, -kFar};
  int32_t first = kNoIndex;

  TORCH_OPS_HD Box joined(const Box& other) const {
    Box both;
    for (int a = 0; a < 3; ++a) {
      both.low[a] = lesser(low[a], other.low[a]);
      both.high[a] = greater(high[a], other.high[a]);
    }
    both.first = lesser(first, other.first);
    return both;
  }
};

template <class T>
Box<T> bounds_of(const Point<T>* points, int64_t count) {
  Box<T> box;
  for (int64_t i = 0; i < count; ++i) {
    for (int a = 0; a < 3; ++a) {
      box.low[a] = lesser(box.low[a], points[i].at[a]);
      box.high[a] = greater(box.high[a], points[i].at[a]);
    }
  }
  return box;
}

TORCH_OPS_HD inline int64_t nodes_at(int level, int64_t points) {
  return greater<int64_t>(1, ceil_div(points, int64_t{kFan} << (5 * level)));
}

// Fills in the tree, one level after the other: a slot's box is the join of its child's slots.
template <class T, class Leaves = Leaf<T>>
struct TreeBuilder {
  Tree tree;
  const Point<T>* sorted;
  int64_t size;

  TreeBuilder(const Context& context, const Point<T>* points, int64_t count,
              const Point<T>* queries)
      : tree{.levels = 0, .nodes = {}, .queries = queries, .plan = {}, .hits = nullptr},
        sorted(points),
        size(count) {
    tree.nodes[0] = context.scratch<Leaves>(nodes_at(0, size));
    do {
      ++tree.levels;
      tree.nodes[tree.levels] = context.scratch<Node<T>>(nodes_at(tree.levels, size));
    } while (nodes_at(tree.levels, size) > 1);
  }

  // The box of one slot of node `child` at `level`. At level 0 this also writes the leaf.
  TORCH_OPS_HD Box<T> child_box(int level, int64_t child, int slot) const {
    Box<T> box;
    if (child >= nodes_at(level, size)) return box;
    if (level > 0) {
      const Node<T>& node = static_cast<const Node<T>*>(tree.nodes[level])[child];
      for (int a = 0; a < 3; ++a) box.low[a] = node.low[a][slot], box.high[a] = node.high[a][slot];
      box.first = node.first[slot];
      return box;
    }
    if (child * kFan + slot < size) {
      const Point<T> point = sorted[child * kFan + slot];
      for (int a = 0; a < 3; ++a) box.low[a] = box.high[a] = point.at[a];
      box.first = point.index;
    }
    static_cast<Leaves*>(tree.nodes[0])[child].set(
        slot, {{box.low[0], box.low[1], box.low[2]}, box.first});
    return box;
  }

  TORCH_OPS_HD void store(int level, int64_t child, const Box<T>& box) const {
    Node<T>& node = static_cast<Node<T>*>(tree.nodes[level])[child / kFan];
    const int slot = static_cast<int>(child % kFan);
    for (int a = 0; a < 3; ++a) node.low[a][slot] = box.low[a], node.high[a][slot] = box.high[a];
    node.first[slot] = box.first;
  }
};

// Orders points by cloud, Z-order and index. It compares the floats themselves (Connor and Kumar,
// 2010): the axis on which two points differ in the most significant place decides. Quantised keys
// would all collapse into one cell as soon as a single point lies far away.
template <class T>
struct ZOrder {
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kSignPlace = 1 << 12;

  // The place value of the highest bit in which a and b differ, on a scale that starts at 0.
  TORCH_OPS_HD static int place(T a, T b) {
    constexpr int kWidth = 8 * sizeof(T);
    const auto x = bit_cast<Bits<T>>(a);
    const auto y = bit_cast<Bits<T>>(b);
#ifdef __CUDA_ARCH__
    const int highest = sizeof(T) == 4 ? 31 - __clz(x ^ y) : 63 - __clzll(x ^ y);
#else
    const int highest = 63 - __builtin_clzll((x ^ y) | 1);
#endif
    const int exponent = static_cast<int>(greater<Bits<T>>(x << 1, y << 1) >> (kMantissa + 1));
    const int finite = greater(exponent, 1) + lesser(highest, kMantissa);
    return x == y ? 0 : highest == kWidth - 1 ? kSignPlace : finite;
  }

  TORCH_OPS_HD bool operator()(const Point<T>& a, const Point<T>& b) const {
    int top = 0;
    bool before = a.index < b.index;
    for (int axis = 0; axis < 3; ++axis) {
      const int differs = place(a.at[axis], b.at[axis]);
      before = differs > top ? a.at[axis] < b.at[axis] : before;
      top = greater(top, differs);
    }
    return a.cloud != b.cloud ? a.cloud < b.cloud : before;
  }
};

// The period of an axis, or infinity if it is open or bad.
template <class T>
TORCH_OPS_HD T period_of(const void* period, int64_t at) {
  const T length = period != nullptr ? static_cast<const T*>(period)[at] : 0;
  return length > 0 ? length : Box<T>::kFar;
}

// Whether a coordinate is so large that a squared distance could overflow, or so small that its
// difference from another could underflow when squared.
template <class T>
TORCH_OPS_HD bool is_extreme(T x) {
  constexpr T kLargest = sizeof(T) == 4 ? 0x1p61 : 0x1p509;
  constexpr T kLeast = sizeof(T) == 4 ? 0x1p-39 : 0x1p-458;
  return std::fabs(x) > kLargest || (x != 0 && std::fabs(x) < kLeast);
}

// Exact. It is long, and seldom needed.
template <class T>
[[gnu::noinline]] TORCH_OPS_HD T wrapped(T x, T period) {
  x = std::remainder(x, period);
  return x == period / 2 ? -x : x;
}

// Turns row i of a position array into a Point within half a period of the origin, and checks it.
template <class T>
struct LoadPoints {
  Clouds from;
  Point<T>* out;
  int64_t* fault;
  int64_t* extreme;
  const void* period;
  int64_t period_stride;

  // `which` is kBadPoint for the points, and kBadQuery for the queries.
  TORCH_OPS_HD LoadPoints(const SearchParams& p, Fault which, Point<T>* to)
      : from(which == kBadPoint ? p.points : p.queries),
        out(to),
        fault(&p.faults[which]),
        extreme(&p.faults[kExtremeCoordinate]),
        period(p.period),
        period_stride(p.period_stride) {}

  TORCH_OPS_HD void operator()(int64_t i) const { out[i] = read(i); }

  TORCH_OPS_HD Point<T> read(int64_t i) const {
    const T* given = static_cast<const T*>(from.positions) + 3 * i;
    const T at[3] = {given[0], given[1], given[2]};
    Point<T> point{.at = {}, .index = static_cast<int32_t>(i), .cloud = 0};
    // Broken splits leave a point without a cloud, and the result is then thrown away.
    if (from.members.splits.data != nullptr)
      point.cloud = static_cast<int32_t>(greater<int64_t>(from.members.row_of(i), 0));
    for (int a = 0; a < 3; ++a) {
      T x = at[a];
      if (!std::isfinite(x)) report_fault(fault, i);
      if (const T length = period_of<T>(period, point.cloud * period_stride + a);
          length < Box<T>::kFar) {
        x = wrapped(x, length);
      }
      if (is_extreme(x)) report_fault(extreme, 0);
      if (std::isfinite(x) && x != 0) point.at[a] = x;  // -0 becomes +0, for ZOrder
    }
    return point;
  }
};

TORCH_OPS_HD inline bool searches_itself(const SearchParams& p) {
  return p.points.positions == p.queries.positions && p.points.size == p.queries.size &&
         p.points.members.splits.data == p.queries.members.splits.data;
}

}  // namespace torch_ops::neighbors
