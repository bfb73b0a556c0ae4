// The edges of some rows, sorted by the one cell that each of them meets.
#pragma once

#include "common/cuda/cp_async.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

// In a warp's shared memory, with a row for each lane: a chain for each cell, through a batch of up
// to `room` of the row's edges. A bad edge has the column -1.
class CellChains {
 public:
  static constexpr int kEnd = 255;

  struct Shape {
    int cells, room;
    bool has_weights;

    TORCH_OPS_HD int bytes() const { return kWarp * (cells + room * (has_weights ? 9 : 5)); }
  };

  __device__ CellChains(const Shape& shape, char* memory)
      : shape_(shape),
        columns_(reinterpret_cast<int32_t*>(memory) + lane_id()),
        links_(reinterpret_cast<uint8_t*>(memory) + shape.bytes() -
               kWarp * (shape.cells + shape.room) + lane_id()) {}

  __device__ int first(int cell) const { return links_[(shape_.room + cell) * kWarp]; }
  __device__ int next(int edge) const { return links_[edge * kWarp]; }
  __device__ int32_t column(int edge) const { return columns_[edge * kWarp]; }
  __device__ float weight(int edge) const {
    return shape_.has_weights ? __int_as_float(columns_[(shape_.room + edge) * kWarp]) : 1;
  }

  // Takes `count` edges of row i from `begin` on; a broken row has one bad edge. Calls
  // found(cell, column) for each.
  template <class Found>
  __device__ void fill(const Geometry& g, int64_t i, bool is_valid, int64_t begin, int count,
                       const Found& found) {
    constexpr int kTogether = 4;
    for (int cell = 0; cell < shape_.cells; ++cell) links_[(shape_.room + cell) * kWarp] = kEnd;
    if (count <= 0) return;
    const Vector<float> centre = row_position<float>(g, i);
    const auto link_at = [&](int e) {
      return is_valid && e < count ? fetch_link(g, begin + e) : Link{};
    };
    Link links[kTogether];
    for (int n = 0; n < kTogether; ++n) links[n] = link_at(n);
    for (int first = 0; first < count; first += kTogether) {
      RawEdge<float> raw[kTogether];
#pragma unroll
      for (int n = 0; n < kTogether; ++n) raw[n] = fetch_edge<float>(g, links[n]);
#pragma unroll
      for (int n = 0; n < kTogether; ++n) links[n] = link_at(first + kTogether + n);
#pragma unroll
      for (int n = 0; n < kTogether; ++n) {
        const int e = first + n;
        if (e >= count) break;
        const Sample<float> sample = sample_of(g, edge_of(g, i, centre, raw[n]));
        const auto cell =
            static_cast<int>((sample.t.z * g.size[1] + sample.t.y) * g.size[0] + sample.t.x);
        const int32_t column = is_nan(sample.weight) ? -1 : raw[n].column;
        columns_[e * kWarp] = column;
        if (shape_.has_weights) columns_[(shape_.room + e) * kWarp] = __float_as_int(sample.weight);
        uint8_t& head = links_[(shape_.room + cell) * kWarp];
        links_[e * kWarp] = head, head = e;
        found(cell, column);
      }
    }
  }

  // Calls body(lanes, edge) while any lane has another edge in the cell. The others have kEnd.
  template <class Body>
  __device__ void walk(int cell, const Body& body) const {
    int edge = first(cell);
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, edge != kEnd)) != 0;) {
      body(lanes, edge);
      if (edge != kEnd) edge = next(edge);
    }
  }

 private:
  const Shape& shape_;
  int32_t* columns_;  // [room, 32], then as many weights
  uint8_t* links_;    // [room + cells, 32]: each edge's next, then each cell's first
};

// In global memory, for the filter's gradient. Each batch of a tile of rows has a record. The first
// batch's has the tile's number, and the others follow in any order, as the batches' edges do.
struct CellLists {
  struct Cursors {
    uint32_t edges, later_records;
    uint32_t has_overflowed;  // broken splits can make rows overlap
  };

  int tiles;
  int cells;
  Cursors room;
  Cursors* cursors;  // zeros
  uint32_t*
      records;  // [records, cells + 2]: the splits of its edges by cell, and the next record or 0
  int2* pairs;  // [edges]: row and column
  float* weights;  // [edges] or null

  __device__ uint32_t* record(uint32_t n) const { return records + int64_t{n} * (cells + 2); }
};

// Sets p.filter_result from the lists.
void one_cell_filter_result(const CudaContext&, const SweepParams&, PointRows<const void*> features,
                            const CellLists&);

}  // namespace torch_ops::continuous_conv
