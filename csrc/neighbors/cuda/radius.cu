// Radius search. A warp takes a group of queries, and batches of 128 candidates from their walk.
// Its lanes are candidates while it finds the hits, query by query, so a row of any length is
// shared by 32 threads. lister.cuh writes them.
#include <cub/device/device_scan.cuh>

#include "common/cuda/cp_async.cuh"
#include "neighbors/cuda/group_walk.cuh"
#include "neighbors/cuda/lister.cuh"
#include "neighbors/row_lengths.h"

namespace torch_ops::neighbors {
namespace {

constexpr int kWarps = 2;

// This warp's queries. A lane without one stands in for the first.
struct Group {
  int64_t first;
  bool has_query;
  KeptHits* kept;

  __device__ Group(const SearchParams& p, const Tree& tree, int warp) {
    const int64_t number = int64_t{blockIdx.x} * kWarps + warp;
    first = number * tree.plan.group;
    has_query = lane_id() < tree.plan.group && first + lane_id() < p.queries.size;
    kept = number < tree.plan.kept_groups ? static_cast<KeptHits*>(tree.hits) + number : nullptr;
  }

  __device__ int64_t query() const { return has_query ? first + lane_id() : first; }
};

// Finds the hits of a group. It never drops a query's own point: TrimCount and Lister do.
template <class P>
struct Finder {
  using T = typename P::Scalar;
  static constexpr int kBatch = kWords * kWarp;
  using Walk = GroupWalk<P, kBatch, false>;

  struct Memory {
    typename Walk::Memory walk;
    Pack<T, 4> balls[kWarp];  // a query and its limit
    Words within[kWarp];
  };

  Memory& memory;
  const P& probe;
  Walk walk;
  // What to ignore: nothing, the queries' own sorted positions from `first` on, or equal
  // coordinates.
  enum class Ignored { None, Own, Equal } ignored = Ignored::None;
  uint32_t first;
  int seen = 0;  // batches

  __device__ Finder(const SearchParams& p, const Tree& tree, Memory& memory, const Group& group,
                    const P& probe)
      : memory(memory),
        probe(probe),
        walk(tree, memory.walk, probe, group.has_query && probe.limit >= 0),
        first(group.first) {
    memory.balls[lane_id()] = {probe.at[0], probe.at[1], probe.at[2], probe.limit};
    if (!p.ignore_query_point) return;
    // Equal points follow each other.
    bool may_have_copies = !searches_itself(p);
    for (const int64_t n : {group.query() - 1, group.query() + 1}) {
      if (may_have_copies || n < 0 || n >= p.points.size) continue;
      const auto [at, index] = spot_at<T>(tree, n);
      may_have_copies = probe.is_at(at[0], at[1], at[2]);
    }
    ignored = __any_sync(kAllLanes, may_have_copies) ? Ignored::Equal : Ignored::Own;
  }

  // Tests for whole nodes pay only once the walk has turned out long.
  __device__ bool looks_closer(int level) const { return level > 1 && seen >= kKept; }

  __device__ bool enters(const Node<T>& node, int s, int level) const {
    bool is_near = probe.nearest(node, s) <= probe.limit;
    if (looks_closer(level)) is_near &= !probe.ignores(node, s);
    return is_near;
  }

  __device__ Hits hits_of(const Tree& tree, Batch batch, Spot<T> (&points)[kWords]) {
    ++seen;
    Hits hits;
    for (int w = 0; w < kWords; ++w) {
      hits.positions.at[w] = memory.walk.positions[min(w * kWarp + lane_id(), batch.size - 1)];
      points[w] = spot_at<T>(tree, hits.positions.at[w]);
    }
    if (ignored == Ignored::Equal) {
      compare<kWords, true>(points, batch.queries);
    } else if (batch.size > kBatch / 2) {
      compare<kWords, false>(points, batch.queries);
    } else {
      compare<kWords / 2, false>(points, batch.queries);
    }
    __syncwarp();
    if (ignored == Ignored::Own) {
      for (int w = 0; w < kWords; ++w) {
        const uint32_t q = hits.positions.at[w] - first;
        if (q < kWarp && w * kWarp + lane_id() < batch.size)
          memory.within[q].at[w] &= ~(1U << lane_id());
      }
      __syncwarp();
    }
    hits.within = holds_this_lane(batch.queries) ? memory.within[lane_id()] : Words{};
    for (int w = 0; w < kWords; ++w)
      hits.within.at[w] &= __funnelshift_lc(~0U, 0, max(batch.size - w * kWarp, 0));
    return hits;
  }

