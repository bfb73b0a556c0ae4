// Copies of rows for the other kernels.
#include "common/cuda/launch.cuh"
#include "continuous_conv/cuda/launchers.h"
#include "continuous_conv/influences.h"
#include "continuous_conv/rows.h"

namespace torch_ops::continuous_conv {
namespace {

template <class Body>
__global__ void each_element_kernel(int64_t rows, int64_t channels, int lanes, Body body) {
  const int64_t n = global_thread_id() >> __popc(lanes - 1);
  if (n >= rows) return;
  for (int64_t c = threadIdx.x & (lanes - 1); c < channels; c += lanes) body(n, c);
}

template <class In, class Out>
struct PadRow {
  PointRows<const void*> in;
  int64_t width;
  void* out;

  __device__ void operator()(int64_t n, int64_t c) const {
    static_cast<Out*>(out)[n * width + c] =
        Out(c < in.channels ? widen(static_cast<const In*>(in.data)[n * in.channels + c]) : 0);
  }
};

// A power of two of lanes takes each row.
auto each_element(const CudaContext& context) {
  return [&context]<class Body>(int64_t rows, int64_t channels, const Body& body) {
    constexpr int kThreads = 256;
    int lanes = 1;
    while (lanes < kWarp && lanes < channels) lanes *= 2;
    launch(context, each_element_kernel<Body>, {ceil_div(rows * lanes, kThreads), kThreads}, rows,
           channels, lanes, body);
  };
}

}  // namespace

PointRows<const void*> padded_rows(const CudaContext& context, int64_t count,
                                   PointRows<const void*> in, PatchLayout layout) {
  const bool fits =
      in.dtype == layout.dtype && in.channels == layout.width && is_aligned<uint4>(in.data);
  if (fits || in.dtype == DType::Double) return in;
  void* out = context.allocate(count * layout.width * (layout.dtype == DType::Float ? 4 : 2));
  dispatch<Half, BFloat16, float>(in.dtype, [&]<class T>(T) {
    const auto each = each_element(context);
    if (layout.dtype == DType::Float)
      return each(count, layout.width, PadRow<T, float>{in, layout.width, out});
    each(count, layout.width, PadRow<T, T>{in, layout.width, out});
  });
  return {layout.dtype, layout.width, out};
}

PointRows<const void*> patch_features(const CudaContext& context, const Geometry& g,
                                      PointRows<const void*> in, PatchLayout layout) {
  return padded_rows(context, g.lists.columns, in, layout);
}

void load_rows(const CudaContext& context, const LoadParams& p) {
  load_rows_with(p, each_element(context));
}
void store_rows(const CudaContext& context, const StoreParams& p) {
  store_rows_with(p, each_element(context));
}

void influences(const CudaContext& context, const InfluenceParams& p) {
  find_influences(context, p);
}

}  // namespace torch_ops::continuous_conv
