// A bfloat16 sweep on Hopper whose patches never leave the multiprocessor.
//
// A block takes tiles of 32 rows, two for each warp, and makes their patches a slice at a time: see
// fused_edges.cuh. Then each warpgroup multiplies a part of the filter, which it reads from L2 into
// registers, by the slices of all 32 rows. Rows with more edges than shared memory holds make their
// tile take several passes.
#include "common/cuda/wgmma.cuh"
#include "continuous_conv/cuda/fused_edges.cuh"

namespace torch_ops::continuous_conv {
namespace {

using namespace fused;

constexpr int kWarps = 16;
constexpr int kWarpgroups = kWarps / 4;
constexpr int kRows = kWarps * kWarpRows;
constexpr int kOutputs = 64;  // of a warpgroup
constexpr int kBatchCells = 4;
constexpr int kBatchSteps = kBatchCells * kChannels / 16;
constexpr int kSliceBatches = kPlanes * kCells / kBatchCells;

static_assert(kPlanes == kFusedSlicePlanes && kCells == kFusedSliceCells &&
              kChannels == kFusedSliceChannels && kOutputs == kFusedOutputs);
static_assert(2 * (kColumnsBytes + kLineBytes * kFusedSides) <= kRowBytes,
              "a pass has room for two steps");

struct alignas(1024) Shared {
  union {
    Fragment patches[kPlanes * kCells / 2][kRows][8];  // lines of two cells, swizzled by row
    float sums[kWarpgroups][kRows][kOutputs + 4];
  };
  Steps steps[kWarps];
  Edges edges[kRows];     // of this pass
  Edges whole[2][kRows];  // of this tile and of the next
  int32_t next_rows[kRows];
};

// A batch of the filter, in the order in which a warpgroup's threads hold it.
struct FilterBatch {
  Fragment steps[kBatchSteps][128];
};

// The filter is cut into slices along z, the plane and the channels. A slice's patches and batches
// lie plane by plane, and each plane is padded to whole batches.
struct Slices {
  int planes, cells, channels;

  TORCH_OPS_HD int count() const {
    return static_cast<int>(ceil_div(planes, kPlanes) * ceil_div(cells, kCells) *
                            ceil_div(channels, kChannels));
  }
  TORCH_OPS_HD int plane_batches(int first_cell) const {
    return (min(cells - first_cell, kCells) + kBatchCells - 1) / kBatchCells;
  }
};

struct Params {
  Geometry geometry;
  const int32_t* order;
  Slices slices;
  const BFloat16* features;
  const FilterBatch* filters;  // [output tiles, slices, kSliceBatches]
  BFloat16* out;
  int outputs;
  int tiles_shift;  // a block has 1, 2 or 4 output tiles. The warpgroups of one deal out the
                    // batches
  int pass_edges;
  int step_bytes;
  float inverse_size_x;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ int32_t row_at(const Params& p, int64_t n) {
  return n >= p.geometry.lists.rows ? -1
         : p.order != nullptr       ? p.order[n]
                                    : static_cast<int32_t>(n);
}

// The splits of a row, for half a warp.
struct RowFetch {
  int32_t row;
  Indices::Raw splits[2];

  __device__ RowFetch(const Params& p, int32_t i) : row(i) {
    for (int end = 0; end < 2; ++end) splits[end] = p.geometry.lists.splits.load(max(i, 0) + end);
  }

