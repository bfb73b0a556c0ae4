#include "sampling/voxels.h"

#include "common/cpu/parallel.h"

namespace torch_ops::sampling {

void find_cells(const CpuContext& context, const CellParams& p) {
  launch_find_cells(context, p);
}

void mark_voxels(const CpuContext& context, const neighbors::SearchParams& cells,
                 const VoxelParams& p) {
  mark_sorted_points(context, cells, p);
}

void split_voxels(const CpuContext& context, const VoxelParams& p, int64_t* splits) {
  for_each(context, p.points + 1, SplitVoxels{p, splits});
}

}  // namespace torch_ops::sampling
