// Maps each edge once, for all tiles and channels. A warp takes a few items, and room for their
// edges wherever it finds it. Then each half of it maps an item, four edges to a lane.

#include "continuous_conv/cuda/fused/mapped.cuh"
#include "continuous_conv/motion.h"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = kWarp / 2;
constexpr int kRounds = 4;
constexpr int kBatch = kRounds * kLanes;
static_assert(kBins == kLanes && kBatch == 64);

// A point's factor from which on it counts as an outlier, against the sample of its channels.
constexpr float kOutlier = 0x1p13F;
constexpr int kRedone = kBroken / 2;

__device__ Item item_at(const MapParams& p, int64_t n) {
  const Geometry& g = p.geometry;
  int64_t i = -1;
  Row row{0, 0, true};
  if (p.piece > 0) {
    const Piece piece(g.lists, p.order, p.piece, n);
    i = piece.row, row = piece.edges;
  } else if (i = Chunk{p.order, 0, 0}[n]; i >= 0) {
    row = g.short_row(i);
  }
  return {static_cast<int32_t>(i), row.valid ? kNoEdges : kBroken, static_cast<int32_t>(row.begin),
          static_cast<int32_t>(row.size())};
}

// What the records are for: GridWeights, the edges' gradients, MovingWeights or BasisWeights.
enum class Use { Grid, Gradients, Moving, Basis };

struct MappedEdge {
  Sample<float> sample;  // its weight includes the point's factor
  Vector<float> paces;   // so do they
  uint32_t weight_at;
  uint32_t point;
  int bin;
};

// Bounds over the edges that a lane has seen.
struct Sizes {
  float sum = 0;     // of the weights, rounded up so that none is lost
  float factor = 0;  // the greatest
};

// A warp's shared memory.
template <int kParts>
struct Staging {
  uint64_t members[2][kBins];  // a bit for each edge of an item's batch
  Record<kParts> records[2 * kBatch];
  uint32_t vectors[2 * kBatch];
};

template <int kParts, Use kUse>
struct Mapper {
  static constexpr bool kNumbered = kUse == Use::Gradients;
  static constexpr int kRecordParts = kUse == Use::Basis ? 1 : kParts;
  const MapParams& p;
  const Geometry& g;
  const ScaledPoints& points;
  FilterGrid<float> grid;
  Staging<kRecordParts>& staging;
  uint64_t* members = staging.members[lane_id() / kLanes];
  Item item, next_item;
  Link links[kRounds];  // of the next batch
  Vector<float> centre;
  int most;  // the greater size of the warp's two items

  __device__ static int member() { return threadIdx.x % kLanes; }

  // Lanes past the end repeat the last edge, which spares a branch.
  __device__ static uint32_t edge_at(const Item& of, int first, int round) {
    return max(of.begin + min(first + round * kLanes + member(), of.size - 1), 0);
  }

