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
constexpr int kBins = 16;            // of the sort: keys, times up to four banks
constexpr float kWhole = 0x1.8p23F;  // near which floats are integers

// Cells are numbered along x, then y, then z, and a line along x may be padded.
struct Tiling {
  int size[3];
  int tiles;
  int axis;        // across the planes: the last of over one cell
  int last_plane;  // that can be an edge's lower one
  int key_shift;   // 1 where two planes share a key
  int keys;
  int bank_bits;
  float length_x, length_y;
  float inverse_x, inverse_y, inverse_plane;

  Tiling(const Geometry& g, int line_multiple)
      : size{static_cast<int>(ceil_div(g.size[0], line_multiple)) * line_multiple, g.size[1],
             g.size[2]},
        tiles(static_cast<int>(ceil_div(size[0] * size[1] * size[2], kTileCells))),
        axis(size[2] > 1   ? 2
             : size[1] > 1 ? 1
                           : 0),
        last_plane(g.has_basis ? 0 : greater(g.size[axis] - 2, 0)),
        key_shift(last_plane + 1 < kBins ? 0 : 1),
        keys((last_plane >> key_shift) + 1),
        bank_bits(4 * keys <= kBins   ? 2
                  : 2 * keys <= kBins ? 1
                                      : 0),
        length_x(size[0]),
        length_y(size[1]),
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

  // The same in floats, without the slow conversions.
  __device__ Vector<float> centre_of(float cell, float origin) const {
    const auto quotient = [](float n, float inverse) {
      return __fmaf_rd(n + 0.5F, inverse, kWhole) - kWhole;
    };
    const float line = quotient(cell, inverse_x), z = quotient(line, inverse_y);
    return {origin + (cell - line * length_x), origin + (line - z * length_y), origin + z};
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
  int32_t row;       // or -1
  int32_t exponent;  // patch = scaled patch x 2^(channel's exponent + this - kTop)
  int32_t begin;
  int32_t size;
};

// An edge's grid coordinates, then its scaled weight or its number in its item. In one part each
// has 16 bits, and the coordinates plus one are fixed-point numbers.
template <int kParts>
using Record = std::conditional_t<kParts == 1, uint2, Sample<float>>;

struct MappedEdges {
  Tiling tiling;
  uint32_t carrier;   // a power of two, above which a float's last 16 bits are a fixed-point number
  int count;          // of items
  Item* items;        // [count], in the order of the visit
  uint32_t* starts;   // [count, keys + 1]: where each key's edges begin in the arrays below
  uint32_t* vectors;  // [edges + 1]: first_vector of the edge's point
  uint2* records;     // [edges + 1] of Record
  float4* paces = nullptr;  // likewise, for MovingWeights
  const float* basis;
  uint32_t none;  // the last of those, with a line of zeros and no weight

  MappedEdges(const Geometry& g, int line_multiple, int64_t count)
      : tiling(g, line_multiple),

        count(static_cast<int>(count)),
        basis(static_cast<const float*>(g.basis)),
        none(static_cast<uint32_t>(g.lists.entries)) {
    int fraction_bits = 13;
    while ((greater(greater(g.size[0], g.size[1]), g.size[2]) + 1) << fraction_bits >= 1 << 16)
      --fraction_bits;
    carrier = (127 + 23 - fraction_bits) << 23;
  }

  void lay_out(const auto& place, int parts, bool has_paces = false) {
    place(items, count);
    place(starts, int64_t{count} * (tiling.keys + 1));
    place(vectors, none + int64_t{1});
    place(records, (none + int64_t{1}) * (basis != nullptr ? 1 : parts));
    if (has_paces) place(paces, none + int64_t{1});
  }

  __device__ uint32_t* starts_of(int item) const {
    return starts + int64_t{item} * (tiling.keys + 1);
  }

  template <int kParts>
  __device__ Record<kParts>* record(uint32_t edge) const {
    return reinterpret_cast<Record<kParts>*>(records) + edge;
  }

  // Its two ends, which is all of a small one.
  __device__ void prefetch_basis(uint32_t weight_at) const {
    const float* first = basis + int64_t{weight_at} * tiling.size[0];
    prefetch(first), prefetch(first + tiling.size[0] - 1);
  }

  // What coordinates() gives at the centre of the first cell.
  template <int kParts>
  __device__ float origin() const {
    return kParts == 1 ? __uint_as_float(carrier) + 1 : 0;
  }

