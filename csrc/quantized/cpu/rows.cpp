#include "common/cpu/parallel.h"
#include "quantized/output.h"

namespace torch_ops::quantized {

void quantize_rows(const CpuContext& /*context*/, const RowQuantization& p) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    parallel_for(p.rows, ceil_div(1 << 15, p.length + 1), [&](int64_t begin, int64_t end) {
      const int64_t length = p.length;
      for (int64_t row = begin; row < end; ++row) {
        const T* __restrict x = static_cast<const T*>(p.x) + row * length;
        int8_t* __restrict values = p.values + row * length;
        Bits<A> largest = 0;
        for (int64_t k = 0; k < length; ++k)
          largest = greater(largest, magnitude_bits(widen(x[k])));
        const A scale = static_cast<A*>(p.scales)[row] = row_scale<A>(largest);
        for (int64_t k = 0; k < length; ++k) values[k] = saturated<int8_t>(widen(x[k]) / scale);
      }
    });
  });
}

}  // namespace torch_ops::quantized
