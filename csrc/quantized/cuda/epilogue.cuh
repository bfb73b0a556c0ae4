// From raw sums to the output. A thread keeps four adjacent columns, and goes down the rows.
#pragma once

#include "common/cuda/launch.cuh"
#include "quantized/cuda/launchers.h"
#include "quantized/output.h"

namespace torch_ops::quantized {

// Total is int32, or a float type for sums that b's scales are already in.
template <class Total>
class FourColumns {
  static constexpr bool kIsRaw = std::is_integral_v<Total>;

 public:
  __device__ FourColumns(const AlignedProducts& p, int64_t n)
      : p_(p), n_(n), is_plain_(p.out.c.data == nullptr && !p.out.wide && n + 4 <= p.out.columns) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t column = lesser(n + i, p.out.columns - 1);
      terms_[i] =
          p.correction.by_column != nullptr ? p.correction.by_column[column] : Pack<int32_t, 2>{};
      scales_[i] = is_plain_ && kIsRaw ? p.out.b_scale.at<float>(column, 0, 1) : 1;
      biases_[i] = is_plain_ ? p.out.bias.at<float>(column, 0, 0) : 0;
    }
  }

  // Stores sums(i) in row first + i step, for i < kCount. The common outputs have loops of their
  // own.
  template <int kCount, class Sums>
  __device__ void store_rows(int64_t first, int step, const Sums& sums) const {
    const Output& out = p_.out;
    const auto count = static_cast<int>(lesser<int64_t>(kCount, ceil_div(p_.a.rows - first, step)));
    const auto corrected = [&](int i) { return correct(first + i * step, sums(i)); };
    const auto scaled = [&](int i) {
      const float scale = out.a_scale.at<float>(first + i * step, 0, 1);
      const Pack<Total, 4> exact = corrected(i);
      Pack<float, 4> reals;
#pragma unroll
      for (int c = 0; c < 4; ++c)
        reals.at[c] = static_cast<float>(exact.at[c]) * scales_[c] * scale + biases_[c];
      return reals;
    };
    if (kIsRaw && is_plain_ && !out.is_scaled() && out.dtype == DType::Int32)
      return store_packs<int32_t>(first, step, count, corrected);
    if (is_plain_ && out.is_scaled()) {
      if (out.dtype == DType::BFloat16) return store_packs<BFloat16>(first, step, count, scaled);
      if (out.dtype == DType::Half) return store_packs<Half>(first, step, count, scaled);
      if (out.dtype == DType::Float) return store_packs<float>(first, step, count, scaled);
    }
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Pack<Total, 4> exact = corrected(i);
#pragma unroll 1
      for (int64_t n = n_; n < lesser(n_ + 4, out.columns); ++n) {
        if constexpr (kIsRaw) {
          store_sum(out, first + i * step, n, exact.at[0]);
        } else {
          store_scaled(out, first + i * step, n, exact.at[0]);
        }
        exact = {exact.at[1], exact.at[2], exact.at[3]};
      }
    }
  }

 private:
  __device__ Pack<Total, 4> correct(int64_t m, Pack<Total, 4> sums) const {
    if (!kIsRaw || p_.correction.by_row == nullptr) return sums;
    // The terms may wrap; their sum does not.
    const Pack<int32_t, 2> own = p_.correction.by_row[m];
    const auto times = [](uint32_t x, uint32_t y) { return x * y; };
#pragma unroll
    for (int c = 0; c < 4; ++c)
      sums.at[c] = times(p_.correction.factor, sums.at[c]) + times(own.at[0], terms_[c].at[0]) +
                   times(own.at[1], terms_[c].at[1]);
    return sums;
  }

  template <class T, class Values>
  __device__ void store_packs(int64_t first, int step, int count, const Values& values) const {
    T* out = static_cast<T*>(p_.out.data) + first * p_.out.columns + n_;
#pragma unroll 2
    for (int i = 0; i < count; ++i, out += step * p_.out.columns) {
      const auto row = values(i);
      Pack<T, 4> pack;
#pragma unroll
      for (int c = 0; c < 4; ++c) pack.at[c] = saturated<T>(row.at[c]);
      if (p_.out.columns % 4 == 0) {
        *reinterpret_cast<Pack<T, 4>*>(out) = pack;
      } else {
#pragma unroll
        for (int c = 0; c < 4; ++c) out[c] = pack.at[c];
      }
    }
  }

  const AlignedProducts& p_;
  int64_t n_;
  bool is_plain_;
  Pack<int32_t, 2> terms_[4];
  float scales_[4];
  float biases_[4];
};

}  // namespace torch_ops::quantized
