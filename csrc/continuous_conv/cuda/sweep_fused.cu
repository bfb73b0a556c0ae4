// A bfloat16 sweep on Hopper whose patches never leave the multiprocessor.
//
// A block takes tiles of 48 rows. Each of its 16 warps maps the edges of three rows once, and keeps
// them in shared memory. Then the patches are made in slices of 64 cells by 32 channels:
//   1. each warp multiplies weights [cells, edges] by features [edges, channels] for its rows, with
//      mma.sync, and leaves the result in shared memory;
//   2. each warpgroup multiplies a part of the filter, which it reads from L2 into registers, by
//      all 48 patches, with wgmma.
// Each tile reads the whole filter, so a tile is as large as shared memory allows.
#include "common/hopper.cuh"
#include "continuous_conv/cuda/bfloat16.cuh"
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/edges.h"

namespace torch_ops {
namespace {

constexpr int kWarps = 16;
constexpr int kWarpRows = 3;
constexpr int kRows = kWarps * kWarpRows;
constexpr int kCells = 64;
constexpr int kChannels = 32;
constexpr int kOutputs = 64;     // of a warpgroup
constexpr int kKept = 176;       // a warp with more edges keeps them in global memory
constexpr int kPassEdges = 512;  // a longer row makes its tile take several passes
constexpr int kBatchCells = 4;
constexpr int kBatchSteps = kBatchCells * kChannels / 16;
constexpr int kFractionBits = 12;
constexpr int kMaxSide = (1 << (16 - kFractionBits)) - 2;

// A mapped edge. It has t + 1 in fixed point, which is 16 times as fine as bfloat16's weights.
struct Record {
  uint32_t xy;
  uint32_t z_weight;
  int32_t column;
};

// A row's edges in this pass.
struct RowHead {
  int64_t begin;
  int32_t row;   // -1 past the end
  int16_t size;  // -1 for broken splits
  int16_t first_record;
};

struct alignas(1024) Shared {
  union {
    // Lines of two cells, swizzled by row. While a row is summed, its lines hold the weights of 32
    // edges, swizzled by edge.
    Fragment patches[kCells / 2][kRows][8];
    float sums[kWarps / 4][kRows][kOutputs + 4];
  };
  Record records[kWarps][kKept];
  RowHead heads[kRows];
};

// A batch of the filter, in the order in which a warpgroup's threads hold it.
struct FilterBatch {
  Fragment steps[kBatchSteps][128];
};

struct Params {
  Geometry geometry;
  const int32_t* order;
  const BFloat16* features;
  int width;
  const FilterBatch* filters;  // [output tiles, channel slices, batches]
  int batches;
  BFloat16* out;
  int outputs;
  Record* overflow;  // [blocks, kRows * kPassEdges]
  int output_tiles;  // of a block: 1, 2 or 4. The warpgroups of one deal out the batches
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ Record map_edge(const Geometry& g, int32_t i, int64_t k) {
  const Edge<float> edge = read_edge<float>(g, i, k);
  const Sample<float> sample = sample_of(g, edge);
  const auto fixed = [](float t) { return __float2uint_rn((t + 1) * (1 << kFractionBits)); };
  return {fixed(sample.t.x) | fixed(sample.t.y) << 16,
          fixed(sample.t.z) | uint32_t{BFloat16(sample.weight).bits} << 16, edge.column};
}

__device__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

__device__ Record* records_of(const Params& p, Shared& shared, int warp) {
  const RowHead& last = shared.heads[(warp + 1) * kWarpRows - 1];
  return last.first_record + max(last.size, 0) <= kKept
             ? shared.records[warp]
             : p.overflow + (blockIdx.x * kWarps + warp) * kWarpRows * kPassEdges;
}

// The first three lanes read the warp's rows. The others bring its next lists into L2. Returns
// whether another pass is needed.
__device__ bool map_rows(const Params& p, Shared& shared, int warp, int64_t top, int pass) {
  const Geometry& g = p.geometry;
  const int64_t n = top + warp * kWarpRows + lane_id() % kWarpRows +
                    (lane_id() < kWarpRows ? 0 : int64_t{gridDim.x} * kRows);
  const int64_t i = n < g.lists.rows ? Chunk{p.order, 0, 0}[n] : -1;
  const Row row = i >= 0 ? g.lists.row(i) : Row{0, 0, true};
  if (const int64_t k = row.begin + (lane_id() / kWarpRows - 1) * 8;
      lane_id() >= kWarpRows && k < row.end) {
    prefetch(static_cast<const int32_t*>(g.lists.index.data) + (g.lists.index.wide ? 2 * k : k));
    if (g.weight_order != nullptr) prefetch(g.weight_order + k);
    if (g.weight_order == nullptr && g.weights != nullptr)
      prefetch(static_cast<const float*>(g.weights) + k);
  }
  const int64_t begin = row.begin + int64_t{pass} * kPassEdges;
  const auto own_size =
      static_cast<int>(lesser<int64_t>(greater<int64_t>(row.end - begin, 0), kPassEdges));
  RowHead* heads = shared.heads + warp * kWarpRows;
  int ends[kWarpRows + 1] = {};
  __syncwarp();
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    ends[r + 1] = ends[r] + __shfl_sync(kAllLanes, own_size, r);
    if (lane_id() == r)
      heads[r] = {begin, static_cast<int32_t>(i), static_cast<int16_t>(row.valid ? own_size : -1),
                  static_cast<int16_t>(ends[r])};
  }
  __syncwarp();
  Record* records = records_of(p, shared, warp);
  for (int e = lane_id(); e < ends[kWarpRows]; e += kWarp) {
    const RowHead head = heads[(e >= ends[1]) + (e >= ends[2])];
    records[e] = map_edge(g, head.row, head.begin + e - head.first_record);
  }
  return lane_id() < kWarpRows && row.end - begin > kPassEdges;
}

// Span, from a Record's coordinate.
struct FixedSpan {
  int first;
  float weight[2];

