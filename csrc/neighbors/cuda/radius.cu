// Radius search. A warp takes a group of queries, and batches of 128 candidates from their walk.
// Its lanes are candidates while it finds the hits, query by query, so a row of any length is
// shared by 32 threads. They are edges while it lists them, so the stores are coalesced.
#include <cub/device/device_scan.cuh>

#include "neighbors/cuda/group_walk.cuh"
#include "neighbors/cuda/hits.cuh"
#include "neighbors/row_lengths.h"

namespace torch_ops::neighbors {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = kWords * kWarp;
constexpr int kKept = SearchPlan::kKeptBatches;

// Finds the hits of a group. It never drops a query's own point: TrimCount and Lister do.
template <class P>
struct Finder {
  using T = typename P::Scalar;
  using Walk = GroupWalk<P, kBatch, false>;

  struct Memory {
    typename Walk::Memory walk;
    Pack<T, 4> balls[kWarp];  // a query and its limit
    Words within[kWarp];
  };

  Memory& memory;
  const P& probe;
  Walk walk;
  // Unless a period or an underflow brings others to 0, the ignored points are those at that
  // distance, which is the cheaper test.
  bool compares_coordinates;

  __device__ Finder(const SearchParams& p, const Tree& tree, Memory& memory, const P& probe,
                    bool walks)
      : memory(memory),
        probe(probe),
        walk(tree, memory.walk, probe, walks && probe.limit >= 0),
        compares_coordinates(p.ignore_query_point &&
                             (P::kIsPeriodic || p.faults[kExtremeCoordinate] != kNoFault)) {
    memory.balls[lane_id()] = {probe.at[0], probe.at[1], probe.at[2], probe.limit};
  }

  // Whole leaves are too small to be worth the second test.
  __device__ bool enters(const Node<T>& node, int s, int level) const {
    return (probe.nearest(node, s) <= probe.limit) & (level == 1 || !probe.ignores(node, s));
  }

  __device__ Hits hits_of(const Tree& tree, Batch batch) {
    Hits hits;
    Point<T> points[kWords];
    for (int w = 0; w < kWords; ++w) {
      hits.positions.at[w] = memory.walk.positions[min(w * kWarp + lane_id(), batch.size - 1)];
      points[w] = point_at<T>(tree, hits.positions.at[w]);
    }
    if (compares_coordinates) {
      compare<kWords, true>(points, batch.queries);
    } else if (batch.size > kBatch / 2) {
      compare<kWords, false>(points, batch.queries);
    } else {
      compare<kWords / 2, false>(points, batch.queries);
    }
    __syncwarp();
    hits.within = holds_this_lane(batch.queries) ? memory.within[lane_id()] : Words{};
    for (int w = 0; w < kWords; ++w)
      hits.within.at[w] &= __funnelshift_lc(~0U, 0, max(batch.size - w * kWarp, 0));
    return hits;
  }

  template <int kUsed, bool kComparesCoordinates>
  __device__ void compare(const Point<T> (&points)[kWords], unsigned queries) {
    const T least = probe.ignore ? 0 : -1;
    P other = walk.common;
    while (queries != 0) {
      const int q = take_last(queries);
      const Pack<T, 4> ball = memory.balls[q];
      for (int a = 0; a < 3; ++a) other.at[a] = ball.at[a];
      Words within{};
      for (int w = 0; w < kUsed; ++w) {
        const auto& [x, y, z] = points[w].at;
        const T distance = other.distance(x, y, z);
        const bool counts = kComparesCoordinates ? !other.is_at(x, y, z) : distance > least;
        within.at[w] = __ballot_sync(kAllLanes, (distance <= ball.at[3]) & counts);
      }
      if (lane_id() == 0) memory.within[q] = within;
    }
  }
};

__device__ int count_bits(const Words& words) {
  int count = 0;
  for (const uint32_t word : words.at) count += __popc(word);
  return count;
}

// Writes the hits of a batch to their rows.
template <class P>
struct Lister {
  using T = typename P::Scalar;
  static constexpr int kRoom = kWarp * kWarp;

  struct alignas(16) Entry {
    T at[3];
    int32_t number;  // a candidate's index; for a query, the end of its room in `edges`
  };

  struct Memory {
    Entry candidates[kBatch];
    Entry queries[kWarp];
    int64_t offsets[kWarp];  // from a place in `edges` to the one in the result
    uint16_t edges[kRoom];   // query * kBatch + candidate, row after row
  };

  Memory& memory;
  const SearchResult& out;
  const P& probe;
  int64_t edge, end;  // what is left of this lane's row

  __device__ void list(const Tree& tree, Hits hits) {
    __syncwarp();
    for (int w = 0; w < kWords; ++w) {
      const Point<T> point = point_at<T>(tree, hits.positions.at[w]);
      memory.candidates[w * kWarp + lane_id()] = {{point.at[0], point.at[1], point.at[2]},
                                                  point.index};
    }
    __syncwarp();
    if (probe.self != kNoIndex) {
#pragma unroll 4
      for (int c = 0; c < kWarp; ++c) {
        for (int w = 0; w < kWords; ++w) {
          if (memory.candidates[w * kWarp + c].number == probe.self)
            hits.within.at[w] &= ~(1U << c);
        }
      }
    }
    // All the words at once if their hits fit, and else one at a time.
    const bool fit = cg::reduce(this_warp(), count_bits(hits.within), cg::plus<int>()) <= kRoom;
    for (int round = 0; round < (fit ? 1 : kWords); ++round) {
      Words within;
      for (int w = 0; w < kWords; ++w) within.at[w] = fit || w == round ? hits.within.at[w] : 0;
      write(spell_out(within));
    }
  }

