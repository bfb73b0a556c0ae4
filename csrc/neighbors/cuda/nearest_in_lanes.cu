// k nearest neighbours, for many queries and short rows. A lane takes one query of a group, and a
// block is one warp.
//
// A lane's first candidates are the 2 k points around its query in the tree's order, which bound
// its k-th distance. Then all lanes read the candidates of the group's walk together, and each
// queues those within its bound. Inserting them one by one would keep 31 lanes waiting, so when one
// queue is full, all lanes sort theirs by a network in registers, and merge them into their best.
#include "neighbors/cuda/group_walk.cuh"
#include "neighbors/cuda/nearest.cuh"

namespace torch_ops::neighbors {
namespace {

constexpr int kBatch = 64;
constexpr int kStep = 4;  // candidates between two looks at the queues

// A candidate that is loaded, stored and compared as one.
template <class T>
struct alignas(2 * sizeof(T)) Key {
  int32_t index = kNoIndex;
  T distance = Box<T>::kFar;

  // Distances are not negative, so the bits of a float and an index order as the pair does. So do
  // they as a double, which Hopper compares at full rate beside the integer units.
  __device__ bool operator<(const Key& other) const {
    if constexpr (sizeof(T) == 8) {
      return Candidate<T>{distance, index} < Candidate<T>{other.distance, other.index};
    } else {
#if __CUDA_ARCH__ == 900
      return bit_cast<double>(*this) < bit_cast<double>(other);
#else
      return bit_cast<uint64_t>(*this) < bit_cast<uint64_t>(other);
#endif
    }
  }
};

// Batcher's odd-even merge of each two sorted runs of kRun among the first kCount keys.
template <int kCount, int kRun, int kApart = kRun, class Key>
__device__ __forceinline__ void merge_runs(Key* keys) {
  constexpr int kFirst = kApart % kRun;
#pragma unroll
  for (int a = kFirst; a + kApart < kCount; ++a) {
    const int b = a + kApart;
    if ((a - kFirst) % (2 * kApart) >= kApart || a / (2 * kRun) != b / (2 * kRun)) continue;
    const Key x = keys[a], y = keys[b];
    const bool swaps = y < x;
    keys[a] = {swaps ? y.index : x.index, swaps ? y.distance : x.distance};
    keys[b] = {swaps ? x.index : y.index, swaps ? x.distance : y.distance};
  }
  if constexpr (kApart > 1) merge_runs<kCount, kRun, kApart / 2>(keys);
}

template <int kCount, int kRun = 1, class Key>
__device__ __forceinline__ void sort_keys(Key* keys) {
  merge_runs<kCount, kRun>(keys);
  if constexpr (2 * kRun < kCount) sort_keys<kCount, 2 * kRun>(keys);
}

template <class P, int kChunk>
struct Nearest {
  using T = typename P::Scalar;
  using Walk = GroupWalk<P, kBatch, true>;
  // A key for each lane. The padding lets the lanes read along a query's row, too.
  using Keys = Key<T>[kWarp + 1];

  struct Memory {
    alignas(kStep * sizeof(T)) T at[3][kBatch];  // of the batch
    uint32_t queue[kChunk + kStep - 1][kWarp];   // sorted positions
    typename Walk::Memory walk;
  };

  Memory& memory;
  Keys* best;  // [chunks * kChunk], in order, after the rest of the shared memory
  const Tree& tree;
  const P& probe;
  int size;  // of this lane's row
  int chunks, filled = 0;
  Key<T> worst;  // no later key is wanted
  int queued = 0;
  uint32_t seed = 0, seeds = 0;  // the sorted positions that come before the walk

  // `home` is where the query would be sorted in.
  __device__ void place_seeds(uint32_t home, uint32_t wanted) {
    seeds = size > 0 ? min(wanted, probe.end - probe.begin) : 0;
    seed = min(max(home, probe.begin + seeds / 2) - seeds / 2, probe.end - seeds);
  }

  __device__ void queue_seeds(uint32_t first) {
    for (int n = 0; n < kChunk; ++n) memory.queue[n][lane_id()] = seed + first + n;
    queued = min(seeds - min(first, seeds), uint32_t{kChunk});
  }

