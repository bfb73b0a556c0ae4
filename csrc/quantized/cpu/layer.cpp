// The product of a few float rows with an 8- or 4-bit weight, which is widened in registers.
//
// A vector of the weight's words is a block of columns. Shifts take the same field out of all
// words, so x is first put into that order. A thread takes some rows of the weight, a few at a
// time.
#include <algorithm>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "quantized/kernels.h"

namespace torch_ops::quantized {
namespace {

constexpr int64_t kRun = 2048;  // columns that are summed apart, so that a row keeps its digits

// kRows rows of x by kOutputs of the weight.
template <int kBytes, int kBits, int kRows>
struct Tile {
  static constexpr int kLanes = kBytes / 4, kFields = 32 / kBits, kBlock = kLanes * kFields;
  static constexpr int kOutputs = kBytes == 64 ? 4 : 2;
  using Floats = Simd<float, kLanes>;
  using Words = Simd<int32_t, kLanes>;

  const WeightProduct& p;
  int64_t outputs[kOutputs];
  Words lane_groups;  // after the block's first

  Tile(const WeightProduct& p, int64_t first) : p(p) {
    for (int o = 0; o < kOutputs; ++o) outputs[o] = std::min(first + o, p.weight.rows - 1);
    for (int l = 0; l < kLanes; ++l) lane_groups[l] = l * kFields >> p.group_shift;
  }

  // For each lane of the block at column k, from a row of scales or zero points.
  template <class T>
  Floats spread(const T* row, int64_t k) const {
    const int64_t group = k >> p.group_shift;
    Floats out = static_cast<float>(row[group]) - Floats{};
#pragma GCC unroll 4
    for (int g = 1; g < kBlock / 32; ++g) {
      if (g > (kBlock - 1) >> p.group_shift) break;
      out = lane_groups == g ? static_cast<float>(row[std::min(group + g, p.groups - 1)]) - Floats{}
                             : out;
    }
    return out;
  }

  // `bytes` of the block exist.
  void add_block(const float* x, int64_t pitch, int64_t k, size_t bytes,
                 Floats (&sums)[kRows][kOutputs]) const {
    Simd<uint32_t, kLanes> words[kOutputs] = {};
    Floats scales[kOutputs], offsets[kOutputs] = {};
#pragma GCC unroll 4
    for (int o = 0; o < kOutputs; ++o) {
      const uint8_t* from = p.weight.data + outputs[o] * p.weight.stride + k * kBits / 8;
      __builtin_prefetch(from + kOutputs * p.weight.stride);
      Simd<uint32_t, kLanes> own{};
      memcpy(&own, from, bytes);
      words[o] = own;
      scales[o] = spread(p.scales + outputs[o] * p.groups, k);
      if (p.zero_points != nullptr)
        offsets[o] = -scales[o] * spread(p.zero_points + outputs[o] * p.groups, k);
    }
#pragma GCC unroll 8
    for (int f = 0; f < kFields; ++f) {
#pragma GCC unroll 4
      for (int o = 0; o < kOutputs; ++o) {
        const Words values =
            reinterpret_cast<Words>(words[o] << (32 - kBits * (f + 1))) >> (32 - kBits);
        const Floats weights =
            multiply_add(__builtin_convertvector(values, Floats), scales[o], offsets[o]);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Floats own =
              reinterpret_cast<const UnalignedSimd<float, kLanes>*>(x + r * pitch + k)[f];
          sums[r][o] = multiply_add(weights, own, sums[r][o]);
        }
      }
    }
  }

