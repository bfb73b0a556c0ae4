// How layer.cu lays out its operands, and turns the weight's integers into the left one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>

#include "common/cuda/cp_async.cuh"
#include "common/cuda/panels.cuh"
#include "common/cuda/warp.cuh"
#include "quantized/kernels.h"

namespace torch_ops::quantized::layer {

constexpr int kWarps = kLayerOutputs / 16;  // that multiply
constexpr int kThreads = kWarps * kWarp;
constexpr int kChunk = 32;  // columns that surely share a group

template <class T, int kBits_, int kWidth_>
struct Shape {
  using Value = T;
  static constexpr int kBits = kBits_, kWidth = kWidth_;
  static constexpr bool kIsExact = std::is_same_v<T, float>;
  static constexpr int kParts = kIsExact ? 3 : 1;
  using Operand = std::conditional_t<kIsExact, BFloat16, T>;

  // A stage is kDepth columns: panels of x for each part, then a tile of the weight.
  static constexpr int kDepth =
      greater<int>(64, lesser<int>(1024 / kBits, std::bit_floor(8192U / (kWidth * kParts))));
  static constexpr int kPanelBytes = kWidth * kLineBytes;
  static constexpr int kPartBytes = kDepth / 64 * kPanelBytes;
  static constexpr int kRowBytes = kDepth * kBits / 8;
  static constexpr int kWeightAt = kParts * kPartBytes;
  static constexpr int kStageBytes = kWeightAt + kLayerOutputs * kRowBytes;
  static_assert(kStageBytes % 1024 == 0 && kLayerColumns % kDepth == 0);

  // For two outputs and one group: words of what to subtract and what to multiply by, in 16 bits
  // each. If kIsExact, two float32 scales follow.
  using Factors = Pack<uint32_t, kIsExact ? 4 : 2>;
  using Table = Factors[8][kWarp + 1];  // a warp's, for 32 groups

  static constexpr int kTablesBytes = kWarps * sizeof(Table);

  TORCH_OPS_HD static constexpr int stages(bool has_wgmma) {
    return lesser(8, ((has_wgmma ? 225 : 98) * 1024 - kTablesBytes) / kStageBytes);
  }
};

// The first of a lane's two outputs, within its block.
__device__ inline int own_output() {
  return threadIdx.x / 4 * 2;
}

// Where a block works.
struct Place {
  int output, row;  // its first
  int slice, begin, end;
};

// (word & mask) ^ flip, in one instruction.
__device__ inline uint32_t masked(uint32_t word, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
}

// An integer in the last bits of 1024 in float16, or of 128 in bfloat16, is added to that number.
template <class S>
struct Widening {
  static constexpr bool kIsHalf = std::is_same_v<typename S::Operand, Half>;
  using Two = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  static constexpr uint32_t kCarrier = kIsHalf ? 0x64006400 : 0x43004300;
  static constexpr int kOffset = S::kBits == 4 ? (kIsHalf ? 1024 : 128) + 8
                                 : kIsHalf     ? 1024 + 128
                                               : 0;

  // The lane's two of eight values, which start at `words`.
  __device__ static uint32_t pair(const uint32_t* words, uint32_t factors) {
    const uint32_t member = lane_id() % 4;
    const auto two = [](uint32_t word) { return bit_cast<Two>(word); };
    Two values;
    if constexpr (S::kBits == 4) {
      values = two(masked(__byte_perm(words[0], 0, 0x4440 + member) * 0x1001, 0x000f000f,
                          kCarrier | 0x00080008));
    } else if (const uint32_t bytes = __byte_perm(words[0], words[1], 0x100 + 0x202 * member);
               kIsHalf) {
      values = two(masked(bytes, 0x00ff00ff, kCarrier | 0x00800080));
    } else {
      // bfloat16 has room for seven bits. The sign bit turns the carrier into 256.
      values = __hsub2_rn(two(masked(bytes, 0x007f007f, kCarrier)),
                          two(masked(bytes, 0x00800080, kCarrier)));
    }
    const Two both = two(factors);
    values = __hsub2_rn(values, Two(both.x, both.x));
    return bit_cast<uint32_t>(S::kIsExact ? values : __hmul2_rn(values, Two(both.y, both.y)));
  }
};

// A warp's scales. Each output has a factor that goes on its sum: its only scale, which is then
// exact, or in float16 its largest, which keeps the others in range.
template <class S>
class Scales {
 public:
  __device__ Scales(const WeightProduct& p, const Place& at, typename S::Table& table)
      : p_(p), table_(table), last_((at.end - 1) >> p.group_shift) {
    const int outputs = static_cast<int>(p.weight.rows),
              output = min(at.output + own_output() / 16 * 16, outputs - 1);
    scales_ = p.scales + output * p.groups, last_row_ = outputs - 1 - output;
    zero_points_ = p.zero_points + output * p.groups;
  }

