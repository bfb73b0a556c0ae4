#include "quantized/plan.h"

#include <algorithm>

namespace torch_ops::quantized {
namespace {

// The time of the widening kernel in cycles, roughly. Slices shorter than a row fill more of the
// chip, and cost a second launch that adds up their sums.
double layer_cycles(const LayerShape& s, const Chip& chip, int width, int64_t slice) {
  const int64_t slices = ceil_div(s.length, slice);
  const int64_t blocks = ceil_div(s.rows, width) * ceil_div(s.outputs, kLayerOutputs) * slices;
  const double products = width * (s.dtype == DType::Float ? 4 : 1) / (chip.has_wgmma ? 15.0 : 8.0);
  const double column = std::max(s.bits == 4 ? 4.0 : 5.5, 1 + products);
  const double block = 3000 + 12 * width + column * static_cast<double>(std::min(slice, s.length));
  const double sums = 5000 + static_cast<double>(slices * s.rows * s.outputs) / 200;
  return block * static_cast<double>(ceil_div(blocks, chip.multiprocessors)) +
         (slices > 1 ? sums : 0);
}

// A further launch also takes the host some time, which is all that a small layer takes.
constexpr double kLaunchCycles = 3000;

void choose_blocks(LayerPlan& plan, const LayerShape& s, const Chip& chip,
                   const Overrides& overrides) {
  const int widest = widest_block(s.dtype == DType::Float, chip.has_wgmma);
  // With a chunk, the widest block that it allows, and slices of that many columns.
  const bool is_forced = overrides.chunk > 0;
  double least = std::numeric_limits<double>::infinity();
  for (int width = 16; width == 16 || (width <= overrides.capped(widest) && width < 2 * s.rows);
       width *= 2) {
    for (int slices = 1; slices <= 16; ++slices) {
      const int64_t columns = is_forced ? overrides.capped(s.length) : ceil_div(s.length, slices);
      const int64_t slice = ceil_div(columns, kLayerColumns) * kLayerColumns;
      const double cycles =
          layer_cycles(s, chip, width, slice) + (slice < s.length ? kLaunchCycles : 0);
      if (cycles < least || is_forced) least = cycles, plan.width = width, plan.slice = slice;
    }
  }
}

}  // namespace

LayerPlan plan_layer(const LayerShape& s, const Chip& chip, const Overrides& overrides) {
  const bool has_plain_groups = s.group == 0 || (s.group >= 32 && kLayerColumns % s.group == 0);
  const bool fits_the_gpu = chip.architecture >= 80 && s.length * s.bits % 128 == 0 &&
                            std::max({s.rows, s.outputs, s.length}) < 1 << 29;
  const bool is_able = s.dtype != DType::Double && has_plain_groups && s.length > 0 &&
                       (!chip.is_gpu() || fits_the_gpu);
  // cuBLAS adds parts of a sum in 16 bits where the result alone would not fill the GPU.
  const bool is_large = s.rows > 256 && s.rows * s.outputs >= 1 << 21 && s.outputs % 8 == 0;
  const bool has_16_bits = s.dtype == DType::Half || s.dtype == DType::BFloat16;
  // With wgmma in 16 bits, and in exact float32, the library's product is no faster than ours.
  const bool library_pays = is_large && (has_16_bits ? !chip.has_wgmma : s.allows_tf32);
  // The CPU's library may add a long row's terms one after the other.
  const bool suits = chip.is_gpu()
                         ? !library_pays
                         : s.rows <= (s.dtype == DType::BFloat16 ? 12 : 96) || s.length > 1 << 15;
  LayerPlan plan{choose<LayerKernel>(
      overrides,
      {{LayerKernel::Widening, "widening", is_able, suits}, {LayerKernel::Library, "library"}})};
  if (plan.choice.kernel == LayerKernel::Widening) {
    if (chip.is_gpu()) choose_blocks(plan, s, chip, overrides);
    return plan;
  }
  // Most CPUs are slow in float16.
  plan.is_in_16_bits = chip.is_gpu() ? is_large && has_16_bits : s.dtype == DType::BFloat16;
  const int64_t weights = chip.is_gpu() ? 1 << 27 : int64_t{chip.multiprocessors} << 20;
  plan.slice = overrides.capped(std::max<int64_t>(1, weights / (s.length + 1) / 128) * 128);
  return plan;
}

Plan plan_product(const ProductShape& s, const Chip& chip, const Overrides& overrides) {
  if (!chip.is_gpu()) {
    const bool pays =
        (s.a_rows >= 16 || (s.a_rows == 1 && s.is_raw)) && s.b_rows >= 16 && s.length >= 64;
    return {choose<Kernel>(
        overrides, {{Kernel::Library, "library", s.fits_the_library, pays}, {Kernel::Cpu, "cpu"}})};
  }
  const bool has_library = s.fits_the_library && s.is_raw && chip.architecture >= 80 &&
                           s.a_rows > 16 && s.b_rows % 16 == 0 && s.length % 16 == 0;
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
                  {Kernel::Library, "library", has_library, fills_the_gpu},
                  {Kernel::MmaLarge, "mma_large", !is_general, fills_the_gpu},
                  {Kernel::MmaMedium, "mma_medium", !is_general, s.a_rows > 8},
                  {Kernel::MmaFew, "mma_few", !is_general}})};
  plan.keeps_nibbles =
      s.has_nibbles && !plan.is_wgmma() &&
      (s.has_groups || (plan.choice.kernel == Kernel::MmaFew && !s.has_zero_points));
  return plan;
}

}  // namespace torch_ops::quantized
