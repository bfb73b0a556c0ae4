// Products on Hopper. Each multiprocessor has one block, which goes through tiles of the output.
// One thread keeps a ring of shared-memory stages filled, running ahead into the next tile. Each of
// the other warpgroups multiplies for 64 rows of the tile, and stores them through shared memory.
#include "quantized/cuda/epilogue.cuh"
#include "quantized/cuda/wgmma.cuh"

namespace torch_ops {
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
};
using Small = Shape<1, 128, int32_t>;
using Large = Shape<2, 256, int32_t>;
using Grouped = Shape<2, 128, float>;

struct GroupScales {
  const float* data;  // [groups, across * kColumns]
  int steps_in_group;
};

template <Kind kKind, class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    wgmma_kernel(const __grid_constant__ AlignedProducts p,
                 const __grid_constant__ CUtensorMap a_map,
                 const __grid_constant__ CUtensorMap b_map, GroupScales scales, int down,
                 int across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Total = typename S::Total;
  extern __shared__ uint4 shared[];
  __shared__ Barrier filled[S::kStages];
  __shared__ Barrier emptied[S::kStages];
  const uint32_t stages = (shared_address(shared) + 1023) & ~1023U;
  // With groups each lane reads scales from the stage, so each reports when it is done.
  constexpr int kReaders = S::kWarps * (S::kGrouped ? kWarp : 1);
  if (threadIdx.x < S::kStages) filled[threadIdx.x].start(1), emptied[threadIdx.x].start(kReaders);
  __syncthreads();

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
        emptied[s].wait((used / S::kStages + 1) % 2);
        filled[s].arrive_and_expect(S::kTilesBytes + (S::kGrouped ? 4 * S::kColumns : 0));
        if constexpr (S::kGrouped) {
          load_bytes(
              scales.data + int64_t{step / scales.steps_in_group} * across * S::kColumns + first.y,
              4 * S::kColumns, stages + s * S::kStageBytes + S::kTilesBytes, filled[s]);
        }
        load_tile(a_map, step * kTileBytes, first.x, stages + s * S::kStageBytes, filled[s]);
        load_tile(b_map, step * kTileBytes, first.y,
                  stages + s * S::kStageBytes + S::kRows * kTileBytes, filled[s]);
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
      const uint64_t a = tile_descriptor(stages + s * S::kStageBytes + warp / 4 * 64 * kTileBytes);
      const uint64_t b = tile_descriptor(stages + s * S::kStageBytes + S::kRows * kTileBytes);
      filled[s].wait(used / S::kStages % 2);
      begin_products();
#pragma unroll
      for (int k = 0; k < kTileBytes / 32; ++k)
        wgmma<kKind>(sums, a + 2 * k, b + 2 * k, (step > 0 && !S::kGrouped) || k > 0);
      end_products();
      if constexpr (S::kGrouped) {
        // Meanwhile the other warpgroup has the tensor cores.
        wait_for_sums(sums);
        const auto* own = reinterpret_cast<const Pack<float, 2>*>(first_stage + s * S::kStageBytes +
                                                                  S::kTilesBytes) +
                          lane_id() % 4;
#pragma unroll
        for (int at = 0; at < S::kColumns / 2; ++at)
          totals[at] += static_cast<float>(sums[at]) * own[at / 4 * 4].at[at % 2];
        emptied[s].arrive();
      } else {
        wait_for_products<1>();
        if (step > 0 && lane_id() == 0) emptied[(used - 1) % S::kStages].arrive();
      }
    }
    if constexpr (!S::kGrouped) {
      wait_for_sums(sums);
      if (lane_id() == 0) emptied[(used - 1) % S::kStages].arrive();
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

template <Kind kKind, class S>
void run(const CudaContext& context, const AlignedProducts& p, GroupScales scales = {}) {
  launch(
      context, wgmma_kernel<kKind, S>,
      {lesser<int64_t>(count_tiles<S>(p), context.multiprocessors), S::kThreads, S::kSharedBytes},
      p, tile_map(p.a.data, p.a.rows, p.a_bytes, p.a.stride, S::kRows),
      tile_map(p.b.data, p.b.rows, p.b_bytes, p.b.stride, S::kColumns), scales,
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

void wgmma_products(const CudaContext& context, const AlignedProducts& p) {
  // A small tile is a quarter of the work, but takes over a third of the time.
  const auto waves = [&](int64_t tiles) { return ceil_div(tiles, context.multiprocessors); };
  const bool small = 2 * waves(count_tiles<Small>(p)) < 5 * waves(count_tiles<Large>(p));
  if (p.group > 0 && p.a.is_signed)
    return run<Kind::SignedSigned, Grouped>(context, p, by_group(context, p));
  if (p.group > 0) return run<Kind::UnsignedSigned, Grouped>(context, p, by_group(context, p));
  dispatch_kind(p.kind(), [&]<Kind kKind>(std::integral_constant<Kind, kKind>) {
    small ? run<kKind, Small>(context, p) : run<kKind, Large>(context, p);
  });
}

}  // namespace torch_ops
