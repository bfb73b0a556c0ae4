// A thread takes one run of one column, and the lanes of a warp adjacent columns.
#include "common/cuda/launch.cuh"
#include "integral_image/windows.h"

namespace torch_ops::integral_image {
namespace {

constexpr int kWarps = 8;
constexpr int kTileRows = kWarps * kLongRun;

template <class In, class Out, int kRun, class Emit>
__device__ void sum_column(const WindowPlan& p, int64_t b, int64_t run, int64_t x,
                           const Emit& emit) {
  const In* column = p.in.at<const In>(b, 0, x);
  sum_run<kRun, std::is_same_v<Out, double>>(
      p, run, p.known_rows > 0 ? *p.middles.at<const double>(b, run, x) : 0.0,
      [&](int64_t y) { return static_cast<double>(widen(column[y * p.in.row_stride])); },
      [&](int i, double result) { emit(i, static_cast<Acc<Out>>(result)); });
}

// For an output whose columns are contiguous. A block takes 32 columns of kWarps runs, and turns
// them round in shared memory so that it also stores whole lines.
template <class In, class Out, int kRun>
__global__ void __launch_bounds__(kWarps* kWarp)
    transposing_kernel(const __grid_constant__ WindowPlan p, unsigned across, unsigned down) {
  __shared__ Acc<Out> tile[kWarp][kTileRows + 1];
  const int warp = threadIdx.x / kWarp;
  const int64_t b = blockIdx.x / across / down;
  const int64_t first_run = int64_t{blockIdx.x / across % down} * kWarps;
  const int64_t left = int64_t{blockIdx.x % across} * kWarp;
  if (left + lane_id() < p.in.width && first_run + warp < p.runs) {
    sum_column<In, Out, kRun>(
        p, b, first_run + warp, left + lane_id(),
        [&](int i, Acc<Out> result) { tile[lane_id()][warp * kLongRun + i] = result; });
  }
  __syncthreads();
  const int64_t top = p.out_row(first_run);
  for (int x = warp; x < kWarp && left + x < p.in.width; x += kWarps) {
    Out* column = p.out.at<Out>(b, 0, left + x);
#pragma unroll
    for (int step = 0; step < kTileRows; step += kWarp) {
      const int64_t y = top + step + lane_id();
      if (0 <= y && y < p.out.height) column[y] = Out(tile[x][step + lane_id()]);
    }
  }
}

// For any layout, and for images too thin to fill a tile.
template <class In, class Out, int kRun>
struct SumColumn {
  WindowPlan p;

  __device__ void operator()(int64_t n) const {
    const int64_t b = n / p.in.width / p.runs;
    const int64_t run = n / p.in.width % p.runs;
    const int64_t x = n % p.in.width;
    sum_column<In, Out, kRun>(p, b, run, x, [&](int i, Acc<Out> result) {
      const int64_t y = p.out_row(run) + i;
      if (0 <= y && y < p.out.height) *p.out.at<Out>(b, y, x) = Out(result);
    });
  }
};

template <class In, class Out>
void sum_windows_as(const CudaContext& context, const WindowParams& params) {
  dispatch_run<In>(context, params, [&](const WindowPlan& p, auto run) {
    constexpr int kRun = decltype(run)::value;
    if (p.out.row_stride != 1 || p.in.width < kWarp / 2 || p.runs < 2) {
      return for_each(context, p.in.batch * p.runs * p.in.width, SumColumn<In, Out, kRun>{p});
    }
    const int64_t across = ceil_div(p.in.width, kWarp);
    const int64_t down = ceil_div(p.runs, kWarps);
    launch(context, transposing_kernel<In, Out, kRun>, {p.in.batch * down * across, kWarps * kWarp},
           p, across, down);
  });
}

}  // namespace

void sum_windows(const CudaContext& context, const WindowParams& p) {
  if (p.in.dtype == DType::Double) return sum_windows_as<double, double>(context, p);
  if (p.in.dtype == DType::Float) {
    return dispatch<Half, BFloat16, float>(
        p.out.dtype, [&]<class Out>(Out) { sum_windows_as<float, Out>(context, p); });
  }
  dispatch<uint8_t, Half, BFloat16>(p.in.dtype,
                                    [&]<class In>(In) { sum_windows_as<In, float>(context, p); });
}

}  // namespace torch_ops::integral_image
