// bfloat16 patches as a product on tensor cores: weights [cells, edges] x features [edges,
// channels].
//
// A block of two warps takes 64 cells and 64 channels of one row's patch, 64 edges at a time. Each
// thread maps one edge and writes its eight weights into a row of zeros in shared memory, while the
// features arrive there by cp.async. Then each warp multiplies for 32 of the cells.
#include "common/cuda/cp_async.cuh"
#include "common/cuda/mma.cuh"
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr int kSide = 64;
constexpr int kStep = 16;   // the edges in one mma.m16n8k16
constexpr int kChunks = 8;  // of 8 elements, in a row of a Matrix
using Chunk8 = Pack<BFloat16, 8>;

// Each row has its chunks in another order, so that ldmatrix meets no bank twice.
struct Matrix {
  Chunk8 chunks[kSide][kChunks];

  __device__ Chunk8& at(int row, int chunk) { return chunks[row][chunk ^ row % kChunks]; }
};

// Eight lanes fetch the features of one edge. `column` is that of this thread's edge, or -1.
__device__ void fetch_features(const PatchParams& p, int32_t column, int first_channel,
                               Matrix& features) {
  const int channels = static_cast<int>(p.features.channels);
  const int chunk = lane_id() % kChunks;
  const int channel = first_channel + 8 * chunk;
#pragma unroll
  for (int first = 0; first < kWarp; first += kWarp / kChunks) {
    const int owner = first + lane_id() / kChunks;
    const int32_t source = __shfl_sync(kAllLanes, column, owner);
    const bool exists = source >= 0 && channel < channels;
    const int64_t at = exists ? int64_t{source} * channels + channel : 0;
    copy_async(&features.at(threadIdx.x - lane_id() + owner, chunk),
               static_cast<const BFloat16*>(p.features.data) + at, exists);
  }
}

__device__ void scatter_weights(const Geometry& g, int64_t i, int64_t k, int first_cell,
                                Matrix& weights) {
  const Sample<float> sample = sample_of(g, read_edge<float>(g, i, k));
  const Corners<float> corners(g, sample.t);
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const unsigned cell = corners.cell(c) - first_cell;
    if (corners.weight(c) != 0 && cell < kSide) {
      weights.at(threadIdx.x, cell / 8).at[cell % 8] = BFloat16(corners.weight(c) * sample.weight);
    }
  }
}

// A warp's part of the patch: two blocks of 16 cells by eight of 8 channels.
struct Sums {
  float at[2][kChunks][4];

  __device__ void add(Matrix& weights, Matrix& features, int edges, int channels) {
    const int block = lane_id() / 8;
    for (int first = lane_id() % 8; first - lane_id() % 8 < edges; first += kStep) {
      Fragment a[2];
#pragma unroll
      for (int m = 0; m < 2; ++m)
        a[m] = load_transposed(
            &weights.at(first + block / 2 * 8, threadIdx.x / kWarp * 4 + 2 * m + block % 2));
#pragma unroll
      for (int n = 0; n < kChunks; n += 2) {
        if (8 * n >= channels) break;
        const Fragment b = load_transposed(&features.at(first + block % 2 * 8, n + block / 2));
#pragma unroll
        for (int m = 0; m < 2; ++m) mma(at[m][n], a[m], b.at), mma(at[m][n + 1], a[m], b.at + 2);
      }
    }
  }

  // Through shared memory, so that the stores are whole lines.
  __device__ void store(Matrix& staged, BFloat16* out, int width, int cells, int channels) const {
    const int first_cell = threadIdx.x - lane_id();
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
#pragma unroll
      for (int n = 0; n < kChunks; ++n) {
        const float* pair = at[eight / 2][n] + eight % 2 * 2;
        Chunk8& chunk = staged.at(first_cell + 8 * eight + lane_id() / 4, n);
        reinterpret_cast<Pack<BFloat16, 2>*>(&chunk)[lane_id() % 4] = {BFloat16(pair[0]),
                                                                       BFloat16(pair[1])};
      }
    }
    __syncwarp();
    const int chunk = lane_id() % kChunks;
#pragma unroll
    for (int first = 0; first < kWarp; first += kWarp / kChunks) {
      const int cell = first_cell + first + lane_id() / kChunks;
      if (cell < cells && 8 * chunk < channels)
        reinterpret_cast<Chunk8*>(out + int64_t{cell} * width)[chunk] = staged.at(cell, chunk);
    }
  }
};

__global__ void __launch_bounds__(kSide, 8)
    bfloat16_patches_kernel(const __grid_constant__ PatchParams p, unsigned channel_tiles,
                            unsigned cell_tiles) {
  __shared__ Matrix weights;   // [edges, cells]
  __shared__ Matrix features;  // [edges, channels]
  const Geometry& g = p.geometry;
  const int first_channel = blockIdx.x % channel_tiles * kSide;
  const int first_cell = blockIdx.x / channel_tiles % cell_tiles * kSide;
  const int64_t n = blockIdx.x / channel_tiles / cell_tiles;
  const int width = static_cast<int>(p.layout.width);
  const int64_t i = p.chunk[n];
  const Row row = g.short_row(i);

  Sums sums{};
  if (!row.valid) sums.at[0][0][0] = poison<float>();
  for (int64_t first = row.begin; first < row.end; first += kSide) {
    const int64_t k = first + threadIdx.x;
    const auto column = static_cast<int32_t>(k < row.end ? g.lists.column(k) : -1);
    fetch_features(p, column, first_channel, features);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) weights.at(threadIdx.x, chunk) = {};
    if (k < row.end) scatter_weights(g, i, k, first_cell, weights);
    wait_for_copies();
    __syncthreads();
    sums.add(weights, features, static_cast<int>(lesser<int64_t>(kSide, row.end - first)),
             width - first_channel);
    __syncthreads();
  }
  auto* out =
      static_cast<BFloat16*>(p.patches) + (n * g.cells() + first_cell) * width + first_channel;
  sums.store(weights, out, width, g.cells() - first_cell, width - first_channel);
}

}  // namespace

void build_bfloat16_patches(const CudaContext& context, const PatchParams& p) {
  const int64_t channel_tiles = ceil_div(p.layout.width, kSide);
  const int64_t cell_tiles = ceil_div(p.geometry.cells(), kSide);
  launch(context, bfloat16_patches_kernel, {p.chunk.size * cell_tiles * channel_tiles, kSide}, p,
         channel_tiles, cell_tiles);
}

}  // namespace torch_ops::continuous_conv
