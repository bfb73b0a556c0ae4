// A float32 matrix product on Hopper's tensor cores, for a large a and few columns of b.
//
// Two products give float32's accuracy: see tf32.cuh. b is split beforehand. a passes once through
// a ring of shared-memory stages and is split in registers, so the product takes as long as reading
// a.
//
// A stage of b is lifted if all of it is tiny. A warp that finds a tiny part of a multiplies that
// stage without tensor cores.
#pragma once

#include "common/cuda/tf32.cuh"
#include "common/cuda/wgmma.cuh"

namespace torch_ops::continuous_conv::split {

constexpr int kRows = 256;  // of a block's tile: 64 for each warpgroup
constexpr int kColumns = 64;
constexpr int kDepth = 32;  // of a stage
constexpr int kThreads = 512;
constexpr int kStages = 4;

// One stage of b, as wgmma reads it. The last bit of high[0][0], which wgmma ignores, is set if it
// is lifted.
struct Parts {
  Fragment high[kColumns][kDepth / 4];
  Fragment rest[kColumns][kDepth / 4];

  __device__ float value(int k, int column) const {
    const int quad = k / 4 ^ column % 8;
    return __uint_as_float(high[column][quad].at[k % 4] & ~1U) +
           __uint_as_float(rest[column][quad].at[k % 4] << 16) / 2;
  }
};

struct alignas(1024) Stage {
  // Lines of 32 floats, swizzled: one for each row, or if a is transposed, 32 for each 32 rows.
  float a[kRows * kDepth];
  Parts b;
};

static_assert(sizeof(Stage) == 4 * (kRows + 2 * kColumns) * kDepth && 4 * kDepth == kTileBytes);

// [rows, depth] x [depth, columns], in `splits` ranges of the depth that the caller adds up.
struct Product {
  int64_t rows, depth, columns;
  const Parts* b;
  int splits;
  float* out;            // [splits, rows, columns]
  const int32_t* order;  // with one split, row m may go to order[m]
};

inline int64_t count_parts(int64_t depth, int64_t columns) {
  return ceil_div(columns, kColumns) * ceil_div(depth, kDepth);
}

// As many as keep all multiprocessors busy, with a few stages for each.
inline int count_splits(const CudaContext& context, int64_t rows, int64_t depth, int64_t columns) {
  const int64_t tiles = ceil_div(rows, kRows) * ceil_div(columns, kColumns);
  return static_cast<int>(greater<int64_t>(
      1, lesser(context.chip.multiprocessors / tiles, depth / (2 * kStages * kDepth))));
}

// A block takes a stage, and a thread four of its entries. It runs beside the end of the kernel
// before it, and waits for that only so that the product need not.
template <class Value>
__global__ void __launch_bounds__(kColumns* kDepth / 4)
    split_kernel(int64_t depth, int64_t columns, Parts* out, const __grid_constant__ Value value) {
  start_dependents();
  const int64_t steps = ceil_div(depth, kDepth), stage = block::id();
  const int line = threadIdx.x % kColumns, quad = threadIdx.x / kColumns;
  const int64_t column = stage / steps * kColumns + line, first = stage % steps * kDepth + 4 * quad;
  float values[4];
  uint32_t bits = 0;
  for (int k = 0; k < 4; ++k) {
    values[k] = first + k < depth && column < columns ? value(first + k, column) : 0;
    bits |= __float_as_uint(values[k]);
  }
  const bool lifts = !__syncthreads_or(is_sizable(bits));
  Fragment high, rest;
  for (int k = 0; k < 4; ++k) {
    const float x = lifts ? values[k] * kLift : values[k];
    high.at[k] = __float_as_uint(rounded(x)), rest.at[k] = left_rest(x, rounded(x));
  }
  if (threadIdx.x == 0) high.at[0] |= lifts;
  out[stage].high[line][quad ^ line % 8] = high;
  out[stage].rest[line][quad ^ line % 8] = rest;
  if (stage + 1 == gridDim.x) wait_for_predecessor();
}

// Splits the b whose entries are value(k, column). The kernel before it must neither write those
// nor read `out`.
template <class Value>
void split_operand(const CudaContext& context, int64_t depth, int64_t columns, Parts* out,
                   const Value& value) {
  launch_dependent(context, split_kernel<Value>,
                   {count_parts(depth, columns), kColumns * kDepth / 4}, depth, columns, out,
                   value);
}

template <bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Product p, const __grid_constant__ CUtensorMap a_map) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ Stage stages[];
  __shared__ Pipeline<kStages> pipeline;
  pipeline.start(kThreads);
  wait_for_predecessor();
  start_dependents();

  // Blocks that read the same part of a follow each other.
  const auto across = static_cast<unsigned>(ceil_div(p.columns, kColumns));
  const int column_tile = blockIdx.x % across;
  const int split = blockIdx.x / across % p.splits;
  const int top = blockIdx.x / across / p.splits * kRows;
  const int64_t all_steps = ceil_div(p.depth, kDepth);
  const auto first_step = static_cast<int>(all_steps * split / p.splits);
  const int steps = static_cast<int>(all_steps * (split + 1) / p.splits) - first_step;

  const auto load = [&](int step) {
    Stage& stage = stages[step % kStages];
    uint64_t* arrived = pipeline.acquire(step, sizeof(Stage));
    const int k = (first_step + step) * kDepth;
    if constexpr (kTransposed) {
      for (int row = 0; row < kRows; row += 32)
        tma_load_tile(a_map, 4 * (top + row), k, shared_address(stage.a + row * kDepth), arrived);
    } else {
      tma_load_tile(a_map, 4 * k, top, shared_address(stage.a), arrived);
    }
    tma_load(p.b + column_tile * all_steps + first_step + step, sizeof(Parts),
             shared_address(&stage.b), arrived);
  };
  for (int step = 0; threadIdx.x == 0 && step < min(steps, kStages); ++step) load(step);

  // The lane's two rows. For a transposed a they are neighbours, dealt out over the banks.
  const int warp = threadIdx.x / kWarp, group = lane_id() / 4, member = lane_id() % 4;
  const int row = kTransposed ? warp / 2 * 32 + warp % 2 * 8 + group % 2 * 2 + group / 2 % 2 * 16 +
                                    group / 4 * 4
                              : 16 * warp + group;
  constexpr int kOtherRow = kTransposed ? 1 : 8;

  float totals[32] = {};
  float sums[32] = {};
  for (int step = 0; step < steps; ++step) {
    const Stage& stage = stages[step % kStages];
    pipeline.wait_until_filled(step);
    __syncwarp();
    // Of the lane's two rows.
    const auto a_at = [&](int quad, int k) {
      if constexpr (kTransposed) {
        k += 4 * quad;
        return *reinterpret_cast<const Pack<float, 2>*>(stage.a + (row / 32 * 32 + k) * 32 +
                                                        (row % 32 ^ k % 8 * 4));
      } else {
        const float* at = stage.a + row * kDepth + (quad ^ group) * 4 + k;
        return Pack<float, 2>{at[0], at[kOtherRow * kDepth]};
      }
    };
    Fragment high[4], rest[4];  // wgmma drops the low bits of `high` by itself
#pragma unroll
    for (int quad = 0; quad < kDepth / 4; ++quad) {
      const Pack<float, 2> pair = a_at(quad, member);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        high[quad / 2].at[quad % 2 * 2 + side] = __float_as_uint(pair.at[side]);
        rest[quad / 2].at[quad % 2 * 2 + side] = right_rest(pair.at[side]);
      }
    }
    // Tensor cores truncate as they sum. So the small products go first, and each stage starts from
    // zero and is added to the totals with proper rounding.
    const uint64_t b_high = wgmma_descriptor(shared_address(stage.b.high));
    const uint64_t b_rest = wgmma_descriptor(shared_address(stage.b.rest));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma<BFloat16>(sums, rest[k], b_rest + 2 * k, k > 0);
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma<float>(sums, high[k], b_high + 2 * k, true);
    wgmma_commit();
    uint32_t bits[2] = {};
