// Chooses the patch kernel, and holds the one for any filter, which sums in shared memory.
//
// A block takes a tile of one row's patch; lanes are channels. The eight cells around an edge all
// differ in the parities of their x, y and z, so each of eight warps owns the cells of one parity
// and adds to them without atomics or barriers.
#include "common/cuda/launch.cuh"
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kParities = 8;
constexpr int kTileCells = 128;
constexpr int kBatch = 64;

template <class A>
__global__ void __launch_bounds__(kParities* kWarp)
    shared_patches_kernel(const __grid_constant__ PatchParams p, int channel_tiles,
                          int cell_tiles) {
  __shared__ A tile[kTileCells * kWarp];
  __shared__ A weights[kParities][kBatch];
  __shared__ int cells[kParities][kBatch];  // within the tile, or -1
  __shared__ int32_t columns[kBatch];

  const Geometry& g = p.geometry;
  const int64_t channel = block::id() % channel_tiles * kWarp + lane_id();
  const int first_cell = block::id() / channel_tiles % cell_tiles * kTileCells;
  const int tile_cells = min(kTileCells, g.cells() - first_cell);
  const int64_t n = block::id() / channel_tiles / cell_tiles;
  const int warp = block::thread_id() / kWarp;
  const Row row = g.lists.row(p.chunk[n]);
  block::fill(tile, tile_cells * kWarp, row.valid ? A{0} : poison<A>());

  for (int64_t first = row.begin; first < row.end; first += kBatch) {
    const auto count = static_cast<int>(lesser<int64_t>(kBatch, row.end - first));
    if (const int e = block::thread_id(); e < count) {
      const Edge<A> edge = read_edge<A>(g, p.chunk[n], first + e);
      const Sample<A> sample = sample_of(g, edge);
      const Corners<A> corners(g, sample.t);
      const auto parity = [](A t) { return static_cast<int>(floor(t)) & 1; };
      const int lowest = parity(sample.t.x) | parity(sample.t.y) << 1 | parity(sample.t.z) << 2;
      columns[e] = edge.column;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const int cell = corners.cell(c) - first_cell;
        cells[c ^ lowest][e] = corners.weight(c) != 0 && cell < tile_cells ? cell : -1;
        weights[c ^ lowest][e] = corners.weight(c) * sample.weight;
      }
    }
    __syncthreads();
#pragma unroll 4
    for (int e = 0; e < count; ++e) {
      const bool known = columns[e] >= 0 && channel < p.features.channels;
      const A value =
          known ? static_cast<const A*>(p.features.data)[columns[e] * p.features.channels + channel]
                : 0;
      if (cells[warp][e] >= 0) tile[cells[warp][e] * kWarp + lane_id()] += weights[warp][e] * value;
    }
    __syncthreads();
  }

  __syncthreads();
  if (channel >= p.layout.width) return;
  A* out = static_cast<A*>(p.patches) + (n * g.cells() + first_cell) * p.layout.width + channel;
  for (int cell = warp; cell < tile_cells; cell += kParities)
    out[cell * p.layout.width] = tile[cell * kWarp + lane_id()];
}

}  // namespace

PatchLayout patch_layout(const CudaContext& context, DType dtype, int64_t channels) {
  if (dtype == DType::Double) return {dtype, channels};
  if (dtype == DType::BFloat16 && channels > 4 && context.chip.architecture >= 80)
    return {dtype, ceil_div(channels, 8) * 8};
  // float16 patches would overflow where the result need not. Four channels are faster in float32.
  return {DType::Float, ceil_div(channels, 4) * 4};
}

void build_patches(const CudaContext& context, const PatchParams& p) {
  if (p.layout.dtype == DType::BFloat16) return build_bfloat16_patches(context, p);
  if (p.layout.dtype == DType::Float) {
    if (takes_narrow_patches(p)) return build_narrow_patches(context, p);
    if (takes_sorted_patches(p)) return build_sorted_patches(context, p);
  }
  const auto channel_tiles = static_cast<int>(ceil_div(p.layout.width, kWarp));
  const auto cell_tiles = static_cast<int>(ceil_div(p.geometry.cells(), kTileCells));
  dispatch<float, double>(p.features.dtype, [&]<class T>(T) {
    launch(context, shared_patches_kernel<T>,
           {p.chunk.size * channel_tiles * cell_tiles, kParities * kWarp}, p, channel_tiles,
           cell_tiles);
  });
}

}  // namespace torch_ops::continuous_conv
