// Products on Hopper. Each multiprocessor has one block, which goes through tiles of the output.
// One thread keeps a ring of shared-memory stages filled, running ahead into the next tile. Each of
// the other warpgroups multiplies for 64 rows of the tile, and stores them through shared memory.
#include "common/cuda/wgmma.cuh"
#include "quantized/cuda/epilogue.cuh"

namespace torch_ops::quantized {
namespace {

constexpr int kSlab = 64;  // the columns that a warp stores at a time
constexpr int kBand = 16;  // tiles down that are worked on together, to share b in L2

// With groups, Total is float: a stage is then part of one group, and brings its scales along.
template <int kWarpgroups, int kWidth, class Sum>
struct Shape {
  using Total = Sum;
  static constexpr bool kGrouped = !std::is_integral_v<Total>;
  static constexpr int kRows = 64 * kWarpgroups;
  static constexpr int kColumns = kWidth;
  static constexpr int kWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kTilesBytes = (kRows + kColumns) * kTileBytes;
  static constexpr int kStageBytes = kTilesBytes + (kGrouped ? 1024 : 0);
  static constexpr int kStages = (192 << 10) / kStageBytes;
  static constexpr int kSharedBytes = 1024 + kStages * kStageBytes + kWarps * 16 * kSlab * 4;
  static_assert(kStageBytes % 1024 == 0 && kColumns % kSlab == 0 && kSharedBytes <= 226 << 10);
};
using Small = Shape<1, 128, int32_t>;
using Large = Shape<2, 256, int32_t>;
using Grouped = Shape<2, 128, float>;

struct GroupScales {
  const float* data;  // [groups, across * kColumns]
  int steps_in_group;
};

template <MmaKind kKind, class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    wgmma_kernel(const __grid_constant__ AlignedProducts p,
                 const __grid_constant__ CUtensorMap a_map,
                 const __grid_constant__ CUtensorMap b_map, GroupScales scales, int down,
                 int across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Total = typename S::Total;
  extern __shared__ uint4 shared[];
  __shared__ Pipeline<S::kStages> pipeline;
  const uint32_t stages = (shared_address(shared) + 1023) & ~1023U;
  // With groups each lane reads scales from the stage, so each reports when it is done.
  constexpr int kReaders = S::kWarps * (S::kGrouped ? kWarp : 1);
  pipeline.start(kReaders);

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const auto steps = static_cast<int>(ceil_div(p.b_bytes, kTileBytes));
  const auto corner = [&](int tile) {
    const int top = tile / (kBand * across) * kBand;
    const int height = min(kBand, down - top);
    return int2{(top + (tile - top * across) % height) * S::kRows,
                (tile - top * across) / height * S::kColumns};
  };
  unsigned used = 0;  // stages, over all tiles

  if (warp >= S::kWarps) {
    // The last warpgroup gives its registers to the others.
    if constexpr (S::kWarps > 4) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int tile = blockIdx.x; threadIdx.x == S::kWarps * kWarp && tile < down * across;
         tile += gridDim.x) {
      const int2 first = corner(tile);
      for (int step = 0; step < steps; ++step, ++used) {
        const int s = used % S::kStages;
        uint64_t* filled =
            pipeline.acquire(used, S::kTilesBytes + (S::kGrouped ? 4 * S::kColumns : 0));
        if constexpr (S::kGrouped) {
          tma_load(
              scales.data + int64_t{step / scales.steps_in_group} * across * S::kColumns + first.y,
              4 * S::kColumns, stages + s * S::kStageBytes + S::kTilesBytes, filled);
        }
        tma_load_tile(a_map, step * kTileBytes, first.x, stages + s * S::kStageBytes, filled);
        tma_load_tile(b_map, step * kTileBytes, first.y,
                      stages + s * S::kStageBytes + S::kRows * kTileBytes, filled);
      }
    }
    return;
  }

