#include "continuous_conv/plan.h"

#include <algorithm>

namespace torch_ops::continuous_conv {
namespace {

// On the GPU, large enough to hide the tail of each launch. On the CPU, small enough for the
// patches to be in cache when the matrix product reads them.
int64_t chunk_bytes(const Chip& chip) {
  return chip.is_gpu() ? 640 << 20 : int64_t{4 << 20} * std::clamp(chip.multiprocessors, 2, 64);
}

int64_t real_bytes(DType dtype) {
  return dtype == DType::Double ? 8 : 4;
}

// All points' tables have to fit in a chunk, or in a few words for each edge.
bool can_tabulate(const SweepShape& s, int64_t points, const Chip& chip) {
  return points <=
         std::max(chunk_bytes(chip), 32 * s.edges) / (int64_t{4} * kTableOutputs * s.cells());
}

bool has_few_edges(int64_t points, int64_t edges) {
  return points >= 4096 && points > 4 * edges;
}

// A row's patch, or each of its parts, as the fused kernels pad it.
int64_t fused_length(const SweepShape& s, int64_t group_channels) {
  return ceil_div(s.cells(), kFusedTileCells) * kFusedTileCells *
         ceil_div(s.channels, group_channels) * group_channels;
}

// They count points, rows and edges in 32 bits. Padding may not make a large filter much larger.
bool can_fuse(const SweepShape& s) {
  const int64_t padded = fused_length(s, 64) * ceil_div(s.outputs, 64) * 64;
  const int64_t limit =
      std::clamp<int64_t>(3 * s.cells() * s.channels * s.outputs, 1 << 25, 1 << 29);
  return s.dtype != DType::Double && s.motions < 2 &&
         (s.has_basis || std::ranges::max(s.size) <= kFusedSide) && s.columns > 0 &&
         std::max(s.rows, s.columns) < 500'000'000 && s.edges < 2'000'000'000 &&
         std::max(s.channels, s.outputs) <= 1 << 16 && fused_length(s, 64) <= 1 << 22 &&
         padded <= limit;
}

// A row's slice takes 512 bytes of shared memory for each word. A sweep holds two, and the edges'
// gradients one, with up to 528 bytes more.
FusedPlan plan_fused(const SweepShape& s, const Chip& chip, bool is_for_edges) {
  const int parts = s.dtype == DType::Float && !s.allows_tf32 ? 2 : 1;
  const auto fits = [&](int rows, int words) {
    return rows * (512 * words + (is_for_edges ? 528 : 512 * words + 2)) <= chip.shared_bytes;
  };
  int words = is_for_edges ? parts : 1;
  while (words < 4 && 16 * words / parts < s.channels && fits(32, 2 * words)) words *= 2;
  const int most = is_for_edges ? kFusedGradientRows : kFusedSweepRows;
  return {parts, words, fits(most, words) ? most : 32, has_few_edges(s.columns, s.edges),
          !is_for_edges && has_few_edges(s.rows, s.edges)};
}

// Fewer rows for each block, while that takes no more waves of blocks.
void spread_blocks(FusedPlan& plan, int64_t rows, const Chip& chip, const Overrides& overrides) {
  const auto waves = [&](int each) { return ceil_div(ceil_div(rows, each), chip.multiprocessors); };
  while (plan.block_rows > 16 && !overrides.forces("full_blocks") &&
         waves(plan.block_rows - 16) == waves(plan.block_rows))
    plan.block_rows -= 16;
}

// Whether one_cell is faster than patches on a GPU. Each further edge in a cell costs it another
// product. In float32 a product takes four times as long, and a block makes all of them in turn.
bool gathering_pays(const SweepShape& s) {
  if (s.edges > 2 * s.cells() * s.rows) return false;
  const bool rows_are_short = s.edges <= 20 * s.rows;
  if (s.dtype == DType::BFloat16) return rows_are_short || !s.has_weights;
  if (s.dtype != DType::Float) return true;
  const bool fills_the_chip = s.rows >= 1 << 15 && s.channels * s.outputs <= int64_t{128} * 128;
  return rows_are_short && (fills_the_chip || s.cells() * s.channels <= 1024);
}

Choice<SweepKernel> choose_kernel(const SweepShape& s, const Chip& chip,
                                  const Overrides& overrides) {
  if (!chip.is_gpu()) {
    // Patches add up the edges of one cell before their product, and need no copy of the filter.
    const bool pays = s.edges / s.cells() <= s.rows && s.rows >= (s.wants_filter ? 256 : 32) &&
                      s.channels + s.outputs > 8;
    const bool is_able =
        s.has_one_cell && s.channels <= 4 * int64_t{kOneCellRow};  // also one float32 sum
    return choose<SweepKernel>(
        overrides, {{SweepKernel::OneCell, "one_cell", is_able, pays}, {SweepKernel::Cpu, "cpu"}});
  }
  const auto [x, y, z] = s.size;
  const bool is_plain = s.dtype != DType::Double && s.motions == 0 && !s.has_basis;
  const bool tables_fit = can_tabulate(s, s.columns, chip);
  const bool tables_are_small = s.channels >= int64_t{4} * kTableOutputs &&
                                int64_t{4} * kTableOutputs * s.columns <= s.channels * s.rows;
  const bool gathers = is_plain && s.has_one_cell && chip.architecture >= 80 &&
                       s.cells() <= kOneCellCells && s.edges + s.rows < 2'000'000'000 &&
                       s.channels + s.outputs < 1 << 16;

  return choose<SweepKernel>(
      overrides,
      {{SweepKernel::OneCell, "one_cell", gathers, gathering_pays(s)},
       {SweepKernel::Table, "table",
        is_plain && !s.wants_filter && s.outputs <= kTableOutputs && tables_fit, tables_are_small},
       {SweepKernel::Narrow, "narrow",
        is_plain && s.channels <= kNarrowChannels && std::max({x, y, z}) <= kNarrowSide,
        !has_few_edges(s.rows, s.edges)},
       {SweepKernel::Fused, "fused", can_fuse(s)},
       {SweepKernel::Shared, "shared"}});
}

PatchLayout layout_for(SweepKernel kernel, const SweepShape& s, const Chip& chip) {
  const auto padded = [&](int64_t multiple) { return ceil_div(s.channels, multiple) * multiple; };
  const DType real = s.dtype == DType::Double ? DType::Double : DType::Float;
  if (kernel == SweepKernel::OneCell && !chip.is_gpu()) return {real, s.channels};
  if (kernel == SweepKernel::OneCell) return {s.dtype, padded(s.dtype == DType::Float ? 4 : 8)};
  if (kernel == SweepKernel::Cpu) return {real, padded(s.channels <= 4 ? 4 : 8)};

  return {real, padded(real == DType::Double ? 1 : 4)};
}

// The library's tiles of 128 rows then come out even over the multiprocessors.
int64_t library_rows(const Chip& chip, int64_t row_bytes) {
  const int64_t rows = std::max<int64_t>(1, chunk_bytes(chip) / row_bytes);
  const int64_t wave = int64_t{128} * chip.multiprocessors;
  return chip.is_gpu() && rows > wave ? rows - rows % wave : rows;
}

// A whole number of tiles on each multiprocessor, or of multiprocessors on each tile.
int64_t split_rows(const Chip& chip, int64_t row_bytes) {
  const int64_t rows = std::max<int64_t>(1, chunk_bytes(chip) / row_bytes);
  const int64_t tiles = rows / kSplitRows, even = chip.multiprocessors;
  if (tiles == 0) return rows;
  return kSplitRows * (tiles >= even ? tiles - tiles % even : even / ceil_div(even, tiles));
}

SweepPlan plan_rows(const SweepShape& s, const Chip& chip, const Overrides& overrides) {
  // About a thousand warps run at once.
  const int64_t share = s.edges / 1024;
  const int64_t longest = std::clamp<int64_t>(share, 1024, 32768);
  const int64_t patch_bytes = s.cells() * s.channels * real_bytes(s.dtype);
  // Below 65,536 rows the features fit in L2 whatever their order.
  return {.patches = {},
          .product = {},
          .layout = {},
          .fused = {},
          .rows = s.rows,
          .chunk_rows = s.rows,
          .is_ordered = chip.is_gpu() && ((s.rows >= 1 << 16 && s.edges >= 2 * s.rows) ||
                                          overrides.forces("ordered")),
          .has_table_by_column = false,
          .is_by_cells = false,
          .longest_row = longest,
          .piece = std::clamp<int64_t>(share, 256, longest),
          .pieces_at_once = overrides.capped(std::max<int64_t>(1, (64 << 20) / patch_bytes))};
}

}  // namespace

SweepPlan plan_sweep(const SweepShape& s, const Chip& chip, const Overrides& overrides) {
  SweepPlan plan = plan_rows(s, chip, overrides);
  plan.patches = choose_kernel(s, chip, overrides);
  const SweepKernel kernel = plan.patches.kernel;
  plan.layout = layout_for(kernel, s, chip);
  plan.product = {Product::Own, "own"};
  if (kernel == SweepKernel::Table) return plan;

  if (kernel == SweepKernel::Fused) {
    FusedPlan& fused = plan.fused = plan_fused(s, chip, false);
    if (fused.lists_rows) plan.rows = s.edges + 1, plan.is_ordered = false;
    // The filter's gradient needs a chunk's patches and values, of whole waves of blocks.
    const int64_t row_bytes =
        int64_t{2} * fused.parts * (fused_length(s, 16 * fused.words / fused.parts) + s.outputs);
    const int64_t wave = int64_t{fused.block_rows} * chip.multiprocessors;
    const int64_t bytes = s.has_basis ? 270 << 20 : 540 << 20;  // a basis is large itself
    const int64_t most = std::max<int64_t>(64, bytes / row_bytes);
    const int64_t rows = s.wants_filter && plan.rows > most
                             ? most - most % (most > wave ? wave : fused.block_rows)
                             : plan.rows;
    plan.chunk_rows = overrides.capped(rows);
    spread_blocks(fused, plan.chunk_rows, chip, overrides);
    return plan;
  }

  if (kernel == SweepKernel::OneCell) {
    if (chip.is_gpu()) {
      // A row holds up all of its tile.
      plan.longest_row = plan.piece = kOneCellRow;
      // Finding the rows' cells beforehand pays from 64 x 64 channels of 16 bits on.
      const int64_t work = s.channels * s.outputs * (s.dtype == DType::Float ? 4 : 1);
      const bool pays = plan.is_ordered && work >= 4096 && 4 * s.edges < 3 * s.cells() * s.rows;
      plan.is_by_cells = s.cells() <= 32 && (pays || overrides.forces("by_cells"));
      return plan;
    }
    // A thread's chunk has about 128 edges for each cell, unless its sums would then leave L2.
    const int64_t rows = std::min(128 * s.cells() / (s.edges / s.rows + 1), (1 << 16) / s.outputs);
    plan.chunk_rows =
        overrides.capped(std::clamp<int64_t>(rows, 1, ceil_div(s.rows, chip.multiprocessors)));
    return plan;
  }

  const int64_t length = s.cells() * plan.layout.width;
  plan.product = choose<Product>(
      overrides, {{Product::Split, "split",
                   chip.has_wgmma && plan.layout.dtype == DType::Float && length <= 1 << 28},
                  {Product::Library, "library"}});

  // A row takes its patch and its sums, and for the split product its values in two parts.
  const int64_t rows =
      plan.product.kernel == Product::Split
          ? split_rows(chip, 4 * (length + 3 * ceil_div(s.outputs, kSplitColumns) * kSplitColumns))
          : library_rows(chip, (length + s.outputs) * real_bytes(s.dtype));

  plan.chunk_rows = overrides.capped(std::min(rows, s.rows));
  return plan;
}

SweepPlan plan_edge_gradients(const SweepShape& s, const Chip& chip, const Overrides& overrides) {
  SweepPlan plan = plan_rows(s, chip, overrides);
  const bool has_grid = chip.is_gpu() && !s.has_basis;
  const bool by_row = s.channels <= kTableOutputs && can_tabulate(s, s.rows, chip);
  const bool by_column = s.outputs <= kTableOutputs && can_tabulate(s, s.columns, chip);
  plan.has_table_by_column = !by_row;
  plan.patches = choose<SweepKernel>(
      overrides, {{SweepKernel::Table, "table",
                   has_grid && s.dtype != DType::Double && s.columns > 0 && (by_row || by_column),
                   (by_row ? s.rows : s.columns) <= s.edges},
                  {SweepKernel::Fused, "fused", has_grid && can_fuse(s)},
                  {SweepKernel::Shared, chip.is_gpu() ? "shared" : "cpu"}});
  if (plan.patches.kernel != SweepKernel::Shared) {
    plan.product = {Product::Own, "own"};
    plan.fused = plan_fused(s, chip, true);
    plan.piece = 1024;
    spread_blocks(plan.fused, s.rows + ceil_div(s.edges, plan.piece), chip, overrides);
    return plan;
  }
  plan.product = {Product::Library, "library"};
  const int64_t row_bytes = (s.cells() * s.channels + s.outputs) * real_bytes(s.dtype);
  plan.chunk_rows = overrides.capped(std::min(library_rows(chip, row_bytes), s.rows));
  return plan;
}

std::string SweepPlan::describe() const {
  return std::string("continuous_conv: kernel=") + patches.name + " product=" + product.name +
         " rows=" + std::to_string(rows) + " chunks=" + std::to_string(ceil_div(rows, chunk_rows)) +
         (is_ordered ? " ordered" : "") + (is_by_cells ? " by_cells" : "");
}

}  // namespace torch_ops::continuous_conv
