// What happens to one point on its way into a voxel, on either device.
#pragma once

#include "neighbors/tree.h"
#include "sampling/kernels.h"

namespace torch_ops::sampling {

template <class T, class Cell>
struct FindCell {
  static constexpr double kLimit = sizeof(Cell) == 4 ? 0x1p24 : std::numeric_limits<double>::max();

  CellParams p;

  TORCH_OPS_HD void operator()(int64_t i) const {
    for (int a = 0; a < 3; ++a) {
      const double x =
          a < p.axes ? static_cast<const T*>(p.positions)[i * p.axes + a] / p.sizes[a] : 0;
      const bool fits = std::fabs(x) <= kLimit;
      if (!fits) report_fault(p.inexact, i);
      static_cast<Cell*>(p.cells)[3 * i + a] =
          static_cast<Cell>(fits ? std::floor(x) + 0 : 0);  // not -0
    }
  }
};

template <class T>
struct MarkVoxels {
  VoxelParams p;
  const neighbors::Point<T>* sorted;

  TORCH_OPS_HD void operator()(int64_t i) const {
    const auto &point = sorted[i], &last = sorted[i > 0 ? i - 1 : 0];
    bool is_first = i == 0 || point.cloud != last.cloud;
    for (int a = 0; a < 3; ++a) is_first |= point.at[a] != last.at[a];
    p.index[i] = point.index;
    p.before[i] = is_first ? 1 : 0;
  }
};

// It also takes the position past the last.
struct SplitVoxels {
  VoxelParams p;
  int64_t* splits;

  TORCH_OPS_HD void operator()(int64_t i) const {
    if (i == p.points || p.before[i + 1] != p.before[i]) splits[p.before[i]] = i;
  }
};

template <class Context>
void launch_find_cells(const Context& context, const CellParams& p) {
  dispatch<float, double>(p.dtype, [&]<class T>(T) {
    if (p.cells_dtype == DType::Float) return for_each(context, p.points, FindCell<T, float>{p});
    for_each(context, p.points, FindCell<T, double>{p});
  });
}

template <class Context>
void mark_sorted_points(const Context& context, const neighbors::SearchParams& cells,
                        const VoxelParams& p) {
  dispatch<float, double>(cells.dtype, [&]<class T>(T) {
    for_each(
        context, p.points,
        MarkVoxels<T>{p, static_cast<const neighbors::Point<T>*>(sort_points(context, cells))});
  });
}

}  // namespace torch_ops::sampling
