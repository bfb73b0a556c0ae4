// float32 patches of up to four channels, for filters of up to 4 x 4 x 4 cells. A warp takes one
// row.
//
// An edge adds an outer product: its 16 weights in the plane times its 4 weights
// along z times its 4 features. Each lane writes both factors for one edge. Then the halves of the
// warp take alternate edges, and each lane sums the 4 x 4 values of one z and one y.
#include "common/cuda/launch.cuh"
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kWarps = 4;
constexpr int kSide = 4;
static_assert(kSide == kNarrowSide && kNarrowChannels == 4);
constexpr int kRun = 4 * kWarp;  // edges that are summed apart, so that a row keeps its digits
using Quad = Pack<float, 4>;

struct Factors {
  Quad in_plane[kSide];  // [y][x]
  Quad along_z[kSide];   // [z][channel]
  Quad padding;          // spreads the lanes' stores over the banks
};

// Writes the patch of some edges of the chunk's n-th row, or adds it to what this warp wrote
// before.

__device__ void sum_run(const PatchParams& p, int64_t n, int64_t i, Row row, bool adds,
                        Factors* factors) {
  const Geometry& g = p.geometry;
  const Vector<float> centre = row_position<float>(g, i);
  const int half = lane_id() / 16, z = lane_id() / kSide % kSide, y = lane_id() % kSide;

  float sums[kSide][4] = {};
  if (!row.valid) sums[0][0] = poison<float>();
  for (int64_t first = row.begin; first < row.end; first += kWarp) {
    const auto count = static_cast<int>(lesser<int64_t>(kWarp, row.end - first));
    Quad features{};
    Sample<float> sample{};
    if (lane_id() < count) {
      const auto raw = fetch_edge<float>(g, fetch_link(g, first + lane_id()));
      if (raw.column >= 0) features = static_cast<const Quad*>(p.features.data)[raw.column];
      sample = sample_of(g, edge_of(g, i, centre, raw));
    }
    __syncwarp();
#pragma unroll
    for (int a = 0; a < kSide; ++a) {
      const float across = sample.weight * hat(sample.t.y - a);
      const float up = hat(sample.t.z - a);
      Quad in_plane, along_z;
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        in_plane.at[b] = across * hat(sample.t.x - b);
        along_z.at[b] = up * features.at[b];
      }
      factors[lane_id()].in_plane[a] = in_plane;
      factors[lane_id()].along_z[a] = along_z;
    }
    __syncwarp();
    // Lanes without an edge wrote zeros.
#pragma unroll
    for (int e = 0; e < kWarp; e += 2) {
      if (e % 4 == 0 && e >= count) break;
      const Quad left = factors[e + half].in_plane[y];
      const Quad right = factors[e + half].along_z[z];
#pragma unroll
      for (int at = 0; at < 16; ++at) sums[at / 4][at % 4] += left.at[at / 4] * right.at[at % 4];
    }
  }

  // Each half finishes the cells whose x has its parity.
  Quad* line = static_cast<Quad*>(p.patches) + n * g.cells() + (z * g.size[1] + y) * g.size[0];
#pragma unroll
  for (int x = 0; x < kSide; x += 2) {
    Quad total;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float even = sums[x][c], odd = sums[x + 1][c];
      total.at[c] =
          (half == 0 ? even : odd) + __shfl_xor_sync(kAllLanes, half == 0 ? odd : even, 16);
    }
    if (z >= g.size[2] || y >= g.size[1] || x + half >= g.size[0]) continue;
    Quad& out = line[x + half];
    const Quad before = adds ? out : Quad{};
    for (int c = 0; c < 4; ++c) total.at[c] += before.at[c];
    out = total;
  }
}

__global__ void __launch_bounds__(kWarps* kWarp, 7)
    narrow_patches_kernel(const __grid_constant__ PatchParams p) {
  __shared__ Factors factors[kWarps][kWarp];
  start_dependents();
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.chunk.size) return;
  const int64_t i = p.chunk[n];
  const Row row = p.geometry.short_row(i);
  // The usual row has a copy of the code to itself, which holds no state of the loop.
  if (row.size() <= kRun) return sum_run(p, n, i, row, false, factors[threadIdx.x / kWarp]);
  for (int64_t first = row.begin; first < row.end; first += kRun) {
    sum_run(p, n, i, {first, lesser(first + kRun, row.end), row.valid}, first > row.begin,
            factors[threadIdx.x / kWarp]);
  }
}

}  // namespace

void build_narrow_patches(const CudaContext& context, const PatchParams& p) {
  launch(context, narrow_patches_kernel, {ceil_div(p.chunk.size, kWarps), kWarps * kWarp}, p);
}

}  // namespace torch_ops::continuous_conv
