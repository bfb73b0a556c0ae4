// How a sweep is run: shapes and chip in, kernel and chunk size out. docs/kernels.md says why each
// kernel is there.
#pragma once

#include <string>

#include "common/choice.h"
#include "common/scalar.h"

namespace torch_ops::continuous_conv {

// What the kernels can take. Each asserts its own.
constexpr int kTableOutputs = 4;
constexpr int kNarrowSide = 4, kNarrowChannels = 4;
constexpr int kFusedSide = 30, kFusedTileCells = 16;
constexpr int kFusedSweepRows = 48, kFusedGradientRows = 64;  // of a block, at most
constexpr int kSplitRows = 256, kSplitColumns = 64;
constexpr int kOneCellRow = 512;    // edges, which are summed in float32
constexpr int kOneCellCells = 128;  // on a GPU

enum class SweepKernel { Cpu, OneCell, Table, Fused, Narrow, Shared };
enum class Product { Own, Split, Library };  // of the patches with the filter

struct SweepShape {
  DType dtype;
  int size[3];  // filter cells along x, y and z
  int64_t rows, columns, edges;
  int64_t channels, outputs;
  bool wants_filter;  // the filter's gradient, with or without the rows' results
  int motions;
  bool has_basis;
  bool has_weights;  // or a window
  // Each edge meets one cell. On the CPU the rows are also sound, and at most kOneCellRow long.
  bool has_one_cell = false;
  bool allows_tf32 = false;

  int64_t cells() const { return int64_t{size[0]} * size[1] * size[2]; }
};

struct PatchLayout {
  DType dtype;
  int64_t width;  // the channels, padded with zeros for vector stores
};

struct FusedPlan {
  int parts;  // of float16, in each number
  int words;  // in an eighth of a point's line: see cuda/fused/format.cuh
  int block_rows;
  bool copies_by_edge;  // the features, since most columns have no edge
  bool lists_rows;      // since most have no edge. The plan's rows are then the places of that list
};

struct SweepPlan {
  Choice<SweepKernel> patches;
  Choice<Product> product;
  PatchLayout layout;
  FusedPlan fused;
  int64_t rows;
  int64_t chunk_rows;
  bool is_ordered;           // whether the rows are visited along a curve in space
  bool has_table_by_column;  // for the edges' gradients, or else by row
  bool is_by_cells;          // whether, nearby, those that use the same cells are visited together

  // The GPU's kernels sum a row on one warp, in float32. A longer row than this would take longer
  // than all others together, or lose digits, and is cut into pieces of at least `piece` edges.
  int64_t longest_row;
  int64_t piece;
  int64_t pieces_at_once;

  std::string describe() const;
};

SweepPlan plan_sweep(const SweepShape&, const Chip&, const Overrides&);

// For the edges' gradients: the fused kernels, or else patches from a matrix product.
SweepPlan plan_edge_gradients(const SweepShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::continuous_conv
