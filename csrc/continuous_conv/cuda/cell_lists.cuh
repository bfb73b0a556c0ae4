// The edges of some rows, sorted by the one cell that each of them meets.
#pragma once

#include "common/cuda/cp_async.cuh"
#include "common/cuda/warp.cuh"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

template <int kTogether, class Body>
__device__ __forceinline__ void map_to_cells(const Geometry& g, int64_t i, int64_t begin, int count,
                                             const Body& body) {
  const Vector<float> centre = row_position<float>(g, i);
  FilterGrid<float> grid(g);
  grid.x.nearest = grid.y.nearest = grid.z.nearest = true;
  const Scale<float> common = scale_of<float>(g, 0);
  // Loads past the row's end repeat its last edge.
  const auto link_at = [&](int e) { return fetch_link(g, begin + min(e, count - 1)); };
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
      const Scale<float> scale{common.by_axis, common.is_positive && raw[n].column >= 0};
      const Edge<float> edge = g.extents_point_stride == 0 ? edge_of(g, scale, centre, raw[n])
                                                           : edge_of(g, i, centre, raw[n]);
      const auto [t, weight] = sample_of(g, grid, edge);
      const auto cell = static_cast<int>((t.z * g.size[1] + t.y) * g.size[0] + t.x);
      if (first + n < count) body(first + n, cell, edge.column, weight);
    }
  }
}

// One thread calls body(e, cell, column, weight) for `count` edges of row i, at least one, from
// `begin` on. A bad edge has the weight NaN.
template <class Body>
__device__ __forceinline__ void for_each_cell(const Geometry& g, int64_t i, int64_t begin,
                                              int count, const Body& body) {
  if (g.mapping != Mapping::Identity || g.extents_point_stride != 0 || g.period != nullptr ||
      g.positions_by_edge || g.weights != nullptr || g.window != Window::None)
    return map_to_cells<2>(g, i, begin, count, body);
  // Voxels get a copy of the code that has a third of the instructions.
  Geometry plain = g;
  plain.mapping = Mapping::Identity, plain.window = Window::None, plain.positions_by_edge = false;
  plain.period = plain.weights = nullptr, plain.weight_order = nullptr;
  plain.extents_point_stride = 0;
  map_to_cells<4>(plain, i, begin, count, body);
}

// In a warp's shared memory, with a row for each lane: a chain for each cell, through a batch of up
// to `room` of the row's edges. Edge 0 is the end of every chain. It has the column -1 and the
// weight 0, and so has a bad edge.
class CellChains {
 public:
  struct Shape {
    int cells, room;
    bool has_weights;

    TORCH_OPS_HD int links_at() const { return 4 * kWarp * (room + 1) * (has_weights ? 2 : 1); }
    TORCH_OPS_HD int bytes() const { return links_at() + kWarp * (room + 1 + cells); }
  };

  __device__ CellChains(const Shape& shape, char* memory)
      : shape_(shape),
        columns_(reinterpret_cast<int32_t*>(memory) + lane_id()),
        links_(reinterpret_cast<uint8_t*>(memory) + shape.links_at() + lane_id()) {}

  __device__ uint8_t& first(int cell) const { return links_[(shape_.room + 1 + cell) * kWarp]; }
  __device__ uint8_t& next(int edge) const { return links_[edge * kWarp]; }
  __device__ int32_t& column(int edge) const { return columns_[edge * kWarp]; }
  __device__ float& weight(int edge) const {  // if it has weights
    return reinterpret_cast<float*>(columns_)[(shape_.room + 1 + edge) * kWarp];
  }

  // Takes `count` edges of row i from `begin` on, and returns whether one was bad. A broken row has
  // one bad edge.
  __device__ bool fill(const Geometry& g, int64_t i, bool is_valid, int64_t begin,
                       int count) const {
    for (int cell = 0; cell < shape_.cells; ++cell) first(cell) = 0;
    next(0) = 0, column(0) = -1;
    if (shape_.has_weights) weight(0) = 0;
    if (count <= 0) return false;
    if (!is_valid) return add(1, 0, -1, 0), true;
    bool has_bad = false;
    for_each_cell(g, i, begin, count, [&](int e, int cell, int32_t point, float factor) {
      const bool is_bad = is_nan(factor);
      has_bad |= is_bad;
      add(e + 1, cell, is_bad ? -1 : point, is_bad ? 0 : factor);
    });
    return has_bad;
  }

  // Calls body(lanes, edge) while any lane has another edge in the cell.
  template <class Body>
  __device__ void walk(int cell, const Body& body) const {
    int edge = first(cell);
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, edge != 0)) != 0; edge = next(edge))
      body(lanes, edge);
  }

 private:
  __device__ void add(int edge, int cell, int32_t point, float factor) const {
    column(edge) = point;
    if (shape_.has_weights) weight(edge) = factor;
    next(edge) = first(cell), first(cell) = edge;
  }

  const Shape& shape_;
  int32_t* columns_;  // [room + 1, 32], then as many weights
  uint8_t* links_;    // [room + 1 + cells, 32]: each edge's next, then each cell's first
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