  // For all the queries from the first to the last of a set, which seldom has gaps.
  template <int kUsed, bool kIgnoresEqual>
  __device__ void compare(const Spot<T> (&points)[kWords], unsigned queries) {
    P other = walk.common;
    const int end = kWarp - __clz(queries);
#pragma unroll(kIgnoresEqual ? 1 : 4)
    for (int q = __ffs(queries) - 1; q < end; ++q) {
      const Pack<T, 4> ball = memory.balls[q];
      for (int a = 0; a < 3; ++a) other.at[a] = ball.at[a];
      Words within{};
      for (int w = 0; w < kUsed; ++w) {
        const auto& [x, y, z] = points[w].at;
        const bool counts = !kIgnoresEqual || !other.is_at(x, y, z);
        within.at[w] = __ballot_sync(kAllLanes, (other.distance(x, y, z) <= ball.at[3]) & counts);
      }
      if (lane_id() == 0) memory.within[q] = within;
    }
  }
};

// Fills a group's KeptHits.
struct Keeper {
  const Tree& tree;
  KeptHits* kept;  // null once it has given up
  KeptHits* first = kept;
  int batches = 0, count = 0;  // in `kept`

  __device__ void give_up() {
    if (kept != nullptr && lane_id() == 0) first->batches = -1;
    kept = nullptr;
  }

  __device__ void finish(int next = 0) {
    if (kept == nullptr) return;
    kept->counts[lane_id()] = count;
    if (lane_id() == 0) kept->batches = batches, kept->next = next;
  }