  // Also brings the start of the row's list into L2.
  __device__ void finish(const Geometry& g, Edges& out) const {
    const Indices& all = g.lists.splits;
    const Row found = row < 0 ? Row{0, 0, true}
                              : g.unless_long(g.lists.checked_row(row, all.widened(splits[0]),
                                                                  all.widened(splits[1])));
    if (lane_id() % kStep == 0)
      out = {row, static_cast<int32_t>(found.begin),
             found.valid ? static_cast<int32_t>(found.size()) : -1};
    if (const int64_t k = found.begin + lane_id() % kStep * 4; k < found.end) prefetch_edge(g, k);
  }
};

// Until the first store, other warps may still read the slice before. Returns whether any thread
// has `more`.
template <bool kAllPlanes>
__device__ bool make_slices(const Params& p, Shared& shared, int warp, int first_plane,
                            int first_cell, int first_channel, bool more) {
  const int* size = p.geometry.size;
  const int group = lane_id() / 4;
  Slice<kAllPlanes> slice{reinterpret_cast<const uint2*>(
                              p.features + min(first_channel + 4 * group, p.slices.channels - 4)),
                          p.step_bytes};
  const int first_line = kColumnsBytes + lane_id() % 4 * 8;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int cell = min(first_cell + group + 8 * side, p.slices.cells - 1);
    const auto y = static_cast<int>((cell + 0.5F) * p.inverse_size_x);
    slice.x_at[side] = first_line + kLineBytes * (cell - y * size[0]);
    slice.y_at[side] = first_line + kLineBytes * (size[0] + y);
  }
  slice.z_at = first_line + kLineBytes * (size[0] + size[1] + first_plane);
  slice.planes = size[2] - first_plane;
  const int lines = p.slices.plane_batches(first_cell) * kBatchCells / 2;

  const auto steps = [&](int r) {
    return reinterpret_cast<const char*>(shared.steps[warp]) + r * kRowBytes;
  };
  const auto count = [&](int r) {
    return r < kWarpRows ? shared.edges[warp * kWarpRows + r].steps() : 0;
  };
  slice.start(steps(0), count(0));
  bool any = false;
#pragma unroll 1
  for (int r = 0; r < kWarpRows; ++r) {
    const int slot = warp * kWarpRows + r;
    float sums[kPlanes][4][4];
    slice.sum(steps(r), count(r), steps(r + 1), count(r + 1), sums);
    if (r == 0) any = __syncthreads_or(more) != 0;
#pragma unroll
    for (int eight = 0; eight < 2 * kPlanes; ++eight) {
      const auto value = [&](int c) { return sums[eight / 2][c % 4][eight % 2 * 2 + c / 4]; };
      const Fragment values{pack(value(0), value(1)), pack(value(2), value(3)),
                            pack(value(4), value(5)), pack(value(6), value(7))};
      const int line = eight % 2 * 4 + group / 2;
      if (line < lines)
        shared.patches[eight / 2 * lines + line][slot][lane_id() % 8 ^ slot % 8] = values;
    }
  }
  return any;
}

// Batches first, first + stride, ... of a slice, with two in flight. The barrier after the patches
// comes once the first loads are on their way. wgmma's rows are outputs, and its columns our rows.
__device__ void apply_filter(const FilterBatch* filter, int first, int stride, int batches,
                             const Shared& shared, float (&sums)[kRows / 2]) {
  Fragment a[2][kBatchSteps];
  const auto load = [&](int batch, Fragment(&to)[kBatchSteps]) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to[step].at[0]), "=r"(to[step].at[1]), "=r"(to[step].at[2]),
                     "=r"(to[step].at[3])
                   : "l"(__cvta_generic_to_global(&filter[batch].steps[step][threadIdx.x % 128]))
                   : "memory");
    }
  };
  fence_async_proxy();
  load(first, a[0]);
  load(first + stride, a[1]);
  __syncthreads();
  for (int batch = first; batch < batches;) {
#pragma unroll
    for (int side = 0; side < 2; ++side, batch += stride) {
      if (batch >= batches) break;
      const uint64_t b = wgmma_descriptor(shared_address(shared.patches[batch * kBatchCells / 2]));
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step)
        wgmma(sums, a[side][step], b + step / 4 * (sizeof(shared.patches[0]) / 16) + step % 4 * 2);
      wgmma_commit();
      wgmma_wait_all(sums);
      if (batch + 2 * stride < batches) load(batch + 2 * stride, a[side]);
    }
  }
}

// The first stage needs every register, so the second's sums wait in local memory. Plain C++ would
// let the compiler keep them in registers, and spill what is needed more.
struct alignas(16) Parked {
  float values[kRows / 2];

  __device__ void put(const float (&sums)[kRows / 2]) {
#pragma unroll
    for (int at = 0; at < kRows / 2; at += 4) {
      asm volatile(
          "st.local.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_local(values + at)),
          "f"(sums[at]), "f"(sums[at + 1]), "f"(sums[at + 2]), "f"(sums[at + 3])
          : "memory");
    }
  }
  __device__ void take(float (&sums)[kRows / 2]) const {
#pragma unroll
    for (int at = 0; at < kRows / 2; at += 4) {
      asm volatile("ld.local.v4.f32 {%0,%1,%2,%3}, [%4];"
                   : "=f"(sums[at]), "=f"(sums[at + 1]), "=f"(sums[at + 2]), "=f"(sums[at + 3])
                   : "l"(__cvta_generic_to_local(values + at))
                   : "memory");
    }
  }
};

