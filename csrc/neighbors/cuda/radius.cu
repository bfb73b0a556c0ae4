// Radius search. A warp takes one query, and its lanes the 32 slots of a leaf or node: loads and
// stores are coalesced, nothing diverges, and a row of any length is shared by 32 threads.
#include "common/warp.cuh"
#include "neighbors/probe.h"

namespace torch_ops {
namespace {

constexpr int kWarps = 8;

template <class T>
struct Counter {
  static constexpr bool kTakesWholeBoxes = true;
  uint32_t count = 0;  // this lane's share

  __device__ void add(bool within, T, const Leaf<T>&) { count += within; }
};

template <class T>
struct Writer {
  static constexpr bool kTakesWholeBoxes = false;
  int32_t* index;  // the query's row
  T* distance;
  uint32_t size;
  uint32_t count = 0;

  __device__ void add(bool within, T value, const Leaf<T>& leaf) {
    const unsigned lanes = __ballot_sync(kAllLanes, within);
    const uint32_t at = count + __popc(lanes & ((1U << lane_id()) - 1));
    if (within && at < size) {
      index[at] = leaf.index[lane_id()];
      distance[at] = value;
    }
    count += __popc(lanes);
  }
};

// The recursion unrolls into nested loops, so the stack lives in registers. Levels above the tree's
// top pass through their first slot.
template <int kLevel, class P, class Sink>
__device__ __forceinline__ void visit(const P& probe, const Tree& tree, uint32_t n, Sink& sink) {
  using T = typename P::Scalar;
  const int s = lane_id();
  const bool member = probe.in_cloud(kLevel, n * kFan + s);
  if constexpr (kLevel == 0) {
    const Leaf<T>& leaf = leaf_of<T>(tree, n);
    const T distance = probe.distance(leaf, s);
    sink.add(member & (distance <= probe.limit) & !probe.ignores(leaf, s), distance, leaf);
  } else {
    unsigned slots = 1;
    if (kLevel <= tree.levels) {
      const Node<T>& node = node_of<T>(tree, kLevel, n);
      bool open = member & (probe.nearest(node, s) <= probe.limit) & !probe.ignores(node, s);
      if constexpr (Sink::kTakesWholeBoxes && kLevel > 1) {
        if (open && probe.swallows(node, s)) {
          sink.count += probe.members(kLevel, n * kFan + s);
          open = false;
        }
      }
      slots = __ballot_sync(kAllLanes, open);
    }
    for (; slots != 0; slots &= slots - 1)
      visit<kLevel - 1>(probe, tree, n * kFan + __ffs(slots) - 1, sink);
  }
}

template <class P>
__global__ void __launch_bounds__(kWarps* kWarp)
    count_kernel(SearchParams p, Tree tree, int64_t* counts) {
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.queries.size) return;
  const P probe(p, tree, n);
  Counter<typename P::Scalar> counter;
  if (probe.begin < probe.end) visit<Tree::kMaxLevels>(probe, tree, 0, counter);
  const uint32_t count = cg::reduce(this_warp(), counter.count, cg::plus<uint32_t>());
  if (lane_id() == 0) counts[probe.row] = probe.row_length(p, count);
}

template <class P>
__global__ void __launch_bounds__(kWarps* kWarp)
    list_kernel(SearchParams p, Tree tree, SearchResult out) {
  using T = typename P::Scalar;
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.queries.size) return;
  const P probe(p, tree, n);
  const int64_t first = out.row_splits[probe.row];
  const auto size = static_cast<uint32_t>(out.row_splits[probe.row + 1] - first);
  Writer<T> writer{out.index + first, static_cast<T*>(out.distance) + first, size};
  if (size > 0) visit<Tree::kMaxLevels>(probe, tree, 0, writer);
}

Grid grid_for(const SearchParams& p) {
  return {ceil_div(p.queries.size, kWarps), kWarps * kWarp};
}

}  // namespace

void count_neighbors(const CudaContext& context, const SearchParams& p, const Tree& tree,
                     int64_t* counts) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    launch(context, count_kernel<P>, grid_for(p), p, tree, counts);
  });
}

void list_within(const CudaContext& context, const SearchParams& p, const Tree& tree,
                 const SearchResult& out) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    launch(context, list_kernel<P>, grid_for(p), p, tree, out);
  });
}

}  // namespace torch_ops