  // Fills `edges`, and returns their number.
  __device__ int spell_out(const Words& within) {
    const int count = count_bits(within), after = scan_lanes(count, lane_id());
    const auto taken = static_cast<int>(lesser<int64_t>(count, end - edge));
    int place = after - count;
    memory.queries[lane_id()] = {{probe.at[0], probe.at[1], probe.at[2]}, place + taken};
    memory.offsets[lane_id()] = edge - place;
    edge += taken;
    unsigned queries = __ballot_sync(kAllLanes, count > 0);
    if (__popc(queries) > 6) {
      // Each lane its own, backwards.
      uint16_t* to = memory.edges + after;
      for (int w = kWords - 1; w >= 0; --w) {
        for (unsigned bits = within.at[w]; bits != 0;)
          *--to = lane_id() * kBatch + w * kWarp + take_last(bits);
      }
    } else {
      while (queries != 0) {
        const int q = take_last(queries);
        int to = __shfl_sync(kAllLanes, place, q);
        for (int w = 0; w < kWords; ++w) {
          const unsigned bits = __shfl_sync(kAllLanes, within.at[w], q);
          if (holds_this_lane(bits))
            memory.edges[to + rank_among(bits)] = q * kBatch + w * kWarp + lane_id();
          to += __popc(bits);
        }
      }
    }
    __syncwarp();
    return __shfl_sync(kAllLanes, after, kWarp - 1);
  }

  __device__ void write(int count) {
    P other = probe;
    if constexpr (P::kIsPeriodic) {
      const int q = count > 0 ? memory.edges[0] / kBatch : 0;
      for (int a = 0; a < 3; ++a) other.period[a] = __shfl_sync(kAllLanes, probe.period[a], q);
    }
#pragma unroll 2
    for (int e = lane_id(); e < count; e += kWarp) {
      const unsigned pair = memory.edges[e];
      const Entry query = memory.queries[pair / kBatch], point = memory.candidates[pair % kBatch];
      const int64_t to = memory.offsets[pair / kBatch] + e;
      for (int a = 0; a < 3; ++a) other.at[a] = query.at[a];
      const T distance = other.distance(point.at[0], point.at[1], point.at[2]);
      if (e < query.number)
        out.index[to] = point.number, static_cast<T*>(out.distance)[to] = distance;
    }
    __syncwarp();
  }
};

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

template <class P>
__global__ void __launch_bounds__(kWarps* kWarp)
    count_kernel(const __grid_constant__ SearchParams p, const __grid_constant__ Tree tree,
                 int64_t* counts) {
  __shared__ typename Finder<P>::Memory memory[kWarps];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Group group(p, tree, warp);
  if (group.first >= p.queries.size) return;
  const P probe(p, tree, group.query());
  Finder<P> finder(p, tree, memory[warp], probe, group.has_query);
  const auto most = static_cast<uint32_t>(p.has_radius ? p.k : kNoIndex);
  uint32_t count = 0;
  int batches = 0;
  const auto enters = [&](const auto& node, int s, int level, uint32_t slot, bool entered) {
    entered &= finder.enters(node, s, level);
    if (level == 1) return entered;
    entered &= count <= most;
    const bool swallows = entered && probe.swallows(node, s);
    if (__any_sync(kAllLanes, swallows)) {
      // Others may enter, and their candidates must not be counted again.
      finder.walk.keep_leaves_apart();
      count += swallows ? probe.members(level, slot) : 0;
      batches = kKept + 1;
    }
    return entered && !swallows;
  };
  for (Batch batch; (batch = finder.walk.next(probe.limit, enters)).size > 0;) {
    const Hits hits = finder.hits_of(tree, batch);
    const int found = count_bits(hits.within);
    count += found;
    if (group.kept == nullptr || !__any_sync(kAllLanes, found > 0)) continue;
    if (batches < kKept) {
      group.kept->positions[batches][lane_id()] = hits.positions;
      group.kept->within[batches][lane_id()] = hits.within;
    }
    ++batches;
  }
  if (group.kept != nullptr && lane_id() == 0) group.kept->batches = batches;
  if (group.has_query) counts[probe.row] = probe.row_length(p, count);
}

template <class P>
__global__ void __launch_bounds__(kWarps* kWarp)
    list_kernel(const __grid_constant__ SearchParams p, const __grid_constant__ Tree tree,
                const __grid_constant__ SearchResult out) {
  __shared__ typename Finder<P>::Memory finding[kWarps];
  __shared__ typename Lister<P>::Memory listing[kWarps];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Group group(p, tree, warp);
  if (group.first >= p.queries.size) return;
  const int batches = group.kept != nullptr ? group.kept->batches : kKept + 1;
  const P probe(p, tree, group.query());
  Lister<P> lister{listing[warp], out, probe, out.row_splits[probe.row],
                   out.row_splits[probe.row + 1]};
  if (batches <= kKept) {
    for (int n = 0; n < batches; ++n)
      lister.list(tree, {group.kept->positions[n][lane_id()], group.kept->within[n][lane_id()]});
    return;
  }
  Finder<P> finder(p, tree, finding[warp], probe, group.has_query);
  const auto enters = [&](const auto& node, int s, int level, uint32_t /*slot*/, bool entered) {
    return entered & (level == 1 || lister.edge < lister.end) & finder.enters(node, s, level);
  };
  for (Batch batch; (batch = finder.walk.next(probe.limit, enters)).size > 0;)
    lister.list(tree, finder.hits_of(tree, batch));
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

void list_within(const CudaContext& context, const SearchParams& p, const Tree& tree,
                 const SearchResult& out) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    launch(context, list_kernel<P>, grid_of(p, tree), p, tree, out);
  });
}

}  // namespace torch_ops::neighbors
