// Radius search. A warp takes a group of up to 32 queries that are close in space, and walks the
// tree once for all of them. Its lanes change roles:
//   at a node they are slots, tested against the box around the group;
//   at each slot that passes they are queries, which decide whether to enter;
//   at a leaf they are points, tested against each query that entered, so that stores are coalesced
//   and a row of any length is shared by 32 threads.
#include <algorithm>
#include <bit>
#include <cub/device/device_scan.cuh>

#include "common/cuda/warp.cuh"
#include "neighbors/row_lengths.h"

namespace torch_ops::neighbors {
namespace {

constexpr int kWarps = 4;

// Where a query's next edges go.
struct alignas(16) Cursor {
  int64_t edge;
  uint32_t room;
  unsigned slots;  // those of the present leaf that the query may take
};

template <class P, bool kLists>
struct Walk {
  using T = typename P::Scalar;
  using Ball = Pack<T, 4>;  // a query and its limit

  const Tree& tree;
  const SearchResult& out;
  Ball* balls;  // [32], in shared memory, like the cursors
  Cursor* cursors;
  P probe;  // this lane's query
  Cursor cursor;
  uint32_t count = 0;
  T low[3], high[3], limit;  // of the group
  uint32_t begin, end;

  __device__ void start(bool active) {
    const auto warp = this_warp();
    constexpr T kFar = Box<T>::kFar;
    for (int a = 0; a < 3; ++a) {
      low[a] = cg::reduce(warp, active ? probe.at[a] : kFar, cg::less<T>());
      high[a] = cg::reduce(warp, active ? probe.at[a] : -kFar, cg::greater<T>());
    }
    limit = cg::reduce(warp, active && probe.limit >= 0 ? probe.limit : T(-1), cg::greater<T>());
    begin = cg::reduce(warp, active ? probe.begin : ~0U, cg::less<uint32_t>());
    end = cg::reduce(warp, active ? probe.end : 0U, cg::greater<uint32_t>());
    balls[lane_id()] = {probe.at[0], probe.at[1], probe.at[2], probe.limit};
    __syncwarp();
    if (begin < end) visit<Tree::kMaxLevels>(0, active);
  }

  __device__ void visit_leaf(uint32_t n, bool entered) {
    const Leaf<T>& leaf = leaf_of<T>(tree, n);
    const T x = leaf.at[0][lane_id()], y = leaf.at[1][lane_id()], z = leaf.at[2][lane_id()];
    const int32_t index = kLists ? leaf.index[lane_id()] : 0;
    const auto before = [&](uint32_t place) {
      return __funnelshift_lc(~0U, 0, place - min(place, n * kFan));
    };
    cursor.slots = before(probe.end) & ~before(probe.begin);
    if constexpr (kLists) {
      if (probe.self != kNoIndex) {
#pragma unroll 1
        for (int s = 0; s < kFan; ++s)
          cursor.slots &= ~(unsigned{leaf.index[s] == probe.self} << s);
      }
      __syncwarp();
      cursors[lane_id()] = cursor;
      __syncwarp();
    }
    unsigned own = 0;
    for (unsigned queries = __ballot_sync(kAllLanes, entered); queries != 0;) {
      const int q = 31 - __clz(queries);
      queries ^= 1U << q;
      const Ball ball = balls[q];
      P other = probe;
      for (int a = 0; a < 3; ++a) other.at[a] = ball.at[a];
      const T distance = other.distance(x, y, z);
      const bool ignored = probe.ignore & (x == ball.at[0]) & (y == ball.at[1]) & (z == ball.at[2]);
      const unsigned within = __ballot_sync(kAllLanes, (distance <= ball.at[3]) & !ignored);
      own = lane_id() == q ? within : own;
      if (kLists && within != 0) {
        const Cursor to = cursors[q];
        const uint32_t at = __popc(within & to.slots & ((1U << lane_id()) - 1));
        if ((within & to.slots & 1U << lane_id()) != 0 && at < to.room) {
          out.index[to.edge + at] = index;
          static_cast<T*>(out.distance)[to.edge + at] = distance;
        }
      }
    }
    const uint32_t found = __popc(own & cursor.slots);
    count += found;
    cursor.edge += found;
    cursor.room -= min(found, cursor.room);
  }

