// Edges that have been mapped into the filter's grid, and how a warp walks over them.
//
// The filter's cells are cut into tiles of 16. A row's edges are sorted by their key, the lower of
// their two planes of cells, so those that touch a tile are a range. A warp takes that range in
// steps of 16 edges, four from each quarter. Within a key the edges are sorted by the banks that
// their points start in, up and down by turns, so the quarters seldom meet in a bank.
#pragma once

#include "common/cuda/cp_async.cuh"
#include "continuous_conv/cuda/fused/points.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv::fused {

constexpr int kTileCells = kFusedTileCells;
constexpr int kStep = 16;
constexpr int kBins = 16;   // of the sort: keys, times up to four banks
constexpr int kWarps = 16;  // of a block that makes patches. Warp w has its rows w, w + 16, ...

// Cells are numbered along x, then y, then z, and a line along x may be padded.
struct Tiling {
  int size[3];
  int tiles;
  int axis;        // across the planes: the last of over one cell
  int last_plane;  // that can be an edge's lower one
  int key_shift;   // 1 where two planes share a key
  int keys;
  int bank_bits;
  float inverse_x, inverse_y, inverse_plane;

  Tiling(const Geometry& g, int line_multiple)
      : size{static_cast<int>(ceil_div(g.size[0], line_multiple)) * line_multiple, g.size[1],
             g.size[2]},
        tiles(static_cast<int>(ceil_div(size[0] * size[1] * size[2], kTileCells))),
        axis(size[2] > 1   ? 2
             : size[1] > 1 ? 1
                           : 0),
        last_plane(greater(g.size[axis] - 2, 0)),
        key_shift(last_plane + 1 < kBins ? 0 : 1),
        keys((last_plane >> key_shift) + 1),
        bank_bits(4 * keys <= kBins   ? 2
                  : 2 * keys <= kBins ? 1
                                      : 0),
        inverse_x(1.0F / size[0]),
        inverse_y(1.0F / size[1]),
        inverse_plane(1.0F / ((axis > 0 ? size[0] : 1) * (axis > 1 ? size[1] : 1))) {}

  __device__ static int quotient(int n, float inverse) {
    return static_cast<int>((n + 0.5F) * inverse);
  }

  __device__ Vector<int> place_of(int cell) const {
    const int line = quotient(cell, inverse_x), z = quotient(line, inverse_y);
    return {cell - line * size[0], line - z * size[1], z};
  }

  // The keys [x, y) of the edges that can touch a tile.
  __device__ int2 keys_of(int tile) const {
    return {key_of(quotient(tile * kTileCells, inverse_plane) - 1),
            key_of(quotient((tile + 1) * kTileCells - 1, inverse_plane)) + 1};
  }

  __device__ int key_of(int plane) const { return max(min(plane, last_plane), 0) >> key_shift; }
};

// The exponents of rows without a patch.
constexpr int kNoEdges = 4 * kNothing;  // or left to add_long_rows
constexpr int kBroken = -4 * kNothing;

// A row of the lists, or for the edges' gradients a piece of one.
struct alignas(16) Item {
  int32_t row;  // or -1
  int32_t begin;
  int32_t size;
  int32_t exponent;  // patch = scaled patch x 2^(channel's exponent + this - kTop)
};

// An edge's grid coordinates, then its scaled weight or its number in its item. In one part each
// has 16 bits, and the coordinates plus one are fixed-point numbers.
template <int kParts>
using Record = std::conditional_t<kParts == 1, uint2, Sample<float>>;

struct MappedEdges {
  Tiling tiling;
  int fraction_bits;
  int count;          // of items
  Item* items;        // [count], in the order of the visit
  uint32_t* starts;   // [count, keys + 1]: where each key's edges begin in the arrays below
  uint32_t* vectors;  // [edges + 1]: first_vector of the edge's point
  uint2* records;     // [edges + 1] of Record
  uint32_t none;      // the last of those, with a line of zeros and no weight

  MappedEdges(const Geometry& g, int line_multiple, int64_t count)
      : tiling(g, line_multiple),
        fraction_bits(13),
        count(static_cast<int>(count)),
        none(static_cast<uint32_t>(g.lists.entries)) {
    while ((greater(greater(g.size[0], g.size[1]), g.size[2]) + 1) << fraction_bits >= 1 << 16)
      --fraction_bits;
  }

