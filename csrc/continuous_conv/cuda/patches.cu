// Launches the plan's kernel for patches, and holds the one for any filter: a block for each tile.
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/cuda/patch_tile.cuh"

namespace torch_ops::continuous_conv {
namespace {

template <class A>
__global__ void __launch_bounds__(PatchTiles::kThreads, sizeof(A) == 4 ? 6 : 4)
    shared_patches_kernel(const __grid_constant__ PatchParams p, PatchTiles tiles) {
  const Geometry& g = p.geometry;
  const int64_t n = block::id() / tiles.count;
  tiles.sum<A>(g, p.features, p.chunk[n], g.short_row(p.chunk[n]), block::id() % tiles.count,
               static_cast<A*>(p.patches) + n * g.cells() * tiles.width);
}

}  // namespace

void build_patches(const CudaContext& context, const PatchParams& p) {
  if (p.kernel == SweepKernel::Narrow) return build_narrow_patches(context, p);

  const PatchTiles tiles(p.geometry, p.layout.width);
  dispatch<float, double>(p.features.dtype, [&]<class T>(T) {
    launch(context, shared_patches_kernel<T>, {p.chunk.size * tiles.count, PatchTiles::kThreads}, p,
           tiles);
  });
}

}  // namespace torch_ops::continuous_conv