  // A batch's end is filled with NaN, which no bound admits.
  __device__ void load(Batch batch) {
    for (int n = 0; n < kBatch / kWarp; ++n) {
      const int c = n * kWarp + lane_id();
      Spot<T> point{{poison<T>(), poison<T>(), poison<T>()}};
      if (c < batch.size) point = spot_at<T>(tree, memory.walk.positions[c]);
      for (int a = 0; a < 3; ++a) memory.at[a][c] = point.at[a];
    }
    __syncwarp();
  }

  // Reads the batch from candidate c on, until it ends or a queue is full.
  __device__ int scan(Batch batch, int c) {
    const T bound = holds_this_lane(batch.queries) ? P::loosened(worst.distance) : -1;
    const auto step = [&]<class U>(const U* values) {
      return *reinterpret_cast<const Pack<U, kStep>*>(values + c);
    };
    constexpr int kApart = sizeof(memory.queue[0]);
    const uint32_t bottom = shared_address(memory.queue);
    uint32_t top = shared_address(&memory.queue[queued][lane_id()]);
    do {
      const auto x = step(memory.at[0]), y = step(memory.at[1]), z = step(memory.at[2]);
      const auto positions = step(memory.walk.positions);
      for (int n = 0; n < kStep; ++n) {
        const uint32_t position = positions.at[n];
        if ((probe.rough_distance(x.at[n], y.at[n], z.at[n]) <= bound) &
            (position - seed >= seeds)) {
          *static_cast<uint32_t*>(__cvta_shared_to_generic(top)) = position;
          top += kApart;
        }
      }
      c += kStep;
    } while (!__any_sync(kAllLanes, top >= bottom + kChunk * kApart) && c < batch.size);
    queued = (top - bottom) / kApart;
    return c;
  }

  template <bool kDrops>
  __device__ __forceinline__ void take_queue(Key<T>* keys) {
    const int left = max(queued - kChunk, 0);
#pragma unroll
    for (int n = 0; n < kChunk; ++n) {
      const Spot<T> point = spot_at<T>(tree, n < queued ? memory.queue[left + n][lane_id()] : 0);
      const bool counts = (n < queued) & !(kDrops && probe.ignores(point));
      keys[n] = {counts ? point.index : kNoIndex, counts ? probe.distance(point) : Box<T>::kFar};
    }
    queued = left;
  }

  // Takes up to kChunk keys off each queue. They sink through the best, from the last chunk down,
  // and each chunk leaves the later half of a merge behind.
  __device__ void merge_queue(bool drops) {
    Key<T> keys[2 * kChunk];
    const auto load_chunk = [&](int chunk) {
      for (int n = 0; n < kChunk; ++n) keys[kChunk + n] = best[chunk * kChunk + n][lane_id()];
    };
    drops ? take_queue<true>(keys) : take_queue<false>(keys);
    sort_keys<kChunk>(keys);
    if (filled < chunks) {
      ++filled;
    } else {
      load_chunk(chunks - 1);
      merge_runs<2 * kChunk, kChunk>(keys);
    }
    for (int chunk = filled - 1; chunk > 0; --chunk) {
      load_chunk(chunk - 1);
      merge_runs<2 * kChunk, kChunk>(keys);
      for (int n = 0; n < kChunk; ++n) best[chunk * kChunk + n][lane_id()] = keys[kChunk + n];
    }
    for (int n = 0; n < kChunk; ++n) best[n][lane_id()] = keys[n];
    const Key<T> last = best[max(min(size, filled * kChunk) - 1, 0)][lane_id()];
    const bool tightens = (size <= filled * kChunk) & (last < worst);
    worst = {tightens ? last.index : worst.index, tightens ? last.distance : worst.distance};
  }

  __device__ void search(bool drops, uint32_t wanted_seeds) {
    Walk walk(tree, memory.walk, probe, size > 0 && seeds < probe.end - probe.begin);
    const auto enters = [&](const Node<T>& node, int s, int level, uint32_t /*slot*/,
                            bool entered) {
      entered &= Key<T>{node.first[s], probe.nearest(node, s)} < worst;
      if (level > 1) entered &= !probe.ignores(node, s);
      return entered;
    };
    Batch batch{0, 0};
    int c = 0;
    for (uint32_t seeded = 0;; merge_queue(drops)) {
      if (seeded < wanted_seeds) {
        queue_seeds(seeded);
        seeded += kChunk;
        continue;
      }
      while (!__any_sync(kAllLanes, queued >= kChunk)) {
        if (c >= batch.size) {
          batch = walk.next({worst.distance, worst.index}, enters), c = 0;
          if (batch.size == 0) break;
          load(batch);
        }
        c = scan(batch, c);
      }
      if (!__any_sync(kAllLanes, queued > 0)) return;
    }
  }

