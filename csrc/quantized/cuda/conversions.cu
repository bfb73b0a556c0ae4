// A thread converts one run, of 32 bytes on its wider side, in vectors where those are aligned.
#include "common/cuda/warp.cuh"
#include "quantized/converters.h"

namespace torch_ops::quantized {
namespace {

template <class T, int kCount>
struct alignas(lesser<size_t>(16, kCount * sizeof(T))) Run {
  static constexpr int kBytes = kCount * sizeof(T), kUnit = lesser(kBytes, 16);
  // The compiler moves only these in one instruction.
  using Unit = std::conditional_t<kUnit == 16, uint4,
                                  std::conditional_t<kUnit == 8, uint2, Bits<Pack<char, kUnit>>>>;
  struct Units {
    Unit at[kBytes / kUnit];
  };
  T at[kCount];

  // The first `count` elements, and then zeros.
  __device__ static Run load(const T* from, int64_t count) {
    if (count >= kCount && is_aligned<Run>(from)) {
      Units units;
#pragma unroll
      for (int n = 0; n < kBytes / kUnit; ++n)
        units.at[n] = __ldg(reinterpret_cast<const Unit*>(from) + n);
      return bit_cast<Run>(units);
    }
    Run run{};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k < count) run.at[k] = from[k];
    }
    return run;
  }

  __device__ void store(T* to, int64_t count) const {
    if (count >= kCount && is_aligned<Run>(to)) {
      const auto units = bit_cast<Units>(*this);
#pragma unroll
      for (int n = 0; n < kBytes / kUnit; ++n) __stwb(reinterpret_cast<Unit*>(to) + n, units.at[n]);
      return;
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k < count) to[k] = at[k];
    }
  }
};

template <class C>
struct ConvertRun {
  using From = typename C::From;
  using To = typename C::To;
  static constexpr int kRun =
      greater<int>(8, 32 / greater(sizeof(From) / C::kFrom, sizeof(To) / C::kTo));
  C converter;
  Matrices m;
  int64_t groups = ceil_div(m.length, m.group), runs = ceil_div(m.group, kRun);

  __device__ void operator()(int64_t n) const {
    const int64_t number = n / runs, row = number / groups, group = number - row * groups;
    const int64_t first = group * m.group + (n - number * runs) * kRun;
    const int64_t count = lesser((group + 1) * m.group, m.length) - first;
    if (count <= 0) return;
    const auto from = Run<From, kRun / C::kFrom>::load(
        static_cast<const From*>(m.from) + row * m.stride + first / C::kFrom,
        ceil_div(count, C::kFrom));
    Run<To, kRun / C::kTo> to;
    converter.template in<kRun>(row, group)(from.at, to.at);
    to.store(static_cast<To*>(m.to) + row * ceil_div(m.length, C::kTo) + first / C::kTo,
             ceil_div(count, C::kTo));
  }
};

// Adjacent lanes share a group.
template <class T>
__global__ void derive_scales_kernel(ScaleDerivation p, int64_t groups, int lanes) {
  constexpr int kCount = 16 / sizeof(T), kTogether = 4;
  const Matrices& m = p.x;
  const int64_t number = global_thread_id() / lanes, row = number / groups,
                first = (number - row * groups) * m.group;
  const int64_t count = row < m.rows ? lesser(m.group, m.length - first) : 0;
  const auto* x = static_cast<const Bits<T>*>(m.from) + row * m.stride + first;
  Reach<T> reach;
  for (int64_t k = threadIdx.x % lanes * kCount; k < count; k += kTogether * lanes * kCount) {
    Run<Bits<T>, kCount> runs[kTogether];
#pragma unroll
    for (int n = 0; n < kTogether; ++n)
      runs[n] = runs[n].load(x + k + n * lanes * kCount, count - k - n * lanes * kCount);
#pragma unroll
    for (int n = 0; n < kTogether * kCount; ++n) reach.add(runs[n / kCount].at[n % kCount]);
  }
  for (int step = 1; step < lanes; step *= 2) {
    const Reach<T> other = this_warp().shfl_xor(reach, step);
    reach.add(other.up), reach.add(other.down);
  }
  if (count > 0 && threadIdx.x % lanes == 0) reach.store(p, number);
}

}  // namespace

void convert(const CudaContext& context, const Matrices& m, const Conversion& conversion) {
  with_converter(m, conversion, [&]<class C>(const C& converter) {
    const ConvertRun<C> job{converter, m};
    for_each(context, m.rows * job.groups * job.runs, job);
  });
}

void derive_scales(const CudaContext& context, const ScaleDerivation& p) {
  dispatch_floats(p.x.from_type, [&]<class T>(T) {
    const int64_t groups = ceil_div(p.x.length, p.x.group);
    int lanes = 1;
    while (lanes < kWarp && 64 * lanes < p.x.group * int64_t{sizeof(T)}) lanes *= 2;
    launch(context, derive_scales_kernel<T>, {ceil_div(p.x.rows * groups * lanes, 128), 128}, p,
           groups, lanes);
  });
}

}  // namespace torch_ops::quantized
