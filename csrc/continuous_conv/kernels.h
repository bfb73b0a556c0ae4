// Continuous convolution in two stages. The first sums a row's neighbours into a patch, one vector
// of channels for each filter cell; the second is a matrix product of the patches with the filter.
#pragma once

#include "common/context.h"
#include "common/fingerprint.h"
#include "common/lists.h"
#include "continuous_conv/plan.h"

namespace torch_ops::continuous_conv {

enum class Mapping { Identity, Radial, VolumePreserving };
enum class Interpolation { Linear, LinearBorder, Nearest };
enum class Window { Poly6, Spiky, Linear, Cosine, CubicSpline, Wendland, None };

// Where each edge meets the filter, and with what weight. The arrays have the type that the
// features are computed in. Inverting the lists, exchanging the positions and flipping `transposed`
// gives the same edges seen from the other side.
struct Geometry {
  Lists lists;
  const void* row_positions;     // [rows, 3]
  const void* column_positions;  // [columns, 3]
  // Displacements run from the row to the column and extents belong to rows, or both the other way.
  bool transposed;
  // Whether column_positions is [edges, 3] and indexed as the weights are. The displacements of
  // float64 positions, or in several boxes, come that way, with zeros as the rows' positions.
  bool positions_by_edge;

  double scale;         // 2 / extent, used if extents is null
  const void* extents;  // [points, 3] through the two strides, either of which may be 0
  int extents_point_stride;
  int extents_axis_stride;
  const void* period;           // [3] or null; 0 or infinity for an open axis
  const void* offset;           // [3] or null
  const void* weights;          // [edges] or null
  const int64_t* weight_order;  // [edges] or null: edge k has weights[weight_order[k]]

  // [edges, motions, 3, 3], indexed as the weights are: how fast each edge's displacement from the
  // filter's centre, extents and offset change. The edge then counts by its derivative along all.
  const void* motion;
  int motions;  // up to 2, and for the edges' gradients 1

  // [edges, cells], indexed likewise: each edge's weights in the cells, which lie along x. With
  // it, only the lists and the sizes count.
  const void* basis;
  bool has_basis;

  int64_t longest_row;  // see SweepPlan

  int size[3];  // filter cells along x, y and z; x is the fastest
  Mapping mapping;
  Interpolation interpolation;
  Window window;
  bool align_corners;

  // What GridAxis takes from the fields above. These small halves are exact in float.
  struct {
    float scale, centre, low, high;
  } axes[3];

  TORCH_OPS_HD int cells() const { return size[0] * size[1] * size[2]; }

  // A row as the GPU's sweep kernels see it: a long one is empty, and left to add_long_rows.
  TORCH_OPS_HD Row unless_long(Row row) const {
    return {row.begin, row.size() > longest_row ? row.begin : row.end, row.valid};
  }
  TORCH_OPS_HD Row short_row(int64_t i) const { return unless_long(lists.row(i)); }
};

// The rows that are worked on together: positions [first, first + size) of an order.
struct Chunk {
  const int32_t* order;  // [rows], or null for 0, 1, 2, ...
  int64_t first;
  int64_t size;

  TORCH_OPS_HD int64_t operator[](int64_t n) const {
    return order != nullptr ? order[first + n] : first + n;
  }
};

// For work that sums nothing over a row: one for each row of an order, and then one for each
// multiple of `size` among the edges, at which longer rows are cut.
struct Piece {
  int64_t row;  // or -1
  Row edges;

  static int64_t count(const Lists& lists, int64_t size) {
    return lists.rows + ceil_div(lists.entries, size);
  }

  TORCH_OPS_HD Piece(const Lists& lists, const int32_t* order, int64_t size, int64_t n) {
    const bool is_later = n >= lists.rows;
    const int64_t cut = (n - lists.rows) * size;
    row = is_later ? lists.row_of(cut) : Chunk{order, 0, 0}[n];
    edges = row >= 0 ? lists.row(row) : Row{0, 0, true};
    if (edges.size() > size) {
      const int64_t end = is_later ? cut + size : ceil_div(edges.begin, size) * size;
      edges = {is_later ? cut : edges.begin, lesser(end, edges.end), true};
    } else if (is_later) {
      edges.end = edges.begin;
    }
  }
};

// A contiguous matrix with one row for each point.
template <class Pointer>
struct PointRows {
  DType dtype;
  int64_t channels;
  Pointer data;
};

// A bad edge, or broken row splits, make the row's patch NaN.
struct PatchParams {
  Geometry geometry;
  Chunk chunk;
  PointRows<const void*> features;  // [columns, channels]
  PatchLayout layout;
  SweepKernel kernel;
  void* patches;  // [chunk, cells, width]
};

// out[n] = in[chunk[n]], or zeros if that row has no edges: its values reach no result, so a NaN
// among them must not either.
struct LoadParams {
  RowSplits rows;
  Chunk chunk;
  PointRows<const void*> in;
  void* out;  // [chunk, channels], in the type that `in` is computed in
};

// out[chunk[n]] = in[n]
struct StoreParams {
  Chunk chunk;
  const void* in;  // [chunk, channels], in the type that `out` is computed in
  PointRows<void*> out;
};

// The derivatives of sum(grad * output) by each edge's own copy of the geometry. Any of the four
// may be null, and the entries of bad edges are left as they are.
struct EdgeGradientParams {
  Geometry geometry;
  Chunk chunk;
  PointRows<const void*> features;  // [columns, channels]
  const void* patch_gradients;      // [chunk, cells, channels]
  void* column_position;            // [edges, 3]; the row's position has the opposite
  void* extents;                    // [edges, 3]
  void* offset;                     // [edges, 3]
  void* weights;                    // [edges], or by the basis [edges, cells]
};

// [cells, A, B], with any strides.
template <class Pointer>
struct FilterView {
  Pointer data;
  int64_t strides[3];

