#include "sampling/voxels.h"

#include "common/cuda/launch.cuh"

namespace torch_ops::sampling {

void find_cells(const CudaContext& context, const CellParams& p) {
  launch_find_cells(context, p);
}

void mark_voxels(const CudaContext& context, const VoxelParams& p) {
  dispatch<float, double>(p.dtype,
                          [&]<class T>(T) { for_each(context, p.points, MarkVoxels<T>{p}); });
}

void split_voxels(const CudaContext& context, const VoxelParams& p, int64_t* splits) {
  for_each(context, p.points + 1, SplitVoxels{p, splits});
}

}  // namespace torch_ops::sampling