// Adds up the warpgroups' parts. Each half of a warp stores its own row.
__device__ void store_rows(const Params& p, Shared& shared, int first_output, int warp,
                           const float (&sums)[kRows / 2]) {
  __syncthreads();
#pragma unroll
  for (int at = 0; at < kRows / 2; ++at)
    shared.sums[warp / 4][at / 4 * 8 + lane_id() % 4 * 2 + at % 2]
               [warp % 4 * 16 + at / 2 % 2 * 8 + lane_id() / 4] = sums[at];
  __syncthreads();
  const int slot = warp * kWarpRows + lane_id() / kStep;
  const Edges edges = shared.edges[slot];
  if (edges.row < 0) return;
  for (int tile = 0; tile < 1 << p.tiles_shift; ++tile) {
    float total[4] = {};
    for (int part = tile; part < kWarpgroups; part += 1 << p.tiles_shift) {
      const auto four =
          reinterpret_cast<const Pack<float, 4>*>(shared.sums[part][slot])[lane_id() % kStep];
      for (int c = 0; c < 4; ++c) total[c] += edges.size < 0 ? poison<float>() : four.at[c];
    }
    const int output = first_output + tile * kOutputs + lane_id() % kStep * 4;
    BFloat16* out = p.out + int64_t{edges.row} * p.outputs + output;
    if (p.outputs % 4 == 0) {
      if (output < p.outputs)
        *reinterpret_cast<uint2*>(out) = {pack(total[0], total[1]), pack(total[2], total[3])};
    } else {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (output + c < p.outputs) out[c] = BFloat16(total[c]);
      }
    }
  }
}

#endif

template <bool kAllPlanes, bool kByEdge>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    fused_kernel(const __grid_constant__ Params p, int first_tile) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ Shared all[];
  Shared& shared = all[0];
  const Geometry& g = p.geometry;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int slot = warp * kWarpRows + lane_id() / kStep;
  const int own_tile = first_tile + warp / 4 % (1 << p.tiles_shift);
  const bool has_outputs = own_tile * kOutputs < p.outputs;
  const FilterBatch* filters =
      p.filters + int64_t{has_outputs ? own_tile : 0} * p.slices.count() * kSliceBatches;
  const int64_t stride = int64_t{gridDim.x} * kRows;
  int64_t top = int64_t{blockIdx.x} * kRows;
  RowFetch(p, row_at(p, top + slot)).finish(g, shared.whole[0][slot]);
  if (lane_id() % kStep == 0) shared.next_rows[slot] = row_at(p, top + stride + slot);

  for (int parity = 0; top < g.lists.rows; top += stride, parity ^= 1) {
    float sums[kRows / 2] = {};
    bool more = true;
    for (int done = 0; more; done += p.pass_edges) {
      // A row's number, its splits and its list are each fetched a tile before they are needed.
      __syncwarp();

      const Edges whole = shared.whole[parity][slot];
      const int left = max(whole.size - done, 0);
      const Edges own{whole.row, whole.begin + whole.size - left,
                      whole.size < 0 ? -1 : min(left, p.pass_edges)};
      if (lane_id() % kStep == 0) shared.edges[slot] = own;
      const RowFetch ahead(p, shared.next_rows[slot]);
      const int32_t after_next = row_at(p, top + 2 * stride + slot);
      map_edges<kByEdge>(g, own, p.slices.channels / 4, shared.steps[warp]);
      if (done == 0) {
        ahead.finish(g, shared.whole[parity ^ 1][slot]);
        if (lane_id() % kStep == 0) shared.next_rows[slot] = after_next;
      }

      const FilterBatch* filter = filters;
      for (int channel = 0; channel < p.slices.channels; channel += kChannels) {
        for (int plane = 0; plane < p.slices.planes; plane += kPlanes) {
          for (int cell = 0; cell < p.slices.cells; cell += kCells, filter += kSliceBatches) {
            const bool has_sums = done > 0 || filter != filters;
            Parked parked;
            if (has_sums) parked.put(sums);
            more = make_slices<kAllPlanes>(p, shared, warp, plane, cell, channel,
                                           shared.whole[parity][slot].size - done > p.pass_edges);
            memset(sums, 0, sizeof(sums));
            if (has_sums) parked.take(sums);
            const int batches =
                min(p.slices.planes - plane, kPlanes) * p.slices.plane_batches(cell);
            apply_filter(filter, warp / 4 >> p.tiles_shift, kWarpgroups >> p.tiles_shift,
                         has_outputs ? batches : 0, shared, sums);
          }
        }
      }
    }
    store_rows(p, shared, first_tile * kOutputs, warp, sums);
  }
