// Making a coarser cloud: farthest points, and voxels. Both stand on the search's sorted points.
#pragma once

#include "neighbors/kernels.h"

namespace torch_ops::sampling {

// The positions and the index are on the device, and all else on the host.
struct FarthestParams {
  DType dtype;            // Float or Double
  const void* positions;  // [points, 3]
  int64_t clouds;
  const int64_t* splits;      // [clouds + 1], checked
  const int64_t* out_splits;  // [clouds + 1]; no cloud gives more than it has
  const int64_t* starts;      // [clouds], within each cloud
  int64_t* index;             // [out_splits[clouds]]
  // The first point that is not finite, and the first cloud in which a sample was picked by a
  // distance beyond the type's range.
  int64_t* bad_point;
  int64_t* out_of_range;
};

void farthest_points(const CpuContext&, const FarthestParams&);
void farthest_points(const CudaContext&, const FarthestParams&);

// For a sample of a cloud that has extreme coordinates. float64 has no fallback, and so takes a
// distance of 0 for a duplicate's.
template <class T>
TORCH_OPS_HD bool is_out_of_range(T distance) {
  using Limits = std::numeric_limits<T>;
  return distance >= Limits::max() ||
         (distance < Limits::min() && (sizeof(T) == 4 || distance != 0));
}

// The coordinates of each point's voxel. A cloud of fewer axes gets zeros.
struct CellParams {
  DType dtype;
  const void* positions;  // [points, axes]
  int64_t points;
  int axes;
  double sizes[3];
  DType cells_dtype;
  void* cells;       // [points, 3]
  int64_t* inexact;  // the first point whose coordinates that type cannot hold
};

void find_cells(const CpuContext&, const CellParams&);
void find_cells(const CudaContext&, const CellParams&);

struct VoxelParams {
  int64_t points;
  int32_t* index;   // [points]: the members, voxel by voxel
  int64_t* before;  // [points + 1]
};

// Sorts `cells`, the points at their voxels' coordinates. Writes the index, and into `before` a 1
// for each voxel's first member and else 0.
void mark_voxels(const CpuContext&, const neighbors::SearchParams& cells, const VoxelParams&);
void mark_voxels(const CudaContext&, const neighbors::SearchParams& cells, const VoxelParams&);

// Once `before` holds the sums of those marks. splits: [voxels + 1].
void split_voxels(const CpuContext&, const VoxelParams&, int64_t* splits);
void split_voxels(const CudaContext&, const VoxelParams&, int64_t* splits);

}  // namespace torch_ops::sampling
