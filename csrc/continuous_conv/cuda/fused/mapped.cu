// Maps each edge once, for all tiles and channels. A warp takes a few items, and room for their
// edges wherever it finds it. Then it maps one item at a time, two edges to a lane.

#include "continuous_conv/cuda/fused/mapped.cuh"

namespace torch_ops::continuous_conv::fused {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 2 * kWarp;
constexpr int kOutlierExponent = 12;  // above the sample of its channels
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
  Sample<float> sample;
  uint32_t point;
  int point_exponent;
  int key;   // -1 for no edge
  int rank;  // among the item's edges of that key
};

struct Mapper {
  const MapParams& p;
  FilterGrid<float> grid;
  Item item;
  Vector<float> centre;

  // Edges `first + lane` and `first + 32 + lane`. All loads of a kind start before any is used.
  __device__ void map(int first, MappedEdge (&edges)[2]) const {
    const Geometry& g = p.geometry;
    const auto number = [&](int half) { return first + half * kWarp + lane_id(); };
    Link links[2];
    RawEdge<float> raw[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      links[half] = number(half) < item.size ? fetch_link(g, item.begin + number(half)) : Link{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raw[half] = fetch_edge<float>(g, links[half]);
      edges[half].point = raw[half].column < 0  ? static_cast<uint32_t>(p.points.count)
                          : p.points.is_by_edge ? item.begin + number(half)
                                                : raw[half].column;
      edges[half].point_exponent = __ldg(p.points.point_exponents + edges[half].point);
      edges[half].key = -1;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (number(half) >= item.size) break;
      edges[half].sample = sample_of(g, grid, edge_of(g, item.row, centre, raw[half]));
      const auto plane = static_cast<int>(edges[half].sample.t[p.out.tiling.axis]);
      edges[half].key = max(min(plane, p.out.tiling.keys - 1), 0);
    }
  }

  // Lane k counts the edges of key k.
  __device__ void rank(MappedEdge (&edges)[2], int& count) const {
    for (int half = 0; half < 2; ++half)
      edges[half].rank = __shfl_sync(kAllLanes, count, edges[half].key);
#pragma unroll 1
    for (int key = 0; key < p.out.tiling.keys; ++key) {
      const unsigned early = __ballot_sync(kAllLanes, edges[0].key == key);
      const unsigned late = __ballot_sync(kAllLanes, edges[1].key == key);
      if (edges[0].key == key) edges[0].rank += rank_among(early);
      if (edges[1].key == key) edges[1].rank += __popc(early) + rank_among(late);
      if (lane_id() == key) count += __popc(early) + __popc(late);
    }
  }

  // Of the edge's weight times its point, or what becomes of its row.
  __device__ int term_exponent(const MappedEdge& edge) const {
    if (edge.key < 0) return kNoEdges;
    if (!isfinite(edge.sample.weight)) return kBroken;
    if (p.spares_outliers && edge.point_exponent > kOutlierExponent) return kRedone;
    return exponent_of(edge.sample.weight) + edge.point_exponent;
  }

  __device__ void write(const MappedEdge& edge, uint32_t at, int number, int exponent) const {
    const bool is_numbered = p.piece > 0;
    const int top = p.parts == 1 ? Format<1, 1>::kWeightTop : Format<2, 1>::kWeightTop;
    const float weight = scaled(edge.sample.weight, edge.point_exponent - exponent + top);
    p.out.vectors[at] = first_vector(edge.point, p.words);
    if (p.parts == 2) {
      reinterpret_cast<Record<2>*>(p.out.records)[at] = {
          edge.sample.t, is_numbered ? __int_as_float(number) : weight};
      return;
    }
    // A slope depends on the side of a cell's centre, which rounding up could change.
    const auto fixed = [&](float t) {
      const float origin = p.out.origin<1>();
      return __float_as_uint(is_numbered ? __fadd_rd(t, origin) : t + origin);
    };
    p.out.records[at] = {
        __byte_perm(fixed(edge.sample.t.x), fixed(edge.sample.t.y), 0x5410),
        __byte_perm(fixed(edge.sample.t.z), is_numbered ? number : Half(weight).bits, 0x5410)};
  }

  // Writes the item's edges from `room` on, and returns its exponent. Lane k is given the start of
  // key k. An item of several batches is mapped twice, first to count.
  __device__ int place(uint32_t room, uint32_t& start) const {
    int top = kNoEdges, total = 0, exponent = 0;
    for (int pass = item.size > kBatch ? 0 : 1; pass < 2; ++pass) {
      int count = 0;
      for (int first = 0; first < item.size; first += kBatch) {
        MappedEdge edges[2];
        map(first, edges);
        rank(edges, count);
        top = max(top, max(term_exponent(edges[0]), term_exponent(edges[1])));
        if (pass == 0) continue;
        if (first == 0) {
          top = greatest_of_lanes(top);
          if (top >= kRedone && p.piece == 0) return top;
          // The sum of the terms is less than 2^exponent.
          exponent = top + 1 + (32 - __clz(item.size - 1));
          total = item.size > kBatch ? total : count;
          start = room + scan_lanes(total, lane_id()) - total;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t at = __shfl_sync(kAllLanes, start, edges[half].key) + edges[half].rank;
          if (edges[half].key >= 0)
            write(edges[half], at, first + half * kWarp + lane_id(), exponent);
        }
      }
      total = count;
    }
    return exponent;
  }
};

// Brings the start of an item's indices and weights into L2.
__device__ void prefetch_item(const Geometry& g, const Item& item) {
  const auto prefetch_array = [&](const void* array, int bytes) {
    const char* first = static_cast<const char*>(array) + int64_t{item.begin} * bytes;
    for (int at = 0; at < min(item.size, kBatch) * bytes; at += 64) prefetch(first + at);
  };
  prefetch_array(g.lists.index.data, g.lists.index.wide ? 8 : 4);
  if (g.weights == nullptr) return;
  g.weight_order != nullptr ? prefetch_array(g.weight_order, 8) : prefetch_array(g.weights, 4);
}

__global__ void __launch_bounds__(kThreads, 8)
    map_edges_kernel(const __grid_constant__ MapParams p, int warp_items) {
  const Geometry& g = p.geometry;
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

  Mapper mapper{p, FilterGrid<float>(g)};
  uint32_t* starts = p.out.starts_of(top) + lane_id();
  for (int r = 0; r < items; ++r, starts += p.out.tiling.keys + 1) {
    const auto from = [&](auto value) { return __shfl_sync(kAllLanes, value, r); };
    mapper.item = {from(own.row), from(own.begin), from(own.size)};
    uint32_t start = 0;
    if (mapper.item.size > 0) {
      mapper.centre = {from(centre.x), from(centre.y), from(centre.z)};
      const int exponent = mapper.place(from(static_cast<uint32_t>(room)), start);
      if (lane_id() == r) own.exponent = exponent;
    }
    if (lane_id() <= p.out.tiling.keys) *starts = start;
  }
  if (lane_id() >= items) return;
  if (p.piece == 0 && own.row >= 0) p.redone[own.row] = own.exponent == kRedone;
  if (own.exponent == kRedone) own.exponent = kNoEdges;
  p.out.items[top + lane_id()] = own;
}

}  // namespace

void map_edges(const CudaContext& context, const MapParams& p) {
  const auto warp_items = static_cast<int>(
      greater<int64_t>(1, lesser<int64_t>(16, p.out.count / (64 * context.chip.multiprocessors))));
  launch(context, map_edges_kernel,
         {ceil_div(ceil_div(p.out.count, warp_items) * kWarp, kThreads), kThreads}, p, warp_items);
}

}  // namespace torch_ops::continuous_conv::fused