#pragma unroll
    for (int at = 0; at < 16; ++at) bits[at % 2] |= high[at / 4].at[at % 4];
    const bool has_tiny = __any_sync(kAllLanes, is_tiny(bits[0]) | is_tiny(bits[1]));
    const float scale = (stage.b.high[0][0].at[0] & 1) != 0 ? 1 / kLift : 1;
    wgmma_wait_all(sums);
    if (has_tiny) {
#pragma unroll 1
      for (int k = 0; k < kDepth; ++k) {
        const Pack<float, 2> pair = a_at(k / 4, k % 4);
#pragma unroll
        for (int at = 0; at < 32; ++at)
          totals[at] +=
              pair.at[at / 2 % 2] * (stage.b.value(k, at / 4 * 8 + 2 * member + at % 2) * scale);
      }
    } else {
#pragma unroll
      for (int at = 0; at < 32; ++at) totals[at] += sums[at] * scale;
    }
    pipeline.release(step);
    // The others have most likely left the stage before this one.
    if (threadIdx.x == 0 && step > 0 && step - 1 + kStages < steps) load(step - 1 + kStages);
  }

  const bool in_pairs = p.columns % 2 == 0;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int64_t m = top + row + side * kOtherRow;
    if (m >= p.rows) continue;
    float* out = p.out + (split * p.rows + (p.order != nullptr ? p.order[m] : m)) * p.columns;
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const int column = column_tile * kColumns + 8 * j + 2 * member;
      const Pack<float, 2> pair{totals[4 * j + 2 * side], totals[4 * j + 2 * side + 1]};
      if (column >= p.columns) continue;
      if (in_pairs) {
        *reinterpret_cast<Pack<float, 2>*>(out + column) = pair;
      } else {
        out[column] = pair.at[0];
        if (column + 1 < p.columns) out[column + 1] = pair.at[1];
      }
    }
  }
#endif
}

// a is contiguous: [rows, depth], or [depth, rows] if transposed. Its lines are multiples of 16
// bytes, and shorter than 2 GB.
template <bool kTransposed>
void multiply(const CudaContext& context, const float* a, const Product& p) {
  const int64_t bytes = 4 * (kTransposed ? p.rows : p.depth);
  const int64_t blocks = ceil_div(p.rows, kRows) * ceil_div(p.columns, kColumns) * p.splits;
  launch_dependent(
      context, product_kernel<kTransposed>, {blocks, kThreads, kStages * sizeof(Stage)}, p,
      tensor_map(a, kTransposed ? p.depth : p.rows, bytes, bytes, kTransposed ? kDepth : kRows));
}

}  // namespace torch_ops::continuous_conv::split
