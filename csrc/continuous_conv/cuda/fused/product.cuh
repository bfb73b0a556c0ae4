// A warpgroup's product of the filter, which streams from L2 into registers, with up to 64 rows of
// points in shared memory. It is wgmma on Hopper, and the same from ldmatrix and mma.sync
// elsewhere.
#pragma once

#include "common/cuda/wgmma.cuh"
#include "continuous_conv/cuda/fused/format.cuh"

namespace torch_ops::continuous_conv::fused {

constexpr int kWarpgroup = 128;  // threads

constexpr int kSide = 64;  // the filter's lines in one product

// The points' operand lies in panels, each with one line of every row. The 16-byte chunks of a line
// are swizzled by its row, as wgmma wants them.
constexpr int kLineBytes = 128;

__device__ inline unsigned swizzled(unsigned row, unsigned byte) {
  return row * kLineBytes + (byte ^ row % 8 * 16);
}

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

// Shows the stores that came before it to the products that come after.
__device__ inline void publish_panels() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_async_proxy();
#endif
}

// 64 of the filter's lines, 64 deep in one part or 32 deep in two, as the threads hold them.
struct FilterBatch {
  Fragment steps[4][kWarpgroup];  // of 16 in depth: the high parts, then any low ones

  __device__ void load(Fragment (&to)[4]) const {
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      // It would push the features out of L1.
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to[s].at[0]), "=r"(to[s].at[1]), "=r"(to[s].at[2]), "=r"(to[s].at[3])
                   : "l"(__cvta_generic_to_global(&steps[s][threadIdx.x % kWarpgroup]))
                   : "memory");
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

  // A batch times the operand whose parts start at these addresses, in the first row.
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
    wgmma_commit();

    wgmma_wait_all(at);
#else
    if (!adds) memset(at, 0, sizeof(at));
    const int row = lane_id() / 16 * 8 + lane_id() % 8, byte = lane_id() / 8 % 2 * 16;
#pragma unroll
    for (int j = 0; j < kRows / 8; j += 2) {
      if (8 * j >= rows) break;
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const auto load = [&](uint32_t part) {
          return load_blocks((part + 32 * s + byte ^ row % 8 * 16) + (8 * j + row) * kLineBytes);
        };
        const auto add = [&](const Fragment& left, const Fragment& right) {
          mma<Half>(reinterpret_cast<float (&)[4]>(at[4 * j]), left, right.at);
          mma<Half>(reinterpret_cast<float (&)[4]>(at[4 * j + 4]), left, right.at + 2);
        };
        const Fragment b = load(high);
        if constexpr (kParts == 2) add(a[kSteps + s], b), add(a[s], load(low));
        add(a[s], b);
      }
    }
#endif
  }
};

// Calls use(n, batch) for `count` batches, and before that wait(), once the first is on its way.
template <class Wait, class Use>
__device__ void stream_filter(const FilterBatch* batches, int count, const Wait& wait,
                              const Use& use) {
  const uint32_t zero = gridDim.y - 1;
  Fragment a[2][4];
  batches[0].load(a[0]);
  wait();
#pragma unroll 1
  for (int n = 0; n < count;) {
#pragma unroll
    for (int side = 0; side < 2; ++side, ++n) {
      if (side > 0 && n >= count) break;
      // A wait for this batch would include the next, if that had been started. So its address
      // depends on this one, by a zero that the compiler cannot see.
      if (n + 1 < count) batches[n + 1 + (a[side][3].at[3] & zero)].load(a[1 - side]);
      use(n, a[side]);
    }
  }
}

// The same with kAhead in flight. Only in code without branches has each its own wait.
template <int kCount, int kAhead, class Wait, class Use>
__device__ void stream_filter(const FilterBatch* batches, const Wait& wait, const Use& use) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Fragment a[kAhead][4];
#pragma unroll
  for (int n = 0; n < kAhead; ++n) batches[n].load(a[n]);
  wait();
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    use(n, a[n % kAhead]);
    if (n + kAhead < kCount) batches[n + kAhead].load(a[n % kAhead]);
  }
#else
  stream_filter(batches, kCount, wait, use);
#endif
}

}  // namespace torch_ops::continuous_conv::fused
