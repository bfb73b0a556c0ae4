// A warpgroup's product of the filter, which streams from L2 into registers, with up to 64 rows of
// points in panels. It is wgmma on Hopper, and the same from ldmatrix and mma.sync elsewhere.
#pragma once

#include "common/cuda/panels.cuh"
#include "continuous_conv/cuda/fused/format.cuh"

namespace torch_ops::continuous_conv::fused {

constexpr int kWarpgroup = 128;  // threads

constexpr int kSide = 64;  // the filter's lines in one product

// wgmma reads all kRows rows, however many are used.
template <int kRows>
__device__ int panel_bytes(int rows) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return kRows * kLineBytes;
#else
  return rows * kLineBytes;
#endif
}

inline int panel_bytes(const Chip& chip, int most_rows, int rows) {
  return (chip.has_wgmma ? most_rows : rows) * kLineBytes;
}

// 64 of the filter's lines, 64 deep in one part or 32 deep in two, as the threads hold them.
struct FilterBatch {
  Fragment steps[4][kWarpgroup];  // of 16 in depth: the high parts, then any low ones

  // It stays out of L1, where it would push out the features. That alone would also make it the
  // first to leave L2.
  __device__ void load(Fragment (&to)[4]) const {
#if __CUDA_ARCH__ >= 800
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
#endif
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      const Fragment* from = &steps[s][threadIdx.x % kWarpgroup];
#if __CUDA_ARCH__ >= 800
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                   : "=r"(to[s].at[0]), "=r"(to[s].at[1]), "=r"(to[s].at[2]), "=r"(to[s].at[3])
                   : "l"(__cvta_generic_to_global(from)), "l"(policy)
                   : "memory");
#else
      to[s] = bit_cast<Fragment>(__ldcg(reinterpret_cast<const uint4*>(from)));
#endif
    }
  }

  // Stores the parts of a line's entries at an even depth and the next.
  template <int kParts>
  __device__ void put(int line, int depth, Pack<uint32_t, kParts> parts) {
    const int thread = line / 16 * kWarp + line % 8 * 4 + depth % 8 / 2;
    for (int part = 0; part < kParts; ++part)
      steps[2 * part + depth / 16][thread].at[depth % 16 / 8 * 2 + line % 16 / 8] = parts.at[part];
  }
};

template <int kParts>
constexpr int kBatchDepth = 64 / kParts;

// In warp w of the warpgroup, at[4 j + 2 i + c] is the filter's line 16 w + 8 i + lane / 4 times
// row 8 j + 2 (lane % 4) + c.
template <int kRows>
struct Sums {
  float at[kRows / 2];

  __device__ static int line(int i) { return threadIdx.x / kWarp % 4 * 16 + 8 * i + lane_id() / 4; }
  __device__ static int row(int j, int c) { return 8 * j + lane_id() % 4 * 2 + c; }

  // Adds a batch times the operand whose parts start at these addresses, in the first row. The sums
  // are there after finish().
  template <int kParts>
  __device__ void multiply(const Fragment (&a)[4], uint32_t high, uint32_t low, int rows,
                           bool adds) {
    constexpr int kSteps = 4 / kParts;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const uint64_t b[2] = {wgmma_descriptor(high), wgmma_descriptor(low)};
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < kSteps && kParts == 2; ++s) {
      wgmma<Half>(at, a[kSteps + s], b[0] + 2 * s, adds || s > 0);
      wgmma<Half>(at, a[s], b[1] + 2 * s, true);
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s)
      wgmma<Half>(at, a[s], b[0] + 2 * s, adds || kParts == 2 || s > 0);

#else
    if (!adds) memset(at, 0, sizeof(at));
#pragma unroll
    for (int j = 0; j < kRows / 8; j += 2) {
      if (8 * j >= rows) break;
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const auto load = [&](uint32_t part) { return load_from_panel(part + 32 * s, 8 * j); };
        const auto add = [&](const Fragment& left, const Fragment& right) {
          mma_with_panel<Half>(at + 4 * j, left, right);
        };
        const Fragment b = load(high);
        if constexpr (kParts == 2) add(a[kSteps + s], b), add(a[s], load(low));
        add(a[s], b);
      }
    }
#endif
  }

  __device__ void finish() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma_commit();
    wgmma_wait_all(at);
#endif
  }
};

// Calls use(n, batches) for `count` batches, kTogether at a time, while the next are in flight.
// Before that it calls wait(), once the first are on their way.
template <int kTogether, class Wait, class Use>
__device__ void stream_filter(const FilterBatch* batches, int count, const Wait& wait,
                              const Use& use) {
  const uint32_t zero = gridDim.y - 1;
  Fragment a[2][kTogether][4];
  const auto load = [&](const FilterBatch* first, int side) {
#pragma unroll
    for (int n = 0; n < kTogether; ++n) first[n].load(a[side][n]);
  };
  load(batches, 0);
  wait();
#pragma unroll 1
  for (int n = 0; n < count;) {
#pragma unroll
    for (int side = 0; side < 2; ++side, n += kTogether) {
      if (side > 0 && n >= count) break;
      // A wait for these would include the next, if they had been started. So their address depends
      // on these, by a zero that the compiler cannot see.
      uint32_t none = zero;
#pragma unroll
      for (int at = 0; at < 4 * kTogether; ++at) none &= a[side][at / 4][at % 4].at[0];
      const int next = n + kTogether + none;
      if (next < count) load(batches + next, 1 - side);
      use(n, a[side]);
    }
  }
}

// The same one at a time. In code without branches each load has
// its own wait, so this keeps more in flight with as many registers.
template <int kCount, class Wait, class Use>
__device__ void stream_filter_unrolled(const FilterBatch* batches, const Wait& wait,
                                       const Use& use) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kAhead = 2;
  Fragment a[kAhead][1][4];
#pragma unroll
  for (int n = 0; n < kAhead; ++n) batches[n].load(a[n][0]);
  wait();
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    use(n, a[n % kAhead]);
    if (n + kAhead < kCount) batches[n + kAhead].load(a[n % kAhead][0]);
  }
#else
  stream_filter<1>(batches, kCount, wait, use);
#endif
}

}  // namespace torch_ops::continuous_conv::fused