#endif
}

const FilterBatch* arrange_filters(const CudaContext& context, const SweepParams& p, Slices slices,
                                   int tiles) {
  const int64_t count = int64_t{tiles} * slices.count() * kSliceBatches;
  auto* out = context.scratch<FilterBatch>(count);
  for_each(
      context, count * kBatchSteps * 128,
      [=, filters = p.filters, channels = p.column_values.channels,
       outputs = p.outputs] __device__(int64_t at) {
        auto rest = static_cast<unsigned>(at / 128);
        const auto take = [&](int total, int size) {
          const unsigned parts = (total + size - 1) / size;
          const int part = rest % parts;
          rest /= parts;
          return part * size;
        };
        const int thread = at % 128, step = take(kBatchSteps, 1), batch = take(kSliceBatches, 1);
        const int first_cell = take(slices.cells, kCells);
        const int in_slice = batch / slices.plane_batches(first_cell);
        const int plane = take(slices.planes, kPlanes) + in_slice;
        const int cell =
            first_cell + batch % slices.plane_batches(first_cell) * kBatchCells + step / 2;
        const int first_channel = take(slices.channels, kChannels) + step % 2 * 16 + thread % 4 * 2;
        Pack<BFloat16, 8> values{};
        for (int v = 0; v < 8; ++v) {
          const int channel = first_channel + v / 4 * 8 + v % 2;
          const int output =
              rest * kOutputs + thread / kWarp * 16 + v / 2 % 2 * 8 + thread % kWarp / 4;
          if (plane < slices.planes && cell < slices.cells && channel < channels &&
              output < outputs)
            values.at[v] = filters.at<const BFloat16>(plane * slices.cells + cell, channel, output);
        }
        reinterpret_cast<Fragment*>(out)[at] = bit_cast<Fragment>(values);
      });
  return out;
}

Slices slices_of(const Geometry& g, int64_t channels) {
  return {g.size[2], g.size[0] * g.size[1], static_cast<int>(channels)};
}

}  // namespace

void fused_sweep(const CudaContext& context, const SweepParams& p,
                 PointRows<const void*> features) {
  const Geometry& g = p.geometry;
  const auto tiles = static_cast<int>(ceil_div(p.outputs, kOutputs));
  const Slices slices = slices_of(g, features.channels);
  const Params params{.geometry = g,
                      .order = p.order,
                      .slices = slices,
                      .features = static_cast<const BFloat16*>(features.data),
                      .filters = arrange_filters(context, p, slices, tiles),
                      .out = static_cast<BFloat16*>(p.row_result),
                      .outputs = static_cast<int>(p.outputs),
                      .tiles_shift = min(tiles - 1, 2),
                      .pass_edges = kRowBytes / step_bytes(g) * kStep,
                      .step_bytes = step_bytes(g),
                      .inverse_size_x = 1.0F / g.size[0]};
  const int64_t blocks =
      lesser<int64_t>(ceil_div(g.lists.rows, kRows), context.chip.multiprocessors);
  const auto kernel =
      slices.planes % kPlanes == 0
          ? (g.positions_by_edge ? fused_kernel<true, true> : fused_kernel<true, false>)
          : (g.positions_by_edge ? fused_kernel<false, true> : fused_kernel<false, false>);
  for (int first = 0; first < tiles; first += kWarpgroups)
    launch(context, kernel, {blocks, kWarps * kWarp, sizeof(Shared)}, params, first);
}

}  // namespace torch_ops::continuous_conv