  __device__ FixedSpan(uint32_t fixed, int size)
      : first(max(min(static_cast<int>(fixed >> kFractionBits) - 1, size - 2), 0)) {
    constexpr float kUnitInLastPlace = 1 << (23 - kFractionBits);
    const float shifted =
        __uint_as_float(__float_as_uint(kUnitInLastPlace) + fixed - (first << kFractionBits));
    weight[0] = hat(shifted - (kUnitInLastPlace + 1));
    weight[1] = hat(shifted - (kUnitInLastPlace + 2));
  }
};

// Along an axis of one cell, both corners are that cell, and the true weight is written last.
__device__ void scatter_weights(const Geometry& g, const Record& record, int first_cell,
                                Fragment* line) {
  const FixedSpan x(record.xy & 0xffff, g.size[0]), y(record.xy >> 16, g.size[1]),
      z(record.z_weight & 0xffff, g.size[2]);
  const float weight = __uint_as_float(record.z_weight & 0xffff0000U);
  const int strides[3] = {g.size[0] > 1 ? 2 : 0, g.size[1] > 1 ? 2 * g.size[0] : 0,
                          g.size[2] > 1 ? 2 * g.size[0] * g.size[1] : 0};
  const int lowest = 2 * ((z.first * g.size[1] + y.first) * g.size[0] + x.first - first_cell);
#pragma unroll
  for (int c = 7; c >= 0; --c) {
    const unsigned byte = lowest + c / 4 * strides[2] + c / 2 % 2 * strides[1] + c % 2 * strides[0];
    const BFloat16 value(weight * z.weight[c / 4] * y.weight[c / 2 % 2] * x.weight[c % 2]);
    if (byte < 2 * kCells)
      *reinterpret_cast<BFloat16*>(reinterpret_cast<char*>(line) + (byte ^ lane_id() % 8 * 16)) =
          value;
  }
}

// One slice of one row's patch. With lane = 4 group + member, a lane reads channels 4 group to
// 4 group + 3, which are column `group` of four blocks, and so receives 8 member to 8 member + 7.
__device__ void sum_patch(const Params& p, Shared& shared, int slot, int first_cell,
                          int first_channel) {
  const RowHead head = shared.heads[slot];
  const Record* records = records_of(p, shared, slot / kWarpRows) + head.first_record;
  const int cells = p.geometry.cells() - first_cell;
  const int group = lane_id() / 4, member = lane_id() % 4;
  const int channel = first_channel + 4 * group;

  float sums[kCells / 16][4][4] = {};
  if (head.size < 0) sums[0][0][0] = poison<float>();
  for (int first = 0; first < head.size; first += kWarp) {
    const int e = first + lane_id();
    const bool has_second_step = head.size - first > 16;
    const Record record = e < head.size ? records[e] : Record{0, 0, -1};
    uint2 features[8] = {};
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      if (at == 4 && !has_second_step) break;
      const int32_t column =
          __shfl_sync(kAllLanes, record.column, at / 2 * 8 + 2 * member + at % 2);
      if (column >= 0 && channel < p.width)
        features[at] =
            __ldg(reinterpret_cast<const uint2*>(p.features + channel + int64_t{column} * p.width));
    }
    __syncwarp();
    Fragment* line = shared.patches[lane_id()][slot];
    if (has_second_step || lane_id() < 16) {
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) line[chunk ^ lane_id() % 8] = {};
    }
    if (e < head.size) scatter_weights(p.geometry, record, first_cell, line);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if (step == 1 && !has_second_step) break;
      uint32_t b[4][2];
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const uint2* pair = features + 4 * step + at % 2 * 2;
        b[at / 2][at % 2] =
            __byte_perm(at < 4 ? pair[0].x : pair[0].y, at < 4 ? pair[1].x : pair[1].y,
                        at / 2 % 2 == 0 ? 0x5410 : 0x7632);
      }
      const Fragment* weights =
          shared.patches[16 * step + lane_id() / 16 * 8 + lane_id() % 8][slot];
#pragma unroll
      for (int m = 0; m < kCells / 16; ++m) {
        if (16 * m >= cells) break;
        const Fragment a = load_transposed(&weights[(2 * m + lane_id() / 8 % 2) ^ lane_id() % 8]);
#pragma unroll
        for (int n = 0; n < 4; ++n) mma(sums[m][n], a, b[n]);
      }
    }
  }

  __syncwarp();
