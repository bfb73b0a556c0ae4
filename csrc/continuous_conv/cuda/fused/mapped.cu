// Maps each edge once, for all tiles and channels. A warp takes a few items, and room for their
// edges wherever it finds it. Then each half of it maps an item, four edges to a lane.

#include "continuous_conv/cuda/fused/mapped.cuh"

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
  const bool is_piece = p.piece > 0 && n >= g.lists.rows;
  const int64_t cut = (n - g.lists.rows) * p.piece;
  const int64_t i = is_piece ? g.lists.row_of(cut) : Chunk{p.order, 0, 0}[n];
  if (i < 0) return {-1, 0, 0, kNoEdges};
  Row row = p.piece > 0 ? g.lists.row(i) : g.short_row(i);
  if (p.piece > 0 && row.size() > p.piece) {
    const int64_t boundary = is_piece ? cut + p.piece : ceil_div(row.begin, p.piece) * p.piece;
    row = {is_piece ? cut : row.begin, lesser(boundary, row.end), true};
  } else if (is_piece) {
    row.end = row.begin;
  }
  return {static_cast<int32_t>(i), static_cast<int32_t>(row.begin),
          static_cast<int32_t>(row.size()), row.valid ? kNoEdges : kBroken};
}

struct MappedEdge {
  Sample<float> sample;  // its weight includes the point's factor
  uint32_t point;
  int bin;
};

// Bounds over the edges that a lane has seen.
struct Sizes {
  float sum = 0;     // of the weights, rounded up so that none is lost
  float factor = 0;  // the greatest
};

template <int kParts, bool kNumbered>
struct Mapper {
  const MapParams& p;
  const Geometry& g;
  const ScaledPoints& points;
  FilterGrid<float> grid;
  uint64_t* members;  // [kBins], in shared memory: a bit for each edge of the batch
  Item item;
  Vector<float> centre;
  int most;  // the greater size of the warp's two items

  __device__ static int member() { return threadIdx.x % kLanes; }

