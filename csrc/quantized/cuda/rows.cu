// A block takes a row. Its second read comes from the cache.
#include "common/cuda/launch.cuh"
#include "quantized/output.h"

namespace torch_ops::quantized {
namespace {

template <class T, int kPack>
__global__ void quantize_rows_kernel(RowQuantization p) {
  using A = Acc<T>;
  const auto* x =
      reinterpret_cast<const Pack<T, kPack>*>(static_cast<const T*>(p.x) + block::id() * p.length);
  const int64_t count = p.length / kPack;
  Bits<A> largest = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
    const Pack<T, kPack> pack = x[i];
    for (const T& value : pack.at) largest = greater(largest, magnitude_bits(widen(value)));
  }
  const A scale =
      row_scale<A>(block::reduce(largest, [](auto a, auto b) { return greater(a, b); }));
  if (threadIdx.x == 0) static_cast<A*>(p.scales)[block::id()] = scale;
  block::transform(x, count,
                   reinterpret_cast<Pack<int8_t, kPack>*>(p.values + block::id() * p.length),
                   [&](Pack<T, kPack> pack) {
                     Pack<int8_t, kPack> values;
                     for (int i = 0; i < kPack; ++i)
                       values.at[i] = saturated<int8_t>(widen(pack.at[i]) / scale);
                     return values;
                   });
}

}  // namespace

void quantize_rows(const CudaContext& context, const RowQuantization& p) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    constexpr int kPack = 16 / sizeof(T);
    const bool packed = p.length % kPack == 0 && is_aligned<Pack<T, kPack>>(p.x);
    const auto warps = static_cast<int>(lesser<int64_t>(8, 1 + p.length / (2 * kPack * kWarp)));
    launch(context, packed ? quantize_rows_kernel<T, kPack> : quantize_rows_kernel<T, 1>,
           {p.rows, warps * kWarp}, p);
  });
}

}  // namespace torch_ops::quantized