  void lay_out(const auto& place, int parts) {
    place(items, count);
    place(starts, int64_t{count} * (tiling.keys + 1));
    place(vectors, none + int64_t{1});
    place(records, (none + int64_t{1}) * parts);
  }

  __device__ uint32_t* starts_of(int item) const {
    return starts + int64_t{item} * (tiling.keys + 1);
  }

  template <int kParts>
  __device__ Record<kParts>* record(uint32_t edge) const {
    return reinterpret_cast<Record<kParts>*>(records) + edge;
  }

  // Under this power of two, a float's last 16 bits are a fixed-point number.
  __device__ uint32_t carrier() const { return (127 + 23 - fraction_bits) << 23; }

  // What coordinates() gives at the centre of the first cell.
  template <int kParts>
  __device__ float origin() const {
    return kParts == 1 ? __uint_as_float(carrier()) + 1 : 0;
  }

  __device__ Vector<float> coordinates(const Sample<float>& record) const { return record.t; }
  __device__ Vector<float> coordinates(uint2 record) const {
    const auto carried = [&](uint32_t word, int selector) {
      return __uint_as_float(__byte_perm(word, carrier(), selector));
    };
    return {carried(record.x, 0x7610), carried(record.x, 0x7632), carried(record.y, 0x7610)};
  }

  __device__ static float weight(const Sample<float>& record) { return record.weight; }
  __device__ static float weight(uint2 record) { return __high2float(bit_cast<__half2>(record.y)); }
  __device__ static int number(const Sample<float>& record) {
    return __float_as_int(record.weight);
  }
  __device__ static int number(uint2 record) { return record.y >> 16; }
};

struct MapParams {
  Geometry geometry;
  const int32_t* order;  // as in Chunk, with -1 for no row
  int parts;
  int words;
  ScaledPoints points;
  MappedEdges out;
  unsigned long long* placed;  // counts the edges, from 0

  // For a sweep: [rows], set where a row is left to add_long_rows. With `spares_outliers` that
  // includes rows whose points would drown all others in the filter's gradient.
  bool* redone;
  bool spares_outliers;

  // For the edges' gradients, where this is positive: longer rows are cut at its multiples, and
  // item `rows + m` starts at the m-th.
  int piece;
};

void map_edges(const CudaContext&, const MapParams&);

// The next four edges of each quarter of a range, in the warp's row number `row`. An empty range
// has one empty step.
struct Step {
  uint32_t at, end;
  int quarter;  // its size
  int left;     // in the first quarter
  int row;

  __device__ static Step first(uint2 range, int row) {
    const auto quarter = static_cast<int>((range.y - range.x + 3) / 4);
    return {range.x, range.y, quarter, quarter, row};
  }

  // range_of(row) gives a row's first edge and its end.
  template <class RangeOf>
  __device__ Step next(const RangeOf& range_of) const {
    if (left > 4) return {at + 4, end, quarter, left - 4, row};
    return first(range_of(row + 1), row + 1);
  }

  __device__ uint32_t edge(const MappedEdges& m, int of_quarter, int n) const {
    const uint32_t found = at + of_quarter * quarter + n;
    return n < left && found < end ? found : m.none;
  }
};

// The edges of a warp's rows that touch a tile. Lane r holds those of its r-th row.
struct Ranges {
  uint32_t begin = 0, end = 0;

  __device__ Ranges(const MappedEdges& m, bool exists, int item, int tile) {
    const uint32_t* starts = m.starts_of(item);
    const int2 keys = m.tiling.keys_of(tile);
    load_if(exists, starts + keys.x, begin);
    load_if(exists, starts + keys.y, end);
  }

  __device__ uint2 operator()(int row) const {
    return {__shfl_sync(kAllLanes, begin, row), __shfl_sync(kAllLanes, end, row)};
  }

  // Brings their start into L2, eight lanes to a row.
  template <int kParts>
  __device__ void prefetch_edges(const MappedEdges& m) const {
    const uint2 range = (*this)(lane_id() / 8);
    const uint32_t edge = range.x + lane_id() % 8 * 8 / kParts;
    if (edge < range.y) prefetch(m.vectors + edge);
    if (edge < range.y) prefetch(m.record<kParts>(edge));
  }
};

}  // namespace torch_ops::continuous_conv::fused