  __device__ Vector<float> coordinates(const Sample<float>& record) const { return record.t; }
  __device__ Vector<float> coordinates(uint2 record) const {
    const auto carried = [&](uint32_t word, int selector) {
      return __uint_as_float(__byte_perm(word, carrier, selector));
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

// One axis of an edge, seen from a cell at the distance `below` under the edge's lower cell.
struct Tap {
  float fraction, below;

  Tap() = default;
  __device__ Tap(float t, float centre) {
    const float lower = __fadd_rd(t, kWhole) - kWhole;
    fraction = t - lower, below = lower - centre;
    asm volatile("" : "+f"(fraction), "+f"(below));  // before the next record is loaded
  }

  // 1 if the cell this far on is the lower one, or else 0.
  __device__ float is_lower(int ahead) const { return below == ahead ? 1 : 0; }
  __device__ float slope() const { return is_lower(-1) - is_lower(0); }
  __device__ float weight() const { return is_lower(0) + fraction * slope(); }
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
  // Rows also start as redone, until sweep.cu trusts them, if this is something.
  const int32_t* filter_exponent;

  // For the edges' gradients, where this is positive: the items are Pieces of this size.
  int piece;
};

void map_edges(const CudaContext&, const MapParams&);

// The next four edges of each quarter of a range, in the warp's visit number `visit`. A visit
// is that of a row, for one slice. An empty range has one empty step.
struct Step {
  uint32_t at, end;
  int quarter;  // its size
  int left;     // in the first quarter
  int visit;

  __device__ static Step first(uint2 range, int visit) {
    const auto quarter = static_cast<int>((range.y + 3) / 4);
    return {range.x, range.x + range.y, quarter, quarter, visit};
  }

  // range_of(visit) gives a visit's first edge and their number.
  template <class RangeOf>
  __device__ Step next(const RangeOf& range_of) const {
    if (left > 4) return {at + 4, end, quarter, left - 4, visit};
    return first(range_of(visit + 1), visit + 1);
  }

  __device__ uint32_t edge(const MappedEdges& m, int of_quarter, int n) const {
    const uint32_t found = at + of_quarter * quarter + n;
    return n < left && found < end ? found : m.none;
  }
};

// A warp has `rows` rows, `stride` apart, in each of its block's turns, and visits all of them for
// one slice before the next.
struct Visits {
  int first, last;  // the items of the launch
  int block_rows;
  int stride, rows;
  int slices;
  __device__ int turns() const {
    const unsigned each = gridDim.x * block_rows;
    return (last - top(0) + each - 1) / each;
  }
  __device__ int top(int turn) const {
    return first + (blockIdx.x + turn * gridDim.x) * block_rows;
  }
};

// The ranges of a warp's next visits: lane v % 32 has the first edge of visit v, and their number.
class Ranges {
 public:
  // To hold at least 16 from this visit on. It also brings what those read into L2, since a load
  // from memory holds up the loads of all other warps.
  template <class F>
  __device__ void slide(const MappedEdges& m, const Visits& v, int warp, int visit) {
    constexpr int kHalf = kWarp / 2;
#pragma unroll 1
    for (end_ = max(end_, visit & -kHalf); end_ < visit + kHalf; end_ += kHalf) {
      const unsigned own = end_ + lane_id() % kHalf, count = own / v.rows, turn = count / v.slices;
      const unsigned slice = count - turn * v.slices, group = slice / m.tiling.tiles;
      const int tile = slice - group * m.tiling.tiles;
      const int item = v.top(turn) + warp + (own - count * v.rows) * v.stride;
      const uint32_t* starts = m.starts_of(item);
      const int2 keys = m.tiling.keys_of(tile);
      uint32_t begin = 0, end = 0;
      load_if(item < v.last, starts + keys.x, begin);
      load_if(item < v.last, starts + keys.y, end);

      if ((lane_id() ^ end_) % kWarp < kHalf) begin_ = begin, size_ = end - begin;

      const int later = item + 2 * gridDim.x * v.block_rows;
      if (later < v.last && slice == 0) prefetch(m.starts_of(later)), prefetch(m.items + later);
#pragma unroll
      for (int n = 0; n < 2 * F::kParts; ++n) {
        const uint32_t edge = min(begin + (2 * n + lane_id() / kHalf) * kStep / F::kParts, end - 1);
        if (begin < end && group == 0)
          prefetch(m.record<F::kParts>(edge)), prefetch(m.vectors + edge);
      }
    }
  }

  __device__ uint2 operator()(int visit) const {
    const bool is_own = lane_id() == visit % unsigned{kWarp};
    return {greatest_of_lanes(is_own ? begin_ : 0), greatest_of_lanes(is_own ? size_ : 0)};
  }

 private:
  uint32_t begin_ = 0, size_ = 0;
  int end_ = 0;
};

}  // namespace torch_ops::continuous_conv::fused
