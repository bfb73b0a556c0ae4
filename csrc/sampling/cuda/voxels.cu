#include <thrust/iterator/transform_iterator.h>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>

#include "neighbors/cuda/z_keys.cuh"
#include "sampling/voxels.h"

namespace torch_ops::sampling {
namespace {

using Box = neighbors::Box<float>;

struct Cell {
  float at[3];
};

struct BoxOf {
  __host__ __device__ Box operator()(const Cell& cell) const {
    const auto [x, y, z] = cell.at;
    return {{x, y, z}, {x, y, z}};
  }
};

struct Join {
  __device__ Box operator()(const Box& a, const Box& b) const { return a.joined(b); }
};

// Where the voxels' coordinates and the cloud fit in 32 bits, a radix sort gives the same order in
// a third of the time. Returns whether they do.
bool mark_by_keys(const CudaContext& context, const neighbors::SearchParams& cells,
                  const VoxelParams& p) {
  const auto count = static_cast<int>(p.points);
  Box* found = context.scratch<Box>(1);
  run_cub(context, [&](void* scratch, size_t& bytes) {
    const auto boxes =
        thrust::make_transform_iterator(static_cast<const Cell*>(cells.points.positions), BoxOf{});
    return cub::DeviceReduce::Reduce(scratch, bytes, boxes, found, count, Join{}, Box{},
                                     context.stream);
  });
  const Box box = fetch(context, found);
  const int cloud_bits =
      std::bit_width<uint64_t>(greater<int64_t>(cells.points.members.rows - 1, 0));
  int bits = 1;
  while (bits <= 10 && !neighbors::ZGrid<float>(box, bits).parts_integers()) ++bits;
  if (3 * bits + cloud_bits > 32) return false;

  auto* keys = context.scratch<uint32_t>(2 * p.points);
  auto* numbers = context.scratch<int32_t>(p.points);
  for_each(context, count,
           [=, grid = neighbors::ZGrid<float>(box, bits),
            load = neighbors::LoadPoints<float>(cells, neighbors::kBadPoint,
                                                nullptr)] __device__(int64_t i) {
             const neighbors::Point<float> point = load.read(i);
             uint32_t key = point.cloud << 3 * bits;
             for (int a = 0; a < 3; ++a) key |= neighbors::spread(grid.cell(point, a)) << (2 - a);
             keys[i] = key, numbers[i] = point.index;
           });
  uint32_t* sorted = keys + count;
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted, numbers, p.index, count, 0,
                                           3 * bits + cloud_bits, context.stream);
  });
  for_each(context, count,
           [=] __device__(int64_t i) { p.before[i] = i == 0 || sorted[i] != sorted[i - 1]; });
  return true;
}

}  // namespace

void find_cells(const CudaContext& context, const CellParams& p) {
  launch_find_cells(context, p);
}

void mark_voxels(const CudaContext& context, const neighbors::SearchParams& cells,
                 const VoxelParams& p) {
  const bool is_worth_a_wait = cells.dtype == DType::Float && p.points >= 1 << 18;
  if (!is_worth_a_wait || !mark_by_keys(context, cells, p)) mark_sorted_points(context, cells, p);
}

void split_voxels(const CudaContext& context, const VoxelParams& p, int64_t* splits) {
  for_each(context, p.points + 1, SplitVoxels{p, splits});
}

}  // namespace torch_ops::sampling
