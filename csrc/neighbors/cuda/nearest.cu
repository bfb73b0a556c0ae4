// k nearest neighbours, for few queries or long rows. A warp takes one query; it visits nearer
// boxes first, and skips those that cannot beat the worst candidate that it keeps.
#include "common/cuda/warp.cuh"
#include "neighbors/cuda/nearest.cuh"

namespace torch_ops::neighbors {
namespace {

constexpr int kWarps = 4;

template <class T>
__device__ Candidate<T> from_lane(Candidate<T> mine, int lane) {
  return {__shfl_sync(kAllLanes, mine.distance, lane), __shfl_sync(kAllLanes, mine.index, lane)};
}

// Whether this lane is among the active ones that hold the largest key.
__device__ bool has_largest(uint32_t key, bool active) {
  const uint32_t largest = greatest_of_lanes(active ? key : 0);
  return active && key == largest;
}

__device__ int first_lane(bool active) {
  return __ffs(__ballot_sync(kAllLanes, active)) - 1;
}

// For up to 32 kEach candidates, in order: lane i holds kEach of them, from the (kEach i)-th on.
// They fill the last places, so that the worst is always the very last.
template <class T, int kEach>
struct SortedLanes {
  int32_t* index;  // the query's row
  T* distance;
  int size;
  Candidate<T> worst;
  Candidate<T> mine[kEach];

  __device__ int place(int n) const { return kEach * lane_id() + n - (kEach * kWarp - size); }

  __device__ void start() {
    for (int n = 0; n < kEach; ++n) {
      if (place(n) < 0) mine[n].distance = -1;
    }
  }

  __device__ void insert(Candidate<T> candidate) {
    Candidate<T> before = from_lane(mine[kEach - 1], lane_id() - 1);
    bool moves = lane_id() > 0 && candidate < before;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const Candidate<T> old = mine[n], arriving = moves ? before : candidate;
      moves = candidate < old;
      if (moves) mine[n] = arriving;
      before = old;
    }
    worst = from_lane(mine[kEach - 1], kWarp - 1);
  }

  __device__ void finish() {
    for (int n = 0; n < kEach; ++n) {
      if (place(n) >= 0) index[place(n)] = mine[n].index, distance[place(n)] = mine[n].distance;
    }
  }
};

// For any number: a max-heap with 32 children to an entry, kept in the output row and sorted there.
template <class T>
struct RowHeap {
  int32_t* index;
  T* distance;
  int size;
  Candidate<T> worst;

  __device__ Candidate<T> get(int64_t at) const { return {distance[at], index[at]}; }

  __device__ void put(int64_t at, Candidate<T> candidate) {
    distance[at] = candidate.distance;
    index[at] = candidate.index;
  }

  __device__ void start() {
    for (int64_t at = lane_id(); at < size; at += kWarp) put(at, {});
    __syncwarp();
  }

  // Replaces the top. Distances are not negative, so their bits order as they do.
  __device__ void insert(Candidate<T> candidate) {
    int64_t at = 0;
    worst = candidate;
    while (at * kFan + 1 < size) {
      const int64_t child = at * kFan + 1 + lane_id();
      bool leads = child < size;
      const Candidate<T> mine = leads ? get(child) : Candidate<T>{};
      const auto words = bit_cast<Pack<uint32_t, sizeof(T) / 4>>(mine.distance);
      for (int w = sizeof(T) / 4 - 1; w >= 0; --w) leads = has_largest(words.at[w], leads);
      const int lane = first_lane(has_largest(mine.index, leads));
      const Candidate<T> largest = from_lane(mine, lane);
      if (!(candidate < largest)) break;
      if (at == 0) worst = largest;
      __syncwarp();
      if (lane_id() == 0) put(at, largest);
      at = at * kFan + 1 + lane;
    }
    __syncwarp();
    if (lane_id() == 0) put(at, candidate);
    __syncwarp();
  }

  __device__ void finish() {
    while (--size > 0) {
      const Candidate<T> last = get(size);
      __syncwarp();
      if (lane_id() == 0) put(size, worst);
      insert(last);
    }
  }
};

template <int kLevel, class P, class Best>
__device__ __forceinline__ void visit(const P& probe, const Tree& tree, uint32_t n, Best& best) {
  using T = typename P::Scalar;
  const int s = lane_id();
  bool open = probe.in_cloud(kLevel, n * kFan + s);
  Candidate<T> mine{0, 0};  // above the tree's top, only the first slot is in the cloud
  uint32_t closeness = 0;
  if constexpr (kLevel == 0) {
    const Spot<T> spot = spot_at<T>(tree, n * kFan + s);
    mine = {probe.distance(spot), spot.index};
    open &= !probe.ignores(spot);
    closeness = ~bit_cast<uint32_t>(static_cast<float>(mine.distance));
  } else if (kLevel <= tree.levels) {
    const Node<T>& node = node_of<T>(tree, kLevel, n);
    mine = {probe.nearest(node, s), node.first[s]};
    open &= !probe.ignores(node, s);
    closeness = ~probe.remoteness(node, s);
  }
  while (true) {
    open = open && mine < best.worst;
    const int lane = first_lane(has_largest(closeness, open));
    if (lane < 0) return;
    open &= s != lane;
    if constexpr (kLevel == 0) {
      best.insert(from_lane(mine, lane));
    } else {
      visit<kLevel - 1>(probe, tree, n * kFan + lane, best);
    }
  }
}

template <class P, class Best>
__global__ void __launch_bounds__(kWarps* kWarp)
    nearest_kernel(SearchParams p, Tree tree, SearchResult out) {
  using T = typename P::Scalar;
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.queries.size) return;
  const P probe(p, tree, n);
  const int64_t first = out.row_splits[probe.row];
  const auto size = static_cast<int>(out.row_splits[probe.row + 1] - first);
  Best best{out.index + first, static_cast<T*>(out.distance) + first, size};
  if (size <= tree.plan.longest_in_lane) return;
  if (has_bad_input(p)) {
    for (int64_t at = lane_id(); at < size; at += kWarp) {
      best.index[at] = poison<int32_t>();
      best.distance[at] = poison<T>();
    }
    return;
  }
  best.start();
  visit<Tree::kMaxLevels>(probe, tree, 0, best);
  best.finish();
}

}  // namespace

void list_nearest(const CudaContext& context, const SearchParams& p, const Tree& tree,
                  const SearchResult& out) {
  // Without a radius, only the rows of small clouds are shorter than k.
  Tree shared = tree;
  int& longest = shared.plan.longest_in_lane;
  if (p.k > longest && !p.has_radius) longest = 0;
  if (longest > 0) list_nearest_in_lanes(context, p, tree, out, lesser<int64_t>(p.k, longest));
  if (p.k <= longest) return;
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    using T = typename P::Scalar;
    launch(context,
           p.k <= kWarp       ? nearest_kernel<P, SortedLanes<T, 1>>
           : p.k <= 4 * kWarp ? nearest_kernel<P, SortedLanes<T, 4>>
                              : nearest_kernel<P, RowHeap<T>>,
           {ceil_div(p.queries.size, kWarps), kWarps * kWarp}, p, shared, out);
  });
}

}  // namespace torch_ops::neighbors