#pragma unroll
  for (int eight = 0; eight < kCells / 8; ++eight) {
    if (8 * eight >= cells) break;
    const auto value = [&](int c) { return sums[eight / 2][c % 4][eight % 2 * 2 + c / 4]; };
    shared.patches[4 * eight + group / 2][slot][lane_id() % 8 ^ slot % 8] = {
        pack(value(0), value(1)), pack(value(2), value(3)), pack(value(4), value(5)),
        pack(value(6), value(7))};
  }
}

// 64 outputs by 16 from registers, times 16 by 48 rows. In warp w of the warpgroup,
// sums[4 j + 2 i + c] is output 16 w + 8 i + lane / 4 of row 8 j + 2 (lane % 4) + c.
__device__ void wgmma(float (&sums)[kRows / 2], const Fragment& a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,"
      "%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23}, {%24,%25,%26,%27}, %28, 1, 1, 1, 0;"
      : FLOATS_8(sums), FLOATS_8(sums + 8), FLOATS_8(sums + 16)
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b));
}

// Batches first, first + stride, ... of a slice, with two in flight. The barrier after the patches
// comes once the first loads are on their way.
__device__ void apply_filter(const FilterBatch* filter, int first, int stride, int batches,
                             const Shared& shared, float (&sums)[kRows / 2]) {
  Fragment a[2][kBatchSteps] = {};
  const auto load = [&](int batch, Fragment(&to)[kBatchSteps]) {
    if (batch >= batches) return;
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to[step].at[0]), "=r"(to[step].at[1]), "=r"(to[step].at[2]),
                     "=r"(to[step].at[3])
                   : "l"(__cvta_generic_to_global(&filter[batch].steps[step][threadIdx.x % 128])) : "memory");
    }
  };
  publish_stores();
  load(first, a[0]);
  load(first + stride, a[1]);
  __syncthreads();
  for (int batch = first; batch < batches;) {
#pragma unroll
    for (int side = 0; side < 2; ++side, batch += stride) {
      if (batch >= batches) break;
      const uint64_t b = tile_descriptor(shared_address(shared.patches[batch * kBatchCells / 2]));
      begin_products();
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step)
        wgmma(sums, a[side][step], b + step / 4 * (sizeof(shared.patches[0]) / 16) + step % 4 * 2);
      end_products();
      wait_for_sums(sums);
      load(batch + 2 * stride, a[side]);
    }
  }
}

// Adds up the warpgroups' parts. Each warp stores its own rows.
__device__ void store_rows(const Params& p, Shared& shared, int first_output, int warp,
                           const float (&sums)[kRows / 2]) {
  __syncthreads();
#pragma unroll
  for (int at = 0; at < kRows / 2; ++at) {
    shared.sums[warp / 4][at / 4 * 8 + lane_id() % 4 * 2 + at % 2]
               [warp % 4 * 16 + at / 2 % 2 * 8 + lane_id() / 4] = sums[at];
  }
  __syncthreads();
  const int outputs = min(p.outputs - first_output, p.output_tiles * kOutputs);
  for (int o = lane_id(); o < outputs; o += kWarp) {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const int slot = warp * kWarpRows + r;
      float sum = 0;
      for (int part = o / kOutputs; part < kWarps / 4; part += p.output_tiles)
        sum += shared.sums[part][slot][o % kOutputs];
      const int64_t i = shared.heads[slot].row;
      if (i >= 0) p.out[i * p.outputs + first_output + o] = BFloat16(sum);
    }
  }
}