  // kChunk lanes to a row.
  __device__ void write(const SearchResult& out, int64_t first, bool is_bad) const {
    __syncwarp();
    for (int q = lane_id() / kChunk; q < kWarp; q += kWarp / kChunk) {
      const int64_t to = __shfl_sync(kAllLanes, first, q);
      const int length = __shfl_sync(kAllLanes, size, q);
      for (int n = lane_id() % kChunk; n < length; n += kChunk) {
        const Key<T> key = is_bad ? Key<T>{poison<int32_t>(), poison<T>()} : best[n][q];
        out.index[to + n] = key.index;
        static_cast<T*>(out.distance)[to + n] = key.distance;
      }
    }
  }
};

// The first sorted position of the query's cloud that does not come before it.
template <class P>
__device__ uint32_t home_of(const P& probe, const Tree& tree) {
  using T = typename P::Scalar;
  const Point<T> query{{probe.at[0], probe.at[1], probe.at[2]}, -1, 0};
  return probe.begin + partition_point(probe.end - probe.begin, [&](uint32_t n) {
           const auto [at, index] = spot_at<T>(tree, probe.begin + n);
           return ZOrder<T>{}({{at[0], at[1], at[2]}, index, 0}, query);
         });
}

// A launch takes the groups whose longest row is in this range.
struct Tier {
  int above, longest;
};

template <class P, int kChunk>
__global__ void __launch_bounds__(kWarp)
    nearest_in_lanes_kernel(const __grid_constant__ SearchParams p,
                            const __grid_constant__ Tree tree,
                            const __grid_constant__ SearchResult out, Tier tier) {
  using T = typename P::Scalar;
  using N = Nearest<P, kChunk>;
  auto& memory = dynamic_shared<typename N::Memory>();

  const int64_t first = int64_t{blockIdx.x} * tree.plan.group;
  const bool has_query = lane_id() < tree.plan.group && first + lane_id() < p.queries.size;
  const int64_t n = has_query ? first + lane_id() : first;
  const P probe(p, tree, n);
  const int64_t edge = out.row_splits[probe.row], length = out.row_splits[probe.row + 1] - edge;
  const int size = has_query && length <= tree.plan.longest_in_lane ? static_cast<int>(length) : 0;
  const int most = greatest_of_lanes(size);
  if (most <= tier.above || most > tier.longest) return;

  N nearest{memory, reinterpret_cast<typename N::Keys*>(&memory + 1),
            tree,   probe,
            size,   (most + kChunk - 1) / kChunk};
  const bool is_bad = __any_sync(kAllLanes, has_bad_input(p));  // the vote proves it uniform
  if (!is_bad) {
    if (p.has_radius) nearest.worst.distance = fabs(probe.limit);  // not -0
    nearest.place_seeds(searches_itself(p) ? n : home_of(probe, tree),
                        max((2 * most + kChunk - 1) / kChunk * kChunk, 8));
    nearest.search(p.ignore_query_point || p.exclude_self, greatest_of_lanes(nearest.seeds));
  }
  nearest.write(out, edge, is_bad);
}

template <class P, int kChunk>
void run(const CudaContext& context, const SearchParams& p, const Tree& tree,
         const SearchResult& out, Tier tier) {
  using N = Nearest<P, kChunk>;
  const size_t bytes = sizeof(typename N::Memory) +
                       ceil_div(tier.longest, kChunk) * kChunk * sizeof(typename N::Keys);
  launch(context, nearest_in_lanes_kernel<P, kChunk>,
         {ceil_div(p.queries.size, tree.plan.group), kWarp, bytes}, p, tree, out, tier);
}

}  // namespace

void list_nearest_in_lanes(const CudaContext& context, const SearchParams& p, const Tree& tree,
                           const SearchResult& out, int longest) {
  dispatch_probe(p, [&]<class P>(std::type_identity<P>) {
    // Within a radius, most rows may be much shorter than the longest, and need less shared memory.
    const int lower = p.has_radius && longest > 64 ? 48 : longest;
    (lower <= 24 ? run<P, 8> : run<P, 16>)(context, p, tree, out, {0, lower});
    if (lower < longest) run<P, 16>(context, p, tree, out, {lower, longest});
  });
}

}  // namespace torch_ops::neighbors