  if constexpr (S::kWarps > 4) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  // [16 rows][16 quads], with the quads swizzled by row.
  char* first_stage = reinterpret_cast<char*>(shared) + (stages - shared_address(shared));
  auto* staged =
      reinterpret_cast<Pack<Total, 4>*>(first_stage + S::kStages * S::kStageBytes) + warp * 256;
  const auto quad_at = [&](int row, int quad) { return staged + row * 16 + (quad ^ row % 4 * 2); };
  int32_t sums[S::kColumns / 2] = {};
  for (int tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
    float totals[S::kGrouped ? S::kColumns / 2 : 1] = {};
    for (int step = 0; step < steps; ++step, ++used) {
      const int s = used % S::kStages;
      const uint64_t a = wgmma_descriptor(stages + s * S::kStageBytes + warp / 4 * 64 * kTileBytes);
      const uint64_t b = wgmma_descriptor(stages + s * S::kStageBytes + S::kRows * kTileBytes);
      pipeline.wait_until_filled(used);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTileBytes / 32; ++k)
        wgmma<kKind>(sums, a + 2 * k, b + 2 * k, (step > 0 && !S::kGrouped) || k > 0);
      wgmma_commit();
      if constexpr (S::kGrouped) {
        // Meanwhile the other warpgroup has the tensor cores.
        wgmma_wait_all(sums);
        const auto* own = reinterpret_cast<const Pack<float, 2>*>(first_stage + s * S::kStageBytes +
                                                                  S::kTilesBytes) +
                          lane_id() % 4;
#pragma unroll
        for (int at = 0; at < S::kColumns / 2; ++at)
          totals[at] += static_cast<float>(sums[at]) * own[at / 4 * 4].at[at % 2];
        pipeline.release(used);
      } else {
        wgmma_wait<1>();
        if (step > 0 && lane_id() == 0) pipeline.release(used - 1);
      }
    }
    if constexpr (!S::kGrouped) {
      wgmma_wait_all(sums);
      if (lane_id() == 0) pipeline.release(used - 1);
    }
    const auto total = [&](int at) -> Total {
      if constexpr (S::kGrouped) {
        return totals[at];
      } else {
        return sums[at];
      }
    };

    const int2 first = corner(tile);
    const int top = first.x + 16 * warp;
#pragma unroll 1
    for (int slab = 0; slab < S::kColumns / kSlab; ++slab) {
      if (top >= p.a.rows || first.y + slab * kSlab >= p.b.rows) break;
      const FourColumns<Total> columns(p, first.y + slab * kSlab + lane_id() % 16 * 4);
      // Registers have no run-time index, and unrolling the outer loop would copy all the rest.
#pragma unroll
      for (int own = 0; own < S::kColumns / kSlab; ++own) {
        if (own != slab) continue;
#pragma unroll
        for (int pair = 0; pair < kSlab / 4; ++pair) {
          auto* quad = quad_at(pair % 2 * 8 + lane_id() / 4, pair / 2 * 2 + lane_id() / 2 % 2);
          reinterpret_cast<Pack<Total, 2>*>(quad)[lane_id() % 2] = {total(own * 32 + 2 * pair),
                                                                    total(own * 32 + 2 * pair + 1)};
        }
      }
      __syncwarp();
      columns.template store_rows<8>(top + lane_id() / 16, 2, [&](int i) {
        return *quad_at(lane_id() / 16 + 2 * i, lane_id() % 16);
      });
      __syncwarp();
    }
  }
#endif
}

template <class S>
int64_t count_tiles(const AlignedProducts& p) {
  return ceil_div(p.a.rows, S::kRows) * ceil_div(p.b.rows, S::kColumns);
}

template <MmaKind kKind, class S>
void run(const CudaContext& context, const AlignedProducts& p, GroupScales scales = {}) {
  launch(context, wgmma_kernel<kKind, S>,
         {lesser<int64_t>(count_tiles<S>(p), context.chip.multiprocessors), S::kThreads,
          S::kSharedBytes},
         p, tensor_map(p.a.data, p.a.rows, p.a_bytes, p.a.stride, S::kRows),
         tensor_map(p.b.data, p.b.rows, p.b_bytes, p.b.stride, S::kColumns), scales,
         ceil_div(p.a.rows, S::kRows), ceil_div(p.b.rows, S::kColumns));
}

GroupScales by_group(const CudaContext& context, const AlignedProducts& p) {
  const int64_t width = ceil_div(p.b.rows, Grouped::kColumns) * Grouped::kColumns;
  const int64_t count = ceil_div(p.length, p.group) * width;
  auto* data = context.scratch<float>(count);
  for_each(context, count,
           [data, width, rows = p.b.rows, scale = p.out.b_scale] __device__(int64_t at) {
             data[at] = at % width < rows ? scale.at<float>(at % width, at / width, 1) : 0;
           });
  return {data, static_cast<int>(ceil_div(p.group, kTileBytes))};
}

}  // namespace

void wgmma_products(const CudaContext& context, const AlignedProducts& p, Kernel kernel) {
  if (p.group > 0 && p.a.is_signed)
    return run<MmaKind::SignedSigned, Grouped>(context, p, by_group(context, p));
  if (p.group > 0) return run<MmaKind::UnsignedSigned, Grouped>(context, p, by_group(context, p));
  dispatch_kind(p.kind(), [&]<MmaKind kKind>(std::integral_constant<MmaKind, kKind>) {
    kernel == Kernel::WgmmaSmall ? run<kKind, Small>(context, p) : run<kKind, Large>(context, p);
  });
}

}  // namespace torch_ops::quantized