#endif

__global__ void __launch_bounds__(kWarps* kWarp, 1)
    fused_kernel(const __grid_constant__ Params p, int first_tile) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ Shared all[];
  Shared& shared = all[0];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int slices = (p.width + kChannels - 1) / kChannels;
  const int own_tile = first_tile + warp / 4 % p.output_tiles;

  for (int64_t top = int64_t{blockIdx.x} * kRows; top < p.geometry.lists.rows;
       top += int64_t{gridDim.x} * kRows) {
    float sums[kRows / 2] = {};
    for (int pass = 0, more = 1; more != 0; ++pass) {
      more = __syncthreads_or(map_rows(p, shared, warp, top, pass));
      for (int slice = 0; slice < slices; ++slice) {
        for (int batch = 0; batch < p.batches; batch += kCells / kBatchCells) {
          if (slice + batch > 0) __syncthreads();
#pragma unroll 1
          for (int r = 0; r < kWarpRows; ++r)
            sum_patch(p, shared, warp * kWarpRows + r, batch * kBatchCells, slice * kChannels);
          apply_filter(
              p.filters + (int64_t{own_tile} * slices + slice) * p.batches + batch,
              warp / 4 / p.output_tiles, kWarps / 4 / p.output_tiles,
              own_tile * kOutputs < p.outputs ? min(p.batches - batch, kCells / kBatchCells) : 0,
              shared, sums);
        }
      }
    }
    store_rows(p, shared, first_tile * kOutputs, warp, sums);
  }
#endif
}

const FilterBatch* arrange_filters(const CudaContext& context, const SweepParams& p, int tiles,
                                   int slices, int batches) {
  constexpr int kFragments = kBatchSteps * 128;
  const int64_t count = int64_t{tiles} * slices * batches;
  auto* out = context.scratch<FilterBatch>(count);
  for_each(context, count * kFragments,
           [=, filters = p.filters, cells = p.geometry.cells(), channels = p.column_values.channels,
            outputs = p.outputs] __device__(int64_t at) {
             const int thread = at % 128, step = at / 128 % kBatchSteps;
             const auto batch = static_cast<int>(at / kFragments);
             const int cell = batch % batches * kBatchCells + step / 2;
             Pack<BFloat16, 8> values{};
             for (int v = 0; v < 8; ++v) {
               const int channel = batch / batches % slices * kChannels + step % 2 * 16 +
                                   v / 4 * 8 + thread % 4 * 2 + v % 2;
               const int output = batch / batches / slices * kOutputs + thread / kWarp * 16 +
                                  v / 2 % 2 * 8 + thread % kWarp / 4;
               if (cell < cells && channel < channels && output < outputs)
                 values.at[v] = filters.at<const BFloat16>(cell, channel, output);
             }
             out[batch].steps[step][thread] = bit_cast<Fragment>(values);
           });
  return out;
}

}  // namespace

bool takes_fused_sweep(const SweepParams& p) {
  const int* size = p.geometry.size;
  return p.column_values.dtype == DType::BFloat16 && p.filter_result.data == nullptr &&
         max(max(size[0], size[1]), size[2]) <= kMaxSide &&

         greater(p.column_values.channels, p.outputs) <= 1 << 14;
}

void run_fused_sweep(const CudaContext& context, const SweepParams& p,
                     PointRows<const void*> features) {
  const auto tiles = static_cast<int>(ceil_div(p.outputs, kOutputs));
  const auto slices = static_cast<int>(ceil_div(features.channels, kChannels));
  const auto batches = static_cast<int>(ceil_div(p.geometry.cells(), kBatchCells));
  const int64_t blocks =
      lesser<int64_t>(ceil_div(p.geometry.lists.rows, kRows), context.multiprocessors);
  const Params params{.geometry = p.geometry,
                      .order = p.order,
                      .features = static_cast<const BFloat16*>(features.data),
                      .width = static_cast<int>(features.channels),
                      .filters = arrange_filters(context, p, tiles, slices, batches),
                      .batches = batches,
                      .out = static_cast<BFloat16*>(p.row_result),
                      .outputs = static_cast<int>(p.outputs),
                      .overflow = context.scratch<Record>(blocks * kRows * kPassEdges),
                      .output_tiles = tiles <= 2 ? tiles : 4};
  for (int first = 0; first < tiles; first += params.output_tiles)
    launch(context, fused_kernel, {blocks, kWarps * kWarp, sizeof(Shared)}, params, first);
}

}  // namespace torch_ops
