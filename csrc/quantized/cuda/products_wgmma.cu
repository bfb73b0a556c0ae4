// Products on Hopper. Each multiprocessor has one block, which goes through tiles of the output.
// One thread keeps a ring of shared-memory stages filled, running ahead into the next tile. Each of
// kGroups warpgroups multiplies for 64 rows of the tile, and stores them through shared memory.
#include <cudaTypedefs.h>

#include "quantized/cuda/epilogue.cuh"
#include "quantized/cuda/hopper.cuh"

namespace torch_ops {
namespace {

constexpr int kSlab = 64;  // the columns that a warp stores at a time
constexpr int kBand = 16;  // tiles down that are worked on together, to share b in L2

template <int kGroups>
struct Shape {
  static constexpr int kRows = 64 * kGroups;
  static constexpr int kColumns = 128 * kGroups;
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kStageBytes = (kRows + kColumns) * kTileBytes;
  static constexpr int kStages = (192 << 10) / kStageBytes;
  static constexpr int kSharedBytes = 1024 + kStages * kStageBytes + kWarps * 16 * kSlab * 4;
};

template <Kind kKind, int kGroups>
__global__ void __launch_bounds__(128 * kGroups + 128, 1)
    wgmma_kernel(const __grid_constant__ AlignedProducts p,
                 const __grid_constant__ CUtensorMap a_map,
                 const __grid_constant__ CUtensorMap b_map, int down, int across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using S = Shape<kGroups>;
  extern __shared__ uint4 shared[];
  __shared__ Barrier filled[S::kStages];
  __shared__ Barrier emptied[S::kStages];
  const uint32_t stages = (shared_address(shared) + 1023) & ~1023U;
  if (threadIdx.x < S::kStages) filled[threadIdx.x].start(1), emptied[threadIdx.x].start(S::kWarps);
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
    if constexpr (kGroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int tile = blockIdx.x; threadIdx.x == S::kWarps * kWarp && tile < down * across;
         tile += gridDim.x) {
      const int2 first = corner(tile);
      for (int step = 0; step < steps; ++step, ++used) {
        const int s = used % S::kStages;
        emptied[s].wait((used / S::kStages + 1) % 2);
        filled[s].arrive_and_expect(S::kStageBytes);
        load_tile(a_map, step * kTileBytes, first.x, stages + s * S::kStageBytes, filled[s]);
        load_tile(b_map, step * kTileBytes, first.y,
                  stages + s * S::kStageBytes + S::kRows * kTileBytes, filled[s]);
      }
    }
    return;
  }

  if constexpr (kGroups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  // [16 rows][16 quads], with the quads swizzled by row.
  auto* staged = reinterpret_cast<Pack<int32_t, 4>*>(shared) +
                 (stages - shared_address(shared) + S::kStages * S::kStageBytes) / 16 + warp * 256;
  const auto quad_at = [&](int row, int quad) { return staged + row * 16 + (quad ^ row % 4 * 2); };
  int32_t sums[S::kColumns / 2] = {};
  for (int tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
    for (int step = 0; step < steps; ++step, ++used) {
      const int s = used % S::kStages;
      const uint64_t a = tile_descriptor(stages + s * S::kStageBytes + warp / 4 * 64 * kTileBytes);
      const uint64_t b = tile_descriptor(stages + s * S::kStageBytes + S::kRows * kTileBytes);
      filled[s].wait(used / S::kStages % 2);
      begin_products();
#pragma unroll
      for (int k = 0; k < kTileBytes / 32; ++k)
        wgmma<kKind>(sums, a + 2 * k, b + 2 * k, step > 0 || k > 0);
      end_products();
      wait_for_products<1>();
      if (step > 0 && lane_id() == 0) emptied[(used - 1) % S::kStages].arrive();
    }
    wait_for_products<0>();
    if (lane_id() == 0) emptied[(used - 1) % S::kStages].arrive();
#pragma unroll
    for (int32_t& sum : sums) asm volatile("" : "+r"(sum)::"memory");  // they exist only from here

    const int2 first = corner(tile);
    const int top = first.x + 16 * warp;
#pragma unroll 1
    for (int slab = 0; slab < S::kColumns / kSlab; ++slab) {
      if (top >= p.a.rows || first.y + slab * kSlab >= p.b.rows) break;
      const FourColumns columns(p, first.y + slab * kSlab + lane_id() % 16 * 4);
      // Registers have no run-time index, and unrolling the outer loop would copy all the rest.
#pragma unroll
      for (int own = 0; own < S::kColumns / kSlab; ++own) {
        if (own != slab) continue;
#pragma unroll
        for (int pair = 0; pair < kSlab / 4; ++pair) {
          auto* quad = quad_at(pair % 2 * 8 + lane_id() / 4, pair / 2 * 2 + lane_id() / 2 % 2);
          reinterpret_cast<int2*>(quad)[lane_id() % 2] = {sums[own * 32 + 2 * pair],
                                                          sums[own * 32 + 2 * pair + 1]};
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

CUtensorMap tile_map(const PackedRows& x, int64_t bytes, int rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(bytes), static_cast<cuuint64_t>(x.rows)};
  const auto stride = static_cast<cuuint64_t>(x.stride);
  const cuuint32_t box[] = {kTileBytes, static_cast<cuuint32_t>(rows)};
  const cuuint32_t ones[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<uint8_t*>(x.data), sizes, &stride,
             box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_cuda(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue);
  return map;
}

template <int kGroups>
int64_t count_tiles(const AlignedProducts& p) {
  return ceil_div(p.a.rows, Shape<kGroups>::kRows) * ceil_div(p.b.rows, Shape<kGroups>::kColumns);
}

template <Kind kKind, int kGroups>
void run(const CudaContext& context, const AlignedProducts& p) {
  using S = Shape<kGroups>;
  launch(context, wgmma_kernel<kKind, kGroups>,
         {lesser<int64_t>(count_tiles<kGroups>(p), context.multiprocessors), 128 * kGroups + 128,
          S::kSharedBytes},
         p, tile_map(p.a, p.a_bytes, S::kRows), tile_map(p.b, p.b_bytes, S::kColumns),
         ceil_div(p.a.rows, S::kRows), ceil_div(p.b.rows, S::kColumns));
}

}  // namespace

// For any target but sm_90a the kernel is empty, and so has no barriers.
bool has_wgmma() {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, wgmma_kernel<Kind::SignedSigned, 1>));
  return attributes.sharedSizeBytes > 0;
}

void wgmma_products(const CudaContext& context, const AlignedProducts& p) {
  // A small tile is a quarter of the work, but takes over a third of the time.
  const auto waves = [&](int64_t tiles) { return ceil_div(tiles, context.multiprocessors); };
  const bool small = 2 * waves(count_tiles<1>(p)) < 5 * waves(count_tiles<2>(p));
  dispatch_kind(p.kind(), [&]<Kind kKind>(std::integral_constant<Kind, kKind>) {
    small ? run<kKind, 1>(context, p) : run<kKind, 2>(context, p);
  });
}

}  // namespace torch_ops
