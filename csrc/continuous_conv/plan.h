// How a sweep is run: shapes and chip in, kernel and chunk size out. docs/kernels.md says why each
// kernel is there.
#pragma once

#include <string>

#include "common/choice.h"
#include "common/scalar.h"

namespace torch_ops::continuous_conv {

// What the kernels can take. Each asserts its own.
constexpr int kTableOutputs = 4;
constexpr int kNarrowSide = 4;
constexpr int kSortedSide = 6;
constexpr int kSortedLine = 8;
constexpr int kFusedSides = 46;  // the sum of the filter's three sizes
constexpr int kFusedSlicePlanes = 4, kFusedSliceCells = 16, kFusedSliceChannels = 32,
              kFusedOutputs = 64;
constexpr int kSplitRows = 256, kSplitColumns = 64;
constexpr int kOneCellRow = 512;    // edges, which are summed in float32
constexpr int kOneCellCells = 128;  // on a GPU

enum class SweepKernel { Cpu, OneCell, Table, Fused, BFloat16, Narrow, Sorted, Shared };
enum class Product { Own, Split, Library };  // of the patches with the filter

struct SweepShape {
  DType dtype;
  int size[3];  // filter cells along x, y and z
  int64_t rows, columns, edges;
  int64_t channels, outputs;
  bool wants_filter;  // the filter's gradient, with or without the rows' results
  bool has_motion;
  bool has_weights;  // or a window
  // Each edge meets one cell. On the CPU the rows are also sound, and at most kOneCellRow long.
  bool has_one_cell = false;

  int64_t cells() const { return int64_t{size[0]} * size[1] * size[2]; }
};

struct PatchLayout {
  DType dtype;
  int64_t width;  // the channels, padded with zeros for vector stores
};

struct SweepPlan {
  Choice<SweepKernel> patches;
  Choice<Product> product;
  PatchLayout layout;
  int64_t rows;
  int64_t chunk_rows;
  bool is_ordered;   // whether the rows are visited along a curve in space
  bool is_by_cells;  // whether, nearby, those that use the same cells are visited together

  // The GPU's kernels sum a row on one warp, in float32. A longer row than this would take longer
  // than all others together, or lose digits, and is cut into pieces of at least `piece` edges.
  int64_t longest_row;
  int64_t piece;
  int64_t pieces_at_once;

  std::string describe() const;
};

SweepPlan plan_sweep(const SweepShape&, const Chip&, const Overrides&);

// For the edges' gradients, whose patches come from a matrix product. It chooses no kernel.
SweepPlan plan_edge_gradients(const SweepShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::continuous_conv