  // The recursion unrolls into nested loops, so the stack lives in registers. Levels above the
  // tree's top pass through their first slot.
  template <int kLevel>
  __device__ __forceinline__ void visit(uint32_t n, bool entered) {
    if constexpr (kLevel == 0) {
      visit_leaf(n, entered);
    } else {
      const bool exists = kLevel <= tree.levels;
      const Node<T>& node = node_of<T>(tree, min(kLevel, tree.levels), n);
      unsigned slots = 1;
      if (exists) {
        const uint32_t slot = n * kFan + lane_id();
        slots = __ballot_sync(kAllLanes, slot >= begin >> (5 * kLevel) &&
                                             slot <= (end - 1) >> (5 * kLevel) &&
                                             probe.nearest(node, lane_id(), low, high) <= limit);
      }
      for (; slots != 0; slots &= slots - 1) {
        const int s = __ffs(slots) - 1;
        bool enters = entered;
        if (exists) {
          enters &= probe.in_cloud(kLevel, n * kFan + s) & (probe.nearest(node, s) <= probe.limit);
          // Whole leaves are too small to be worth a test.
          if constexpr (kLevel > 1) {
            enters &= !probe.ignores(node, s);
            if (!kLists && enters && probe.swallows(node, s)) {
              count += probe.members(kLevel, n * kFan + s);
              enters = false;
            }
          }
        }
        if (__any_sync(kAllLanes, enters)) visit<kLevel - 1>(n * kFan + s, enters);
      }
    }
  }
};

// Counts into `counts`, or lists into `out`.
template <class P, bool kLists>
__global__ void __launch_bounds__(kWarps* kWarp)
    radius_kernel(const __grid_constant__ SearchParams p, const __grid_constant__ Tree tree,
                  const __grid_constant__ SearchResult out, int64_t* counts, int group) {
  using W = Walk<P, kLists>;
  __shared__ typename W::Ball balls[kWarps][kWarp];
  __shared__ Cursor cursors[kWarps][kWarp];
  const int64_t first = global_thread_id() / kWarp * group;
  if (first >= p.queries.size) return;
  const bool has_query = lane_id() < group && first + lane_id() < p.queries.size;
  const int warp = threadIdx.x / kWarp;
  W walk{tree, out, balls[warp], cursors[warp], P(p, tree, has_query ? first + lane_id() : first)};
  const P& probe = walk.probe;
  if constexpr (kLists) {
    walk.cursor.edge = out.row_splits[probe.row];
    walk.cursor.room = static_cast<uint32_t>(out.row_splits[probe.row + 1] - walk.cursor.edge);
  }
  walk.start(has_query && probe.begin < probe.end && (!kLists || walk.cursor.room > 0));
  if (!kLists && has_query) counts[probe.row] = probe.row_length(p, walk.count);
}

template <bool kLists>
void run(const CudaContext& context, const SearchParams& p, const Tree& tree,
         const SearchResult& out, int64_t* counts) {
  // Groups are as large as still leaves each multiprocessor 32 warps. Their queries need one
  // period.
  const int64_t most = tree.queries_are_sorted && p.period_stride == 0
                           ? p.queries.size / (32 * context.chip.multiprocessors)
                           : 1;
  const auto group =
      static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, kWarp)));
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    launch(context, radius_kernel<P, kLists>,
           {ceil_div(p.queries.size, group * kWarps), kWarps * kWarp}, p, tree, out, counts, group);
  });
}

}  // namespace

void count_neighbors(const CudaContext& context, const SearchParams& p, const Tree& tree,
                     int64_t* counts) {
  run<false>(context, p, tree, {}, counts);
}

void trim_counts(const CudaContext& context, const SearchParams& p, const Tree& tree,
                 int64_t* counts) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    for_each(context, p.queries.size, TrimCount<P>{p, tree, counts});
  });
}

void sum_counts(const CudaContext& context, int64_t* counts, int64_t rows) {
  // Unsigned, since the last entry holds anything, and may wrap on its way to nowhere.
  auto* values = reinterpret_cast<uint64_t*>(counts);
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, values, static_cast<uint32_t>(rows + 1),
                                         context.stream);
  });
}

void list_within(const CudaContext& context, const SearchParams& p, const Tree& tree,
                 const SearchResult& out) {
  run<true>(context, p, tree, out, nullptr);
}

}  // namespace torch_ops::neighbors
