#include "integral_image/plan.h"

#include <algorithm>

#include "common/scalar.h"

namespace torch_ops::integral_image {

TablePlan plan_table(const TableShape& s, const Chip& chip, const Overrides& overrides) {
  if (!chip.is_gpu()) return {{TableKernel::Cpu, "cpu"}};
  const bool is_thin = std::min(s.height, s.width) <= 8;
  TablePlan plan{choose<TableKernel>(overrides, {{TableKernel::Thin, "thin", is_thin},
                                                 {TableKernel::Tiles, "tiles"}}),
                 s.has_small_terms};
  if (plan.choice.kernel == TableKernel::Thin) return plan;

  const auto covered = [&](int columns) { return ceil_div(s.width, columns) * columns; };
  int columns = kWidest;
  while (columns > 32 &&
         (columns >= 2 * s.width || (columns > 128 && 3 * covered(columns) > 4 * s.width)))
    columns /= 2;

  // Narrow tiles are taller, since an image's chain down passes only so many tiles a second.
  int rows = std::min(64 << 10, chip.shared_bytes * 3 / 4) /
             (kWidest * (plan.has_short_sums ? 2 : s.entry_bytes));
  if (columns < 128) rows *= 128 / columns;
  // Lower tiles where there would be too few to fill the GPU.
  const int64_t strips = s.batch * ceil_div(s.width, columns);
  while (rows > 32 && strips * ceil_div(s.height, rows) < int64_t{2} * chip.multiprocessors)
    rows /= 2;
  if (s.width > columns) rows = std::min(rows, columns);
  const int64_t most = std::max<int64_t>(overrides.capped(rows) / kTileRun, 1) * kTileRun;
  const int64_t even = ceil_div(s.height, ceil_div(s.height, most));
  plan.rows = static_cast<int>(ceil_div(even, kTileRun) * kTileRun);
  plan.columns = columns;
  return plan;
}

std::string TablePlan::describe() const {
  const std::string tile = " tile=" + std::to_string(rows) + "x" + std::to_string(columns);
  return std::string("integral_image: kernel=") + choice.name + (rows > 0 ? tile : "");
}

}  // namespace torch_ops::integral_image
