// How a table is built: shape and chip in, kernel and tile size out.
#pragma once

#include "common/choice.h"

namespace torch_ops::integral_image {

constexpr int kWidest = 256;  // columns of a tile
constexpr int kTileRun = 8;   // a tile's rows are a multiple of this

enum class TableKernel { Cpu, Thin, Tiles };

struct TableShape {
  int64_t batch, height, width;
  int entry_bytes;
  bool has_small_terms;  // whether a tile's row of them sums to less than 2^16
};

struct TablePlan {
  Choice<TableKernel> choice;
  // Whether a tile holds 16-bit sums, so that more tiles fit on the chip.
  bool has_short_sums = false;
  int rows = 0, columns = 0;  // of a tile

  std::string describe() const;
};

TablePlan plan_table(const TableShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::integral_image
