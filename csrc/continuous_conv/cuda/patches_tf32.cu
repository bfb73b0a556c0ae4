// A row's patch is the product of its interpolation weights [cells, edges] with its neighbours'
// features [edges, channels]. A warp takes one row and multiplies them with mma.m16n8k8 in TF32,
// eight edges at a step. The weights never exist in memory: each lane makes its own from hat
// functions.
//
// The warp keeps one tile of the patch in registers: 4 planes of z, 16 cells of each plane, and
// kBlocks blocks of 8 channels. With lane = 4 group + member, a lane supplies edges `member` and
// `member + 4`, for cells `group` and `group + 8` and for column `group` of each block. It receives
// the same two cells, for columns 2 member and 2 member + 1.
#include "common/cuda.cuh"
#include "continuous_conv/cuda/patches_mma.h"
#include "continuous_conv/edges.h"

namespace torch_ops {
namespace {

constexpr int kWarps = 4;
constexpr int kStaged = 128;  // a row of up to this many edges is mapped once for all its tiles
constexpr int kStep = 8;
constexpr int kPlanes = 4;
constexpr int kCells = 16;
constexpr int kColumns = 8;

struct Staged {
  Sample<float> samples[kStaged];
  int32_t columns[kStaged + kStep];  // -1 past the end, for one step more than there are samples
};

__device__ void mma(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#else
  __trap();
#endif
}

// Both round to TF32's 11 bits. The tensor core ignores the other 13, so the quick one leaves
// rubbish there: it adds half a unit in the last place, and keeps a NaN.
__device__ float round_quickly(float x) {
  return fmaf(__uint_as_float(__float_as_uint(x) & 0xff800000U), 0x1p-11F, x);
}
__device__ float high_part(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000U) & 0xffffe000U);
}

__device__ float hat(float t, float cell) {
  return __saturatef(1 - fabsf(t - cell));
}

__device__ void stage(const Geometry& g, int64_t i, int64_t first, int count, Staged& staged) {
  __syncwarp();
  for (int e = lane_id(); e < (count + kStep - 1) / kStep * kStep + kStep; e += kWarp) {
    int32_t column = -1;
    Sample<float> sample{};
    if (e < count) {
      const Edge<float> edge = read_edge<float>(g, i, first + e);
      column = edge.column;
      sample = sample_of(g, edge);
    }
    staged.columns[e] = column;
    if (e < kStaged) staged.samples[e] = sample;
  }
  __syncwarp();
}

template <class T, int kBlocks>
struct Tile {
  using Features = Pack<T, kBlocks>;

  const PatchParams& p;
  bool packed;  // whether a lane's features can be loaded as one
  int first_plane;
  int first_cell;
  int first_channel;
  float sums[kPlanes][kBlocks][4];

  __device__ static int group() { return lane_id() / 4; }
  __device__ static int member() { return lane_id() % 4; }

  // A column stands for kBlocks consecutive channels, one in each block. They are dealt out so that
  // the four members of a group store 64 consecutive bytes at a time.
  __device__ int channel_of(int column) const {
    return first_channel + kBlocks * (kBlocks > 1 ? column % 2 * 4 + column / 2 : column);
  }

