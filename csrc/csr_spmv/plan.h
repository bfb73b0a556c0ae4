// Which kernel multiplies: shapes, encodings and chip in, kernel out.
#pragma once

#include "common/choice.h"

namespace torch_ops::csr_spmv {

enum class Kernel { Cpu, Slabs, Slices, Panels, Rows, Columns, Tiles };

struct ProductShape {
  int64_t rows, columns, entries, k;  // after transposing
  int64_t sum_bytes;
  // The encodings that the structure has. Whether one suits it depends on its contents.
  bool has_slices, has_panels;
  bool is_live;          // checked, but open to change, so that it can have no encoding
  bool lacks_transpose;  // so that all kernels but Kernel::Columns would first need it made
};

struct Plan {
  Choice<Kernel> choice;
  int lanes;  // to a row, for Kernel::Rows

  std::string describe() const { return std::string("csr_spmv: kernel=") + choice.name; }
};

Plan plan_product(const ProductShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::csr_spmv
