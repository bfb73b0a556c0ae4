#include "quantized/plan.h"

#include <algorithm>

#include "common/scalar.h"

namespace torch_ops::quantized {

Plan plan_product(const ProductShape& s, const Chip& chip, const Overrides& overrides) {
  if (!chip.is_gpu()) return {{Kernel::Cpu, "cpu"}};
  const bool is_general = s.has_groups && (s.has_zero_points || s.is_wide);
  const bool has_wgmma =
      chip.has_wgmma && !is_general && std::max(s.a_rows, s.b_rows) < 1 << 30 && s.length < 1 << 23;
  // With few rows of a, reading b is all the work.
  const bool is_few = s.a_rows <= (s.has_groups ? 64 : 8);
  // A small tile is a quarter of the work, but takes over a third of the time.
  const auto waves = [&](int64_t rows, int64_t columns) {
    return ceil_div(ceil_div(s.a_rows, rows) * ceil_div(s.b_rows, columns), chip.multiprocessors);
  };
  // Large tiles need enough of both sides to fill them, and the GPU.
  const bool fills_the_gpu =
      s.a_rows > 64 && s.a_rows * s.b_rows > int64_t{2048} * chip.multiprocessors;
  Plan plan{choose<Kernel>(
      overrides, {{Kernel::MmaGeneral, "mma_general", is_general},
                  {Kernel::WgmmaGrouped, "wgmma_grouped", has_wgmma && s.has_groups, !is_few},
                  {Kernel::WgmmaSmall, "wgmma_small", has_wgmma && !s.has_groups,
                   !is_few && 2 * waves(64, 128) < 5 * waves(128, 256)},
                  {Kernel::WgmmaLarge, "wgmma_large", has_wgmma && !s.has_groups, !is_few},
                  {Kernel::MmaLarge, "mma_large", !is_general, fills_the_gpu},
                  {Kernel::MmaMedium, "mma_medium", !is_general, s.a_rows > 8},
                  {Kernel::MmaFew, "mma_few", !is_general}})};
  plan.keeps_nibbles =
      s.has_nibbles && !plan.is_wgmma() &&
      (s.has_groups || (plan.choice.kernel == Kernel::MmaFew && !s.has_zero_points));
  return plan;
}

}  // namespace torch_ops::quantized