  __device__ void fetch_links(const Item& of, int first) {
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      links[r] = fetch_link(g, edge_at(of, first, r));
      links[r].weight_at = static_cast<uint32_t>(links[r].weight_at);
    }
  }

  // The largest magnitude in the basis of each lane's edge, where NaN is above all. A half warp
  // reads one edge's at a time, since lanes that read their own would each take a line of L1.
  __device__ float largest_in_basis(uint32_t weight_at) const {
    uint32_t bits[kLanes] = {};
    for (int first = 0; first < g.size[0]; first += kLanes) {
      const float* own = p.out.basis + min(first + member(), g.size[0] - 1);
#pragma unroll
      for (int e = 0; e < kLanes; ++e) {
        const int64_t at = __shfl_sync(kAllLanes, weight_at, e, kLanes);
        bits[e] = max(bits[e], __float_as_uint(fabsf(__ldg(own + at * g.size[0]))));
      }
    }
    // At each step a lane hands half of its edges to another.
#pragma unroll
    for (int half = kLanes / 2; half > 0; half /= 2) {
      const bool is_upper = (member() & half) != 0;
#pragma unroll
      for (int e = 0; e < kLanes / 2; ++e) {
        if (e >= half) continue;
        const uint32_t given =
            __shfl_xor_sync(kAllLanes, is_upper ? bits[e] : bits[e + half], half);
        bits[e] = max(is_upper ? bits[e + half] : bits[e], given);
      }
    }
    return __uint_as_float(bits[0]);
  }

  // Sets the sample and the paces, and returns a bound on the edge's weight in any cell.
  __device__ float locate(const RawEdge<float>& raw, MappedEdge& edge) const {
    edge.paces = {};
    if constexpr (kUse == Use::Basis) {
      const float largest = largest_in_basis(edge.weight_at);
      const float most = raw.column < 0 ? poison<float>() : largest;
      edge.sample = {{}, most > 0 ? 1.0F : 0};
      // The factor for so small a weight might overflow.
      return 0 < most && most < 0x1p-100F ? INFINITY : most;
    } else {
      const Edge<float> read = anchored_edge(g, max(item.row, 0), centre, raw);
      if constexpr (kUse != Use::Moving) {
        edge.sample = sample_of(g, grid, read);
        return fabsf(edge.sample.weight);
      } else {
        const MovedSample<float, 1> moved(g, grid, read, edge.weight_at);
        const auto pace = [&](const Dual<float, 1>& travel) {
          return moved.sample.weight * moved.window.value * derivative_of(travel);
        };
        edge.sample = {moved.sample.t, moved.sample.weight * derivative_of(moved.window)};
        edge.paces = {pace(moved.travel.x), pace(moved.travel.y), pace(moved.travel.z)};
        return fabsf(edge.sample.weight) + fabsf(edge.paces.x) + fabsf(edge.paces.y) +
               fabsf(edge.paces.z);
      }
    }
  }

  // Edges `first + member + 16 round`. All loads start before any is used, with those of the next
  // batch's links.
  __device__ void map(int first, bool is_last_pass, MappedEdge (&edges)[kRounds], Sizes& sizes) {
    const Tiling& tiling = p.out.tiling;
    const auto number = [&](int r) { return first + r * kLanes + member(); };
    AnchoredEdge fetched[kRounds];
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      fetched[r] = points.fetch(g, links[r], edge_at(item, first, r));
      edges[r].weight_at = fetched[r].raw.column < 0 ? 0 : links[r].weight_at;
      if constexpr (kUse == Use::Basis) p.out.prefetch_basis(edges[r].weight_at);
    }
    const bool goes_on = first + kBatch < most;
    fetch_links(goes_on || !is_last_pass ? Item(item) : Item(next_item),
                goes_on ? first + kBatch : 0);
    __syncwarp();
    members[member()] = 0;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (r > 0 && first + r * kLanes >= most) break;
      MappedEdge& edge = edges[r];
      const bool exists = number(r) < item.size;
      edge.point = fetched[r].point;
      const float factor = fetched[r].factor, bound = locate(fetched[r].raw, edge);
      if constexpr (!kNumbered) {
        if (exists)
          sizes.sum = __fmaf_ru(bound, kUse == Use::Basis && isinf(bound) ? 1 : factor, sizes.sum);
        if (exists) sizes.factor = fmaxf(sizes.factor, factor);
        edge.sample.weight *= factor;
        edge.paces = {factor * edge.paces.x, factor * edge.paces.y, factor * edge.paces.z};
      }
      const auto [x, y, z] = edge.sample.t;
      const int key = tiling.key_of(static_cast<int>(tiling.axis == 2   ? +z
                                                     : tiling.axis == 1 ? +y
                                                                        : +x));
      edge.bin = (4 * key | (edge.point ^ 3 * (key % 2U)) % 4) >> (2 - tiling.bank_bits);
      if (exists)
        atomicOr(reinterpret_cast<uint32_t*>(members + edge.bin) + r / 2,
                 1U << (r % 2 * kLanes + member()));
    }
    __syncwarp();
  }

  // The sum of the weights is less than 2^exponent.
  __device__ int exponent_for(Sizes sizes) const {
    if constexpr (kNumbered) return 0;
    const bool has_outlier = sizes.factor >= (p.spares_outliers ? kOutlier : Anchor::kTooLarge);
    const float sum = sum_lanes(has_outlier ? sizes.sum + INFINITY : sizes.sum, kLanes);
    return is_nan(sum)                        ? kBroken
           : sum == 0                         ? kNothing
           : sum < 0x1p-90F || sum > 0x1p100F ? kRedone
                                              : ilog2(sum) + 1;
  }

  __device__ Record<kRecordParts> record_of(const MappedEdge& edge, int number, float scale) const {
    const auto& [t, weight] = edge.sample;
    if constexpr (kUse == Use::Basis) {
      return {edge.weight_at, __float_as_uint(scale * weight)};
    } else if constexpr (kParts == 2) {
      return {t, kNumbered ? __int_as_float(number) : scale * weight};
    } else {
      // A slope depends on the side of a cell's centre, which rounding up could change.
      const auto fixed = [origin = p.out.origin<1>()](float x) {
        return __float_as_uint(kUse != Use::Grid ? __fadd_rd(x, origin) : x + origin);
      };
      return {__byte_perm(fixed(t.x), fixed(t.y), 0x5410),
              __byte_perm(fixed(t.z), kNumbered ? number : Half(scale * weight).bits, 0x5410)};
    }
  }

  // Writes the item's edges from `room` on, and where its keys start, and returns its exponent.
  // Lane b counts for bin b. An item of several batches is mapped twice, first to count.
  __device__ int place(uint32_t room, uint32_t* starts) {
    Sizes sizes;
    int total = 0, exponent = 0;
    uint32_t next = 0;
    const uint32_t both = __shfl_sync(kAllLanes, room, 0);  // the two items' room is one
    for (int pass = most > kBatch ? 0 : 1; pass < 2; ++pass) {
      int first = 0;
      do {
        MappedEdge edges[kRounds];
        map(first, pass == 1, edges, sizes);
        const int count = __popcll(members[member()]);
        if (pass == 0 || most <= kBatch) total += count;
        if (pass == 0) continue;
        if (first == 0) {
          exponent = exponent_for(sizes);
          next = room + scan_lanes(total, member()) - total;
          const Tiling& tiling = p.out.tiling;
          const int bin = member() << tiling.bank_bits;
          const uint32_t start = __shfl_sync(kAllLanes, next, bin, kLanes);
          if (starts != nullptr && member() <= tiling.keys)
            starts[member()] = exponent >= kRedone ? 0 : bin < kBins ? start : room + item.size;
        }
        const float scale =
            power_of_two(Format<kParts, 1>::kWeightTop - min(max(exponent, -101), 101));
#pragma unroll
        for (int r = 0; r < kRounds; ++r) {
          if (r > 0 && first + r * kLanes >= most) break;
          const int number = r * kLanes + member();
          const uint32_t start = __shfl_sync(kAllLanes, next, edges[r].bin, kLanes);
          if (first + number >= item.size) continue;
          const uint2 all = bit_cast<uint2>(members[edges[r].bin]);
          const uint32_t earlier = (1U << number % 32) - 1;
          const int rank =
              r < 2 ? __popc(all.x & earlier) : __popc(all.x) + __popc(all.y & earlier);
          const uint32_t at = start + rank, vector = first_vector(edges[r].point, p.words);
          const auto record = record_of(edges[r], first + number, scale);
          const auto [x, y, z] = edges[r].paces;
          if constexpr (kUse == Use::Moving) p.out.paces[at] = {scale * x, scale * y, scale * z, 0};
          if (most <= kBatch) {
            staging.vectors[at - both] = vector, staging.records[at - both] = record;
          } else {
            p.out.vectors[at] = vector, *p.out.record<kRecordParts>(at) = record;
          }
        }
        next += count;
      } while ((first += kBatch) < most);
    }
    // Scattered stores would cost L2 three times as many sectors.
    const int staged =
        most <= kBatch ? item.size + __shfl_xor_sync(kAllLanes, item.size, kLanes) : 0;
    __syncwarp();
#pragma unroll
    for (int at = lane_id(); at - lane_id() < 2 * kBatch; at += kWarp) {
      if (at < staged)
        p.out.vectors[both + at] = staging.vectors[at],
                             *p.out.record<kRecordParts>(both + at) = staging.records[at];
    }
    return exponent;
  }
};