  template <class T>
  TORCH_OPS_HD T& at(int64_t cell, int64_t a, int64_t b) const {
    return static_cast<T*>(data)[cell * strides[0] + a * strides[1] + b * strides[2]];
  }
};

// Both stages for all rows: see Sweep in stages.cpp. Everything has the type of the columns'
// values.
struct SweepParams {
  SweepPlan plan;
  Geometry geometry;
  const int32_t* order;                  // as in Chunk
  PointRows<const void*> column_values;  // [columns, A]
  int64_t outputs;                       // B
  FilterView<const void*> filters;
  const void* row_values;           // [rows, B]
  void* row_result;                 // [rows, B] or null
  FilterView<void*> filter_result;  // its data may be null
  bool* redone;  // [rows] or null: the short rows that the fused kernels leave to add_long_rows
};

// The edges' gradients of all rows, without their patches' gradients in memory.
struct FusedGradientParams {
  SweepPlan plan;
  EdgeGradientParams edges;
  FilterView<const void*> filters;
  PointRows<const void*> grad;  // [rows, B]
};

// The stages in the other order, for few outputs: each column's values have already met each cell.
struct TableParams {
  static constexpr int kWidth = kTableOutputs;  // the outputs, padded

  Geometry geometry;
  const int32_t* order;
  const float* table;  // [columns, cells, kWidth]
  PointRows<void*> out;
};

// The edges' gradients where one side has few channels. The other side's values have already met
// each cell.
struct TableGradientParams {
  EdgeGradientParams edges;
  int64_t piece;
  bool is_by_column;  // whether the table is of the columns and `few` of the rows, or the other way
  const float* table;  // [points, cells, kTableOutputs]
  const float* few;    // [other points, kTableOutputs]
};

// A value for each edge, from a float64 geometry. It is NaN for a bad edge, and spare room is left
// as it is.
struct EdgeValueParams {
  enum class Value {
    Window,            // [edges], float64
    WindowByPosition,  // [edges, 3], float64: its derivative by the column's position
    WindowByExtents,   // likewise
    Displacement       // [edges, 3], float32: q, from the difference of the positions in float64
  };

  Geometry geometry;
  Value value;
  void* out;
};

// max(0, 1 - |displacement[e] - points[k]|)
struct InfluenceParams {
  DType dtype;
  int64_t edges, count;
  int dimensions;
  const void* displacement;  // [edges, dimensions]
  const void* points;        // [count, dimensions]
  void* out;                 // [edges, count]
};

// The rows in an order in which those close in space follow each other, so that the features they
// share are still in cache. The CPU prefetches instead.
struct OrderParams {
  int64_t rows;
  Lists lists;
  DType positions_dtype;
  const void* positions;  // [rows, 3], or null
  DType extents_dtype;
  const void* extents;  // as in Geometry, with scale
  double scale;
  Fingerprints fingerprints;
  int32_t* order;  // [rows]
};

// The features as build_patches reads them: these, or a copy in the layout's type and width.
PointRows<const void*> patch_features(const CpuContext&, const Geometry&, PointRows<const void*>,
                                      PatchLayout);
PointRows<const void*> patch_features(const CudaContext&, const Geometry&, PointRows<const void*>,
                                      PatchLayout);

void build_patches(const CpuContext&, const PatchParams&);
void build_patches(const CudaContext&, const PatchParams&);
void load_rows(const CpuContext&, const LoadParams&);
void load_rows(const CudaContext&, const LoadParams&);
void store_rows(const CpuContext&, const StoreParams&);
void store_rows(const CudaContext&, const StoreParams&);
void edge_gradients(const CpuContext&, const EdgeGradientParams&);
void edge_gradients(const CudaContext&, const EdgeGradientParams&);
void edge_values(const CpuContext&, const EdgeValueParams&);
void edge_values(const CudaContext&, const EdgeValueParams&);
void influences(const CpuContext&, const InfluenceParams&);
void influences(const CudaContext&, const InfluenceParams&);

// Both stages, where each edge meets one cell.
void one_cell_sweep(const CpuContext&, const SweepParams&);
void one_cell_sweep(const CudaContext&, const SweepParams&, PointRows<const void*> features);

void refresh_order(const CudaContext&, const OrderParams&);

// An order, or the rows' own, sorted piece by piece by the set of cells that each row uses.
void order_by_cells(const CudaContext&, const Geometry&, const int32_t* order, int32_t* out);

namespace fused {
void run_sweep(const CudaContext&, const SweepParams&);
void run_edge_gradients(const CudaContext&, const FusedGradientParams&);
}  // namespace fused

// Both stages on Hopper. It takes patch_features in place of the columns' values.
void split_sweep(const CudaContext&, const SweepParams&, PointRows<const void*> features);

// Completes the results of any sweep on the GPU.
void add_long_rows(const CudaContext&, const SweepParams&);

// The matrix that makes a table: [channels, cells, TableParams::kWidth].
void lay_out_filters(const CudaContext&, DType, FilterView<const void*>, int64_t cells,
                     int64_t channels, int64_t outputs, float* matrix);
void sample_table(const CudaContext&, const TableParams&);
void table_gradients(const CudaContext&, const TableGradientParams&);

}  // namespace torch_ops::continuous_conv