  __device__ void keep(const Hits& hits, int found) {
    if (kept == nullptr || !__any_sync(kAllLanes, found > 0)) return;
    if (batches == kKept) {
      auto* all = static_cast<KeptHits*>(tree.hits);
      const int spare = greatest_of_lanes(lane_id() == 0 ? atomicAdd(&all->spares_taken, 1) : 0);
      if (spare >= tree.plan.spare_hits) return give_up();
      KeptHits* next = all + tree.plan.kept_groups + spare;
      finish(static_cast<int>(next - kept));
      kept = next, batches = count = 0;
    }
    kept->positions[batches][lane_id()] = hits.positions;
    kept->within[batches][lane_id()] = hits.within;
    ++batches, count += found;
  }
};

template <class P>
__global__ void __launch_bounds__(kWarps* kWarp)
    count_kernel(const __grid_constant__ SearchParams p, const __grid_constant__ Tree tree,
                 int64_t* counts) {
  __shared__ typename Finder<P>::Memory memory[kWarps];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Group group(p, tree, warp);
  if (group.first >= p.queries.size) return;
  const P probe(p, tree, group.query());
  Finder<P> finder(p, tree, memory[warp], group, probe);
  const auto most = static_cast<uint32_t>(p.has_radius ? p.k : kNoIndex);
  uint32_t count = 0;
  Keeper keeper{tree, group.kept};
  const auto enters = [&](const auto& node, int s, int level, uint32_t slot, bool entered) {
    entered &= finder.enters(node, s, level);
    if (level > 1) entered &= count <= most;
    if (!finder.looks_closer(level)) return entered;
    const bool swallows = entered && probe.swallows(node, s);
    if (__any_sync(kAllLanes, swallows)) {
      // Others may enter, and their candidates must not be counted again.
      finder.walk.keep_leaves_apart();
      count += swallows ? probe.members(level, slot) : 0;
      keeper.give_up();
    }
    return entered && !swallows;
  };
  for (Batch batch; (batch = finder.walk.next({probe.limit}, enters)).size > 0;) {
    Spot<typename P::Scalar> points[kWords];
    const Hits hits = finder.hits_of(tree, batch, points);
    const int found = count_bits(hits.within);
    count += found;
    keeper.keep(hits, found);
  }
  keeper.finish();
  if (group.has_query) counts[probe.row] = probe.row_length(p, count);
}

template <class P>
__global__ void __launch_bounds__(kWarps* kWarp, 8)
    list_kernel(const __grid_constant__ SearchParams p, const __grid_constant__ Tree tree,
                const __grid_constant__ SearchResult out) {
  __shared__ typename Finder<P>::Memory finding[kWarps];
  __shared__ typename Lister<P>::Memory listing[kWarps];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Group group(p, tree, warp);
  if (group.first >= p.queries.size) return;
  const KeptHits* kept = group.kept;
  if (kept != nullptr) prefetch(kept->counts);
  int batches = kept != nullptr ? kept->batches : -1;
  const P probe(p, tree, group.query());
  for (int n = 0; n < batches; ++n)
    prefetch(&kept->positions[n][lane_id()]), prefetch(&kept->within[n][lane_id()]);
  Lister<P> lister{listing[warp],
                   tree,
                   out,
                   probe,
                   p.exclude_self,
                   out.row_splits[probe.row],
                   out.row_splits[probe.row + 1]};
  while ((batches = greatest_of_lanes(batches)) >= 0) {
    const int next = kept->next;
    lister.list(kept->counts[lane_id()], batches, [&](int n) {
      return Hits{kept->positions[n][lane_id()], kept->within[n][lane_id()]};
    });
    if (greatest_of_lanes(next) == 0) return;
    kept += next, batches = kept->batches;
  }
  Finder<P> finder(p, tree, finding[warp], group, probe);
  const auto enters = [&](const auto& node, int s, int level, uint32_t /*slot*/, bool entered) {
    return entered & (level == 1 || lister.edge < lister.end) & finder.enters(node, s, level);
  };
  for (Batch batch; (batch = finder.walk.next({probe.limit}, enters)).size > 0;) {
    Spot<typename P::Scalar> points[kWords];
    const Hits hits = finder.hits_of(tree, batch, points);
    const int found = count_bits(hits.within);
    const unsigned queries = __ballot_sync(kAllLanes, found > 0);
    // Dense hits also make long pieces.
    if (__popc(queries) <= 4 ||
        cg::reduce(this_warp(), found, cg::plus<int>()) >= 40 * __popc(queries)) {
      lister.list_directly(hits, points, queries);
    } else {
      lister.list(found, 1, [&](int /*n*/) { return hits; });
    }
  }
}

Grid grid_of(const SearchParams& p, const Tree& tree) {
  return {ceil_div(p.queries.size, tree.plan.group * kWarps), kWarps * kWarp};
}

}  // namespace

void count_neighbors(const CudaContext& context, const SearchParams& p, const Tree& tree,
                     int64_t* counts) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    launch(context, count_kernel<P>, grid_of(p, tree), p, tree, counts);
  });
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

void even_splits(const CudaContext& context, int64_t* splits, int64_t rows, int64_t k) {
  for_each(context, rows + 1, EvenSplits{splits, k});
}

void make_room(const CudaContext& context, const RoomParams& p) {
  for_each(context, p.rows + 1, MakeRoom{p});
}

void list_within(const CudaContext& context, const SearchParams& p, const Tree& tree,
                 const SearchResult& out) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    launch(context, list_kernel<P>, grid_of(p, tree), p, tree, out);
  });
}

}  // namespace torch_ops::neighbors
