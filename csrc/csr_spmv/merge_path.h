// Cutting a matrix into tiles of equal work, on either device (Merrill and Garland, 2016).
//
// Write down each row's entries and then one item for its end. A tile is a run of these items, so
// neither a long row nor many empty ones make it heavier. A row that spans tiles leaves a tail in
// each but the last, and there a head; a second step adds those up in a fixed order.
#pragma once

#include "csr_spmv/kernels.h"

namespace torch_ops::csr_spmv {

TORCH_OPS_HD inline int64_t count_tiles(const RowSplits& m, int64_t items) {
  return ceil_div(m.rows + m.entries, items);
}

// The number of rows that end before an item. It never falls, even if the offsets are broken.
TORCH_OPS_HD inline int64_t rows_before(const RowSplits& m, int64_t item) {
  if (item >= m.rows + m.entries) return m.rows;
  // Three probes a step, since their loads overlap.
  int64_t low = 0;
  for (int64_t high = item > 0 ? m.rows : 0; low < high;) {
    const int64_t step = ceil_div(high - low + 1, 4);
    int64_t passed = 0;
    for (int i = 1; i < 4; ++i) {
      const int64_t row = lesser(low + i * step, high) - 1;
      passed += (m.splits[row + 1] < item - row) & (low + i * step <= high);
    }
    low += passed * step;
    high = lesser(high, low + step - 1);
  }
  return low;
}

// The tile in which a row begins.
TORCH_OPS_HD inline int64_t first_tile(const RowSplits& m, int64_t row, int64_t items) {
  return (m.splits[row] + row) / items;
}

struct Tile {
  int64_t first_row;
  int64_t first_entry;
  int rows = 0;  // that end in it; what follows the last of them is the tail
  int entries = 0;
  bool valid;  // broken offsets can leave a tile without a range, and it is then empty

  TORCH_OPS_HD Tile(const RowSplits& m, int64_t items, int64_t number, int64_t begin_row,
                    int64_t end_row)
      : first_row(begin_row), first_entry(number * items - begin_row) {
    const int64_t end = lesser((number + 1) * items, m.rows + m.entries) - end_row;
    valid = 0 <= first_entry && first_entry <= end && end <= m.entries;
    if (valid)
      rows = static_cast<int>(end_row - begin_row), entries = static_cast<int>(end - first_entry);
  }

  // Whether the first row that ends here began in an earlier tile.
  TORCH_OPS_HD bool has_head(const RowSplits& m) const {
    return rows > 0 && m.splits[first_row] < first_entry;
  }
};

}  // namespace torch_ops::csr_spmv