template <int kParts, Use kUse, bool kUsual>
__global__ void __launch_bounds__(kThreads, kUse == Use::Moving ? 4 : 5)
    map_edges_kernel(const __grid_constant__ MapParams p, int warp_items) {
  using Own = Mapper<kParts, kUse>;
  constexpr bool kNumbered = Own::kNumbered;
  __shared__ Staging<Own::kRecordParts> staging[kThreads / kWarp];
  Geometry g = p.geometry;
  ScaledPoints points = p.points;
  if constexpr (kUsual) assume_usual(g, points);
  if constexpr (kNumbered) g.weights = nullptr, g.window = Window::None;
  if (global_thread_id() == 0) {
    p.out.vectors[p.out.none] = first_vector(p.points.count, p.words);
    *p.out.record<Own::kRecordParts>(p.out.none) = {};
    if constexpr (kUse == Use::Basis) p.out.record<1>(p.out.none)->x = p.out.none;
    if constexpr (kUse == Use::Moving) p.out.paces[p.out.none] = {};
  }
  const int64_t top = global_thread_id() / kWarp * warp_items;
  const auto items =
      static_cast<int>(__shfl_sync(kAllLanes, lesser<int64_t>(warp_items, p.out.count - top), 0));
  if (items <= 0) return;
  Item own = lane_id() < items ? item_at(p, top + lane_id()) : Item{-1};

  const Vector<float> centre =
      own.size > 0 && kUse != Use::Basis ? row_position<float>(g, own.row) : Vector<float>{};

  const int end = scan_lanes(own.size, lane_id());
  unsigned long long room = lane_id() == kWarp - 1 && end > 0 ? atomicAdd(p.placed, end) : 0;
  room = __shfl_sync(kAllLanes, room, kWarp - 1) + end - own.size;
  // Only rows that overlap, beside broken ones, can run out of room.
  if (own.size > 0 && room + own.size > g.lists.entries) own.size = 0, own.exponent = kRedone;

  Own mapper{p, g, points, FilterGrid<float>(g), staging[threadIdx.x / kWarp]};
  const auto item_of = [&](int pair) {
    const auto from = [&](int value) {
      return __shfl_sync(kAllLanes, value, pair + lane_id() / kLanes);
    };
    return Item{from(own.row), 0, from(own.begin), from(own.size)};
  };
  mapper.next_item = item_of(0);
  bool has_links = false;
  for (int pair = 0; pair < items; pair += 2) {
    const int r = pair + lane_id() / kLanes;
    const auto from = [&](auto value) { return __shfl_sync(kAllLanes, value, r); };
    mapper.item = mapper.next_item, mapper.next_item = item_of(pair + 2);
    mapper.most = greatest_of_lanes(mapper.item.size);
    uint32_t* starts = r < items ? p.out.starts_of(top + r) : nullptr;
    if (mapper.most == 0) {
      if (r < items && mapper.member() <= p.out.tiling.keys) starts[mapper.member()] = 0;
      has_links = false;
      continue;
    }
    if (!has_links) mapper.fetch_links(mapper.item, 0);
    has_links = true;
    mapper.centre = {from(centre.x), from(centre.y), from(centre.z)};
    const int exponent = __shfl_sync(
        kAllLanes, mapper.place(from(static_cast<uint32_t>(room)), starts), lane_id() % 2 * kLanes);
    if (lane_id() / 2 == pair / 2 && own.size > 0) own.exponent = exponent;
  }
  if (lane_id() >= items) return;
  if (!kNumbered && own.row >= 0)
    p.redone[own.row] =
        own.exponent == kRedone ||
        (own.exponent != kBroken && is_something(own.exponent + *p.filter_exponent));
  if (own.exponent == kRedone) own.exponent = kNoEdges;
  p.out.items[top + lane_id()] = own;
}

template <int kParts>
auto kernel_for(const MapParams& p) {
  const bool usual = is_usual(p.geometry, p.points);
  if (p.piece > 0)
    return usual ? map_edges_kernel<kParts, Use::Gradients, true>
                 : map_edges_kernel<kParts, Use::Gradients, false>;
  if (p.geometry.has_basis) return map_edges_kernel<kParts, Use::Basis, false>;
  if (p.geometry.motions > 0) return map_edges_kernel<kParts, Use::Moving, false>;
  return usual ? map_edges_kernel<kParts, Use::Grid, true>
               : map_edges_kernel<kParts, Use::Grid, false>;
}

}  // namespace

void map_edges(const CudaContext& context, const MapParams& p) {
  const auto warp_items = static_cast<int>(
      2 *
      greater<int64_t>(1, lesser<int64_t>(15, p.out.count / (160 * context.chip.multiprocessors))));
  launch(context, p.parts == 1 ? kernel_for<1>(p) : kernel_for<2>(p),
         {ceil_div(ceil_div(p.out.count, warp_items) * kWarp, kThreads), kThreads}, p, warp_items);
}

}  // namespace torch_ops::continuous_conv::fused