  __device__ void start(int column) {
    if (p_.groups == 1) {
      for (int i = 0; i < 2; ++i)
        factors_[i] = __ldg(scales_ + min(lane_id() / 4 * 2 + i, last_row_));
    } else if constexpr (kIsHalf) {
      uint32_t most[16] = {};
#pragma unroll 1
      for (int first = column >> p_.group_shift; first <= last_; first += kWarp) {
#pragma unroll
        for (int r = 0; r < 16; ++r)
          most[r] = max(most[r], __float_as_uint(fabsf(__ldg(scales_ + index(r, first)))));
      }
#pragma unroll
      for (int r = 0; r < 16; ++r) {
        const uint32_t largest = greatest_of_lanes(most[r]);
        if (lane_id() / 4 == r / 2) factors_[r % 2] = __uint_as_float(max(largest, 8U << 23)) / 128;
      }
    }
    fill(column);
  }

  // For the 32 groups from this column on. A lane takes one group of all rows.
  __device__ void fill(int column) {
    using Operand = typename S::Operand;
    first_ = column >> p_.group_shift;
    const bool has_groups = p_.groups > 1, has_zero_points = p_.zero_points != nullptr;
    float scales[16];
    int zero_points[16];
#pragma unroll
    for (int r = 0; r < 16; ++r) {
      scales[r] = has_groups ? __ldg(scales_ + index(r, first_)) : 1;
      zero_points[r] = has_zero_points ? __ldg(zero_points_ + index(r, first_)) : 0;
    }
    if (first_ + kWarp <= last_) {
      const uint32_t next = index(lane_id() % 16, first_ + kWarp);
      prefetch(scales_ + next);
      if (has_zero_points) prefetch(zero_points_ + next);
    }
    const float inverses[2] = {__fdividef(1, has_groups ? factors_[0] : 1),
                               __fdividef(1, has_groups ? factors_[1] : 1)};
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 16; r += 2) {
      typename S::Factors both;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale =
            kIsHalf ? scales[r + i] * __shfl_sync(kAllLanes, inverses[i], 2 * r) : scales[r + i];
        both.at[i] = bit_cast<uint32_t>(
            Pack<Operand, 2>{Operand(Widening<S>::kOffset + zero_points[r + i]), Operand(scale)});
        if constexpr (S::kIsExact) both.at[2 + i] = __float_as_uint(scale);
      }
      table_[r / 2][lane_id()] = both;
    }
    __syncwarp();
  }

  __device__ typename S::Factors at(int column) const {
    return table_[lane_id() / 4][(column >> p_.group_shift) - first_];
  }

  // Of the lane's output i.
  __device__ float factor(int i) const { return factors_[i]; }

 private:
  static constexpr bool kIsHalf = Widening<S>::kIsHalf;

  __device__ uint32_t index(int r, int first) const {
    return min(r, last_row_) * static_cast<int>(p_.groups) + min(first + lane_id(), last_);
  }

  const WeightProduct& p_;
  typename S::Table& table_;
  const float* scales_;
  const int8_t* zero_points_;
  int last_row_, last_, first_;
  float factors_[2] = {1, 1};
};

}  // namespace torch_ops::quantized::layer
