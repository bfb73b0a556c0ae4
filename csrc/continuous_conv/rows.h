// Moving one element between a matrix of all points and a chunk's matrix, on either device.
#pragma once

#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {

template <class In>
struct LoadRow {
  LoadParams p;

  TORCH_OPS_HD void operator()(int64_t n, int64_t c) const {
    const int64_t i = p.chunk[n];
    const Acc<In> value = widen(static_cast<const In*>(p.in.data)[i * p.in.channels + c]);
    static_cast<Acc<In>*>(p.out)[n * p.in.channels + c] = p.rows.row(i).size() > 0 ? value : 0;
  }
};

template <class Out>
struct StoreRow {
  StoreParams p;

  TORCH_OPS_HD void operator()(int64_t n, int64_t c) const {
    static_cast<Out*>(p.out.data)[p.chunk[n] * p.out.channels + c] =
        Out(static_cast<const Acc<Out>*>(p.in)[n * p.out.channels + c]);
  }
};

// run(rows, channels, body) calls body(n, c) for every element.
template <class Run>
void load_rows_with(const LoadParams& p, const Run& run) {
  dispatch_floats(p.in.dtype, [&]<class T>(T) { run(p.chunk.size, p.in.channels, LoadRow<T>{p}); });
}

template <class Run>
void store_rows_with(const StoreParams& p, const Run& run) {
  dispatch_floats(p.out.dtype,
                  [&]<class T>(T) { run(p.chunk.size, p.out.channels, StoreRow<T>{p}); });
}

}  // namespace torch_ops::continuous_conv