  // Edges `first + member + 16 round`. All loads of a kind start before any is used.
  __device__ void map(int first, MappedEdge (&edges)[kRounds], Sizes& sizes) const {
    const Tiling& tiling = p.out.tiling;
    // Lanes past the end repeat the last edge, which spares a branch.
    const auto number = [&](int r) { return first + r * kLanes + member(); };
    const auto k = [&](int r) -> uint32_t {
      return max(item.begin + min(number(r), item.size - 1), 0);
    };
    Link links[kRounds];
    AnchoredEdge fetched[kRounds];
#pragma unroll
    for (int r = 0; r < kRounds; ++r) links[r] = fetch_link(g, k(r));
#pragma unroll
    for (int r = 0; r < kRounds; ++r) fetched[r] = points.fetch(g, links[r], k(r));
    __syncwarp();
    members[member()] = 0;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (r > 0 && first + r * kLanes >= most) break;
      MappedEdge& edge = edges[r];
      const bool exists = number(r) < item.size;
      edge.point = fetched[r].point;
      edge.sample = sample_of(g, grid, anchored_edge(g, max(item.row, 0), centre, fetched[r].raw));
      if constexpr (!kNumbered) {
        if (exists) sizes.sum = __fmaf_ru(fabsf(edge.sample.weight), fetched[r].factor, sizes.sum);
        if (exists) sizes.factor = fmaxf(sizes.factor, fetched[r].factor);
        edge.sample.weight *= fetched[r].factor;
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

  __device__ void write(const MappedEdge& edge, uint32_t at, int number, float scale) const {
    const auto& [t, weight] = edge.sample;
    p.out.vectors[at] = first_vector(edge.point, p.words);
    if constexpr (kParts == 2) {
      *p.out.record<2>(at) = {t, kNumbered ? __int_as_float(number) : scale * weight};
    } else {
      // A slope depends on the side of a cell's centre, which rounding up could change.
      const auto fixed = [origin = p.out.origin<1>()](float x) {
        return __float_as_uint(kNumbered ? __fadd_rd(x, origin) : x + origin);
      };
      *p.out.record<1>(at) = {
          __byte_perm(fixed(t.x), fixed(t.y), 0x5410),
          __byte_perm(fixed(t.z), kNumbered ? number : Half(scale * weight).bits, 0x5410)};
    }
  }

  // Writes the item's edges from `room` on, and where its keys start, and returns its exponent.
  // Lane b counts for bin b. An item of several batches is mapped twice, first to count.
  __device__ int place(uint32_t room, uint32_t* starts) const {
    Sizes sizes;
    int total = 0, exponent = 0;
    uint32_t next = 0;
    for (int pass = most > kBatch ? 0 : 1; pass < 2; ++pass) {
      int first = 0;
      do {
        MappedEdge edges[kRounds];
        map(first, edges, sizes);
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
          write(edges[r], start + rank, first + number, scale);
        }
        next += count;
      } while ((first += kBatch) < most);
    }
    return exponent;
  }
};

// Brings the start of an item's indices and weights into L2.
__device__ void prefetch_item(const Geometry& g, const Item& item) {
  const auto prefetch_array = [&](const void* array, int bytes) {
    const char* first = static_cast<const char*>(array) + int64_t{item.begin} * bytes;
#pragma unroll 1
    for (int at = 0; at < min(item.size, kBatch) * bytes; at += 64) prefetch(first + at);
  };
  prefetch_array(g.lists.index.data, g.lists.index.wide ? 8 : 4);
  if (g.weights == nullptr) return;
  g.weight_order != nullptr ? prefetch_array(g.weight_order, 8) : prefetch_array(g.weights, 4);
}

template <int kParts, bool kNumbered, bool kUsual>
__global__ void __launch_bounds__(kThreads, 6)
    map_edges_kernel(const __grid_constant__ MapParams p, int warp_items) {
  __shared__ uint64_t members[kThreads / kLanes][kBins];
  Geometry g = p.geometry;
  ScaledPoints points = p.points;
  if constexpr (kUsual) assume_usual(g, points);
  if constexpr (kNumbered) g.weights = nullptr, g.window = Window::None;
  if (global_thread_id() == 0) {
    p.out.vectors[p.out.none] = first_vector(p.points.count, p.words);
    *p.out.record<kParts>(p.out.none) = {};
  }
  const int64_t top = global_thread_id() / kWarp * warp_items;
  const auto items =
      static_cast<int>(__shfl_sync(kAllLanes, lesser<int64_t>(warp_items, p.out.count - top), 0));
  if (items <= 0) return;
  Item own = lane_id() < items ? item_at(p, top + lane_id()) : Item{-1};
  prefetch_item(g, own);
  const Vector<float> centre = own.size > 0 ? row_position<float>(g, own.row) : Vector<float>{};

  const int end = scan_lanes(own.size, lane_id());
  unsigned long long room = lane_id() == kWarp - 1 && end > 0 ? atomicAdd(p.placed, end) : 0;
  room = __shfl_sync(kAllLanes, room, kWarp - 1) + end - own.size;
  // Only rows that overlap, beside broken ones, can run out of room.
  if (own.size > 0 && room + own.size > g.lists.entries) own.size = 0, own.exponent = kRedone;

  Mapper<kParts, kNumbered> mapper{p, g, points, FilterGrid<float>(g),
                                   members[threadIdx.x / kLanes]};
  for (int pair = 0; pair < items; pair += 2) {
    const int r = pair + lane_id() / kLanes;
    const auto from = [&](auto value) { return __shfl_sync(kAllLanes, value, r); };
    mapper.item = {from(own.row), from(own.begin), from(own.size)};
    mapper.most = greatest_of_lanes(mapper.item.size);
    uint32_t* starts = r < items ? p.out.starts_of(top + r) : nullptr;
    if (mapper.most == 0) {
      if (r < items && mapper.member() <= p.out.tiling.keys) starts[mapper.member()] = 0;
      continue;
    }
    mapper.centre = {from(centre.x), from(centre.y), from(centre.z)};
    const int exponent = __shfl_sync(
        kAllLanes, mapper.place(from(static_cast<uint32_t>(room)), starts), lane_id() % 2 * kLanes);
    if (lane_id() / 2 == pair / 2 && own.size > 0) own.exponent = exponent;
  }
  if (lane_id() >= items) return;
  if (!kNumbered && own.row >= 0) p.redone[own.row] = own.exponent == kRedone;
  if (own.exponent == kRedone) own.exponent = kNoEdges;
  p.out.items[top + lane_id()] = own;
}

}  // namespace

void map_edges(const CudaContext& context, const MapParams& p) {
  const auto warp_items = static_cast<int>(
      2 *
      greater<int64_t>(1, lesser<int64_t>(8, p.out.count / (128 * context.chip.multiprocessors))));
  const auto run = [&]<int kParts, bool kNumbered>() {
    launch(context,
           is_usual(p.geometry, p.points) ? map_edges_kernel<kParts, kNumbered, true>
                                          : map_edges_kernel<kParts, kNumbered, false>,
           {ceil_div(ceil_div(p.out.count, warp_items) * kWarp, kThreads), kThreads}, p,
           warp_items);
  };
  if (p.piece > 0) return p.parts == 1 ? run.operator()<1, true>() : run.operator()<2, true>();
  p.parts == 1 ? run.operator()<1, false>() : run.operator()<2, false>();
}

}  // namespace torch_ops::continuous_conv::fused
