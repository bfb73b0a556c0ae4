#include "csr_spmv/plan.h"

namespace torch_ops::csr_spmv {

Plan plan_product(const ProductShape& s, const Chip& chip, const Overrides& overrides) {
  if (!chip.is_gpu()) return {{Kernel::Cpu, "cpu"}, 0};
  const bool is_vector = s.k == 1;
  const int64_t mean = s.entries / s.rows;
  int lanes = 1;
  while (lanes < 32 && int64_t{6} * lanes < mean) lanes *= 2;
  // Rows need one launch where tiles need three, but balance nothing: the width has to bound the
  // longest row, and the rows have to be many.
  const bool rows_are_bounded = s.columns <= 1 << 16 && mean <= 2048;
  // A warp's own y is in shared memory, and eight warps hide their loads. Each of the matrix's rows
  // costs a step.
  const int64_t vectors = chip.shared_bytes / (s.rows * s.sum_bytes);
  const bool scatters =
      is_vector && s.lacks_transpose && s.entries > 0 && s.columns > 0 && vectors > 0;
  return {choose<Kernel>(
              overrides,
              {{Kernel::Columns, "columns", scatters, vectors >= 8 && s.entries >= 16 * s.columns},
               {Kernel::Slices, "slices", is_vector && s.has_slices},
               {Kernel::Panels, "panels", is_vector && s.has_panels},
               {Kernel::Rows, "rows", is_vector && s.is_live, rows_are_bounded},
               {Kernel::Tiles, "tiles", is_vector},
               {Kernel::Slabs, "slabs", true, !is_vector}}),
          lanes};
}

}  // namespace torch_ops::csr_spmv