  // out: the tile's corner in [rows, outputs].
  void multiply(const float* x, int64_t pitch, float* out) const {
    double totals[kRows][kOutputs] = {};
    for (int64_t first = 0; first < p.length; first += kRun) {
      Floats sums[kRows][kOutputs] = {};
      const int64_t end = std::min(first + kRun, p.length);
      int64_t k = first;
      for (; k + kBlock <= end; k += kBlock) add_block(x, pitch, k, kBytes, sums);
      if (k < end) add_block(x, pitch, k, ceil_div((end - k) * kBits, 8), sums);
#pragma GCC unroll 16
      for (int n = 0; n < kRows * kOutputs; ++n)
        totals[n / kOutputs][n % kOutputs] +=
            sum_of_lanes<kLanes>(sums[n / kOutputs][n % kOutputs]);
    }
    for (int o = 0; o < kOutputs; ++o) {
      for (int r = 0; r < kRows; ++r)
        out[r * p.weight.rows + outputs[o]] =
            static_cast<float>(totals[r][o]) + p.bias_at(outputs[o]);
    }
  }

  template <int kCount>
  static float sum_of_lanes(Simd<float, kCount> all) {
    if constexpr (kCount == 2) {
      return all[0] + all[1];
    } else {
      Simd<float, kCount / 2> halves[2];
      memcpy(halves, &all, sizeof(all));
      return sum_of_lanes<kCount / 2>(halves[0] + halves[1]);
    }
  }
};

template <int kBytes, int kBits, int kRows = 4>
void multiply_rows(const WeightProduct& p, const float* x, int64_t pitch, int64_t row,
                   int64_t begin, int64_t end, float* out) {
  using Own = Tile<kBytes, kBits, kRows>;
  for (; row + kRows <= p.rows; row += kRows) {
    for (int64_t first = begin; first < end; first += Own::kOutputs)
      Own(p, first).multiply(x + row * pitch, pitch, out + row * p.weight.rows);
  }
  if constexpr (kRows > 1)
    multiply_rows<kBytes, kBits, kRows / 2>(p, x, pitch, row, begin, end, out);
}

}  // namespace

void weight_product(const CpuContext& /*context*/, const WeightProduct& p,
                    const LayerPlan& /*plan*/) {
  const int lanes = vector_bytes() / 4, fields = 32 / p.weight.bits, block = lanes * fields;
  const int64_t pitch = ceil_div(p.length, block) * block;
  std::vector<Pack<float, 16>> ordered(ceil_div(p.rows * pitch, 16));
  std::vector<float> wide(p.dtype == DType::Float ? 0 : p.rows * p.weight.rows);
  auto* x = reinterpret_cast<float*>(ordered.data());
  float* out = wide.empty() ? static_cast<float*>(p.out) : wide.data();

  dispatch<Half, BFloat16, float>(p.dtype, [&]<class T>(T) {
    for (int64_t first = 0; first < p.rows * pitch; first += block) {
      const int64_t row = first / pitch, k = first - row * pitch;
      const T* from = static_cast<const T*>(p.x) + row * p.length + k;
      for (int at = 0, shift = fields == 8 ? 3 : 2; at < std::min<int64_t>(block, p.length - k);
           ++at)
        x[first + int64_t{at & (fields - 1)} * lanes + (at >> shift)] = widen(from[at]);
    }
  });
  // Few enough to stay in cache for all rows of x.
  const int64_t together = 4 * ceil_div(1 << 15, pitch);
  parallel_for_vectors(
      ceil_div(p.weight.rows, together),
      [&]<int kBytes>(std::integral_constant<int, kBytes>, int64_t n) {
        const WeightProduct own = p;  // no store can alias a local copy
        const int64_t begin = n * together, end = std::min(begin + together, p.weight.rows);
        own.weight.bits == 4 ? multiply_rows<kBytes, 4>(own, x, pitch, 0, begin, end, out)
                             : multiply_rows<kBytes, 8>(own, x, pitch, 0, begin, end, out);
      });
  if (wide.empty()) return;
  dispatch<Half, BFloat16>(p.dtype, [&]<class T>(T) {
    std::ranges::transform(wide, static_cast<T*>(p.out), [](float sum) { return T(sum); });
  });
}

}  // namespace torch_ops::quantized
