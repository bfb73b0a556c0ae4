// Reads runs of eight adjacent pixels at any address, with aligned vector loads.
#pragma once

#include "common/cuda/launch.cuh"

namespace torch_ops::integral_image {

constexpr int kRun = 8;

// The addresses from a tensor's first element to the end of its last.
struct Span {
  uintptr_t begin;
  uintptr_t end;
};

// A thread's runs lie kRun rows apart, so they are all misaligned by the same amount. `fetch` only
// starts the loads, so that several runs can be in flight before `pixels` needs one.
template <class Pixel>
class RunReader {
  static constexpr int kBytes = kRun * sizeof(Pixel);
  static constexpr int kUnit = lesser(kBytes, 16);  // the bytes of one load
  static constexpr int kUnits = kBytes / kUnit + 1;
  using Unit = Pack<uint32_t, kUnit / 4>;

 public:
  struct Fetched {
    Unit units[kUnits];
  };

  __device__ RunReader(const Pixel* first, int64_t row_stride, int count, const Span& span)
      : shift_(reinterpret_cast<uintptr_t>(first) % kUnit),
        aligned_(reinterpret_cast<const char*>(first) - shift_),
        step_(row_stride * kBytes),
        count_(count),
        fit_end_(count),
        span_(span) {
    const auto address = [&](int n) { return reinterpret_cast<uintptr_t>(aligned_ + n * step_); };
    while (fit_begin_ < count && address(fit_begin_) < span.begin) ++fit_begin_;
    const int bytes = kBytes + (shift_ != 0 ? kUnit : 0);
    while (fit_end_ > 0 && address(fit_end_ - 1) + bytes > span.end) --fit_end_;
  }

  __device__ Fetched fetch(int n) const {
    const auto* from = reinterpret_cast<const Unit*>(aligned_ + n * step_);
    Fetched fetched{};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (fits(n) && (u + 1 < kUnits || shift_ != 0)) fetched.units[u] = from[u];
    }
    return fetched;
  }

  // Zeros from run `count` on. Pixels past the end of a row are whatever follows it.
  __device__ Pack<Pixel, kRun> pixels(int n, const Fetched& fetched) const {
    constexpr int kWords = sizeof(Fetched) / 4;
    uint32_t words[kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = fetched.units[w / (kUnit / 4)].at[w % (kUnit / 4)];
    if (shift_ != 0) {
      if constexpr (kUnit > 8) shift_words<2>(words);
      if constexpr (sizeof(Pixel) < 8) shift_words<1>(words);
      if constexpr (sizeof(Pixel) < 4) {
#pragma unroll
        for (int w = 0; w < kBytes / 4; ++w)
          words[w] = __funnelshift_r(words[w], words[w + 1], 8 * shift_);
      }
    }
    if (n < count_ && !fits(n)) {
      // At the tensor's two ends: byte by byte, shifted in from the top.
      const char* first = aligned_ + n * step_ + shift_;
#pragma unroll 1
      for (const char* at = first; at < first + kBytes; ++at) {
        const uint32_t byte = reinterpret_cast<uintptr_t>(at) < span_.end ? *at : 0;
#pragma unroll
        for (int w = 0; w < kBytes / 4; ++w)
          words[w] = __funnelshift_r(words[w], w + 1 < kBytes / 4 ? words[w + 1] : byte, 8);
      }
    }
    Pack<Pixel, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t* word = words + i * sizeof(Pixel) / 4;
      if constexpr (sizeof(Pixel) == 8) {
        run.at[i] = bit_cast<Pixel>(uint64_t{word[1]} << 32 | word[0]);
      } else {
        run.at[i] =
            bit_cast<Pixel>(static_cast<Bits<Pixel>>(word[0] >> (i * sizeof(Pixel) % 4 * 8)));
      }
    }
    return run;
  }

 private:
  template <int kBy, int kWords>
  __device__ void shift_words(uint32_t (&words)[kWords]) const {
    if ((shift_ & 4 * kBy) == 0) return;
#pragma unroll
    for (int w = 0; w < kWords - kBy; ++w) words[w] = words[w + kBy];
  }

  __device__ bool fits(int n) const { return fit_begin_ <= n && n < fit_end_; }

  unsigned shift_;
  const char* aligned_;
  int64_t step_;
  int count_;
  int fit_begin_ = 0;  // the runs whose vector loads stay within the span
  int fit_end_;
  const Span& span_;
};

}  // namespace torch_ops::integral_image