  __device__ Features fetch(int32_t column) const {
    const int channel = channel_of(group());
    const int channels = static_cast<int>(p.features.channels);
    Features features{};
    if (column < 0 || channel >= channels) return features;
    const T* from = static_cast<const T*>(p.features.data) + int64_t{column} * channels + channel;
    if (kBlocks > 1 && packed) return *reinterpret_cast<const Features*>(from);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (channel + b < channels) features.at[b] = from[b];
    }
    return features;
  }

  __device__ void clear(float value) {
#pragma unroll
    for (int at = 0; at < kPlanes * kBlocks * 4; ++at)
      sums[at / (kBlocks * 4)][at / 4 % kBlocks][at % 4] = value;
  }

  // float32 takes three products of high and low parts. The tensor core truncates as it sums, so
  // each step starts from zero and is added with proper rounding.
  __device__ static void multiply(float (&sums)[kBlocks][4], const float (&weights)[4],
                                  const float (&high)[kBlocks][2], const float (&low)[kBlocks][2]) {
    constexpr bool kSplit = std::is_same_v<T, float>;
    float weights_high[4];
    float weights_low[4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      weights_high[at] = kSplit ? high_part(weights[at]) : round_quickly(weights[at]);
      weights_low[at] = weights[at] - weights_high[at];
    }
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      float step[4] = {};
      if constexpr (kSplit) {
        mma(step, weights_low, high[b]);
        mma(step, weights_high, low[b]);
      }
      mma(step, weights_high, high[b]);
#pragma unroll
      for (int at = 0; at < 4; ++at) sums[b][at] += step[at];
    }
  }

  __device__ void add(const Staged& staged, int count) {
    const int* size = p.geometry.size;
    float cell_x[2];
    float cell_y[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int cell = first_cell + group() + 8 * half;
      cell_x[half] = static_cast<float>(cell % size[0]);
      cell_y[half] = static_cast<float>(cell / size[0]);
    }

    // Each step's features are fetched during the step before.
    Features next[2] = {fetch(staged.columns[member()]), fetch(staged.columns[member() + 4])};
    for (int first = 0; first < count; first += kStep) {
      float high[kBlocks][2];
      float low[kBlocks][2];
      float in_plane[4];
      float z[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int e = first + member() + 4 * side;
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const float value = widen(next[side].at[b]);
          high[b][side] = std::is_same_v<T, float> ? high_part(value) : value;
          low[b][side] = value - high[b][side];
        }
        next[side] = fetch(staged.columns[e + kStep]);
        const Sample<float> sample = staged.samples[e];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          in_plane[2 * side + half] =
              sample.weight * hat(sample.t.x, cell_x[half]) * hat(sample.t.y, cell_y[half]);
        }
        z[side] = sample.t.z - static_cast<float>(first_plane);
      }
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        float weights[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) weights[at] = in_plane[at] * hat(z[at / 2], plane);
        multiply(sums[plane], weights, high, low);
      }
    }
  }

  __device__ void store(float* patch) const {
    constexpr int kRun = lesser(2 * kBlocks, 4);  // channels in one store
    const int* size = p.geometry.size;
    const int width = static_cast<int>(p.layout.width);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int cell = first_cell + group() + 8 * half;
        if (first_plane + plane >= size[2] || cell >= size[0] * size[1]) continue;
        float* out = patch + int64_t{(first_plane + plane) * size[0] * size[1] + cell} * width;
#pragma unroll
        for (int first = 0; first < 2 * kBlocks; first += kRun) {
          const int channel = channel_of(2 * member() + first / kBlocks);
          Pack<float, kRun> run;
#pragma unroll
          for (int c = 0; c < kRun; ++c)
            run.at[c] = sums[plane][(first + c) % kBlocks][2 * half + (first + c) / kBlocks];
          if (channel < width) *reinterpret_cast<Pack<float, kRun>*>(out + channel) = run;
        }
      }
    }
  }
};

template <class T, int kBlocks>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    tf32_patches_kernel(const __grid_constant__ PatchParams p, bool packed) {
  __shared__ Staged of_warp[kWarps];
  Staged& staged = of_warp[threadIdx.x / kWarp];
  const int64_t n = global_thread_id() / kWarp;
  if (n >= p.chunk.size) return;
  const Geometry& g = p.geometry;
  const int64_t i = p.chunk[n];
  const Row row = g.lists.row(i);

  Tile<T, kBlocks> tile{p, packed};
  bool is_staged = false;
  for (tile.first_plane = 0; tile.first_plane < g.size[2]; tile.first_plane += kPlanes) {
    for (tile.first_cell = 0; tile.first_cell < g.size[0] * g.size[1]; tile.first_cell += kCells) {
      for (tile.first_channel = 0; tile.first_channel < p.layout.width;
           tile.first_channel += kBlocks * kColumns) {
        tile.clear(row.valid ? 0 : poison<float>());
        for (int64_t first = row.begin; first < row.end; first += kStaged) {
          const auto count = static_cast<int>(lesser<int64_t>(kStaged, row.end - first));
          if (!is_staged) stage(g, i, first, count, staged);
          is_staged = row.size() <= kStaged;
          tile.add(staged, count);
        }
        tile.store(static_cast<float*>(p.patches) + n * g.cells() * p.layout.width);
      }
    }
  }
}

}  // namespace

bool has_mma_patches() {
  return compiled_architecture(tf32_patches_kernel<float, 1>) >= 80;
}

int64_t tf32_patch_width(int64_t channels) {
  const int run = channels <= kColumns ? 2 : 4;
  return ceil_div(channels, run) * run;
}

void build_tf32_patches(const CudaContext& context, const PatchParams& p) {
  dispatch<Half, float>(p.features.dtype, [&]<class T>(T) {
    const bool packed = p.features.channels % 4 == 0 && is_aligned<Pack<T, 4>>(p.features.data);
    launch(context,
           p.layout.width <= kColumns ? tf32_patches_kernel<T, 1> : tf32_patches_kernel<T, 4>,
           {ceil_div(p.chunk.size, kWarps), kWarps * kWarp}, p, packed);
  });
}

}  // namespace torch_ops
