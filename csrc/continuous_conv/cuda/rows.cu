// The order in which rows are visited, and moving rows into and out of that order.
#include <cub/device/device_radix_sort.cuh>

#include "common/cuda.cuh"
#include "continuous_conv/rows.h"

namespace torch_ops {
namespace {

// Below this the features fit in L2 whatever their order.
constexpr int64_t kOrderRowsFrom = 1 << 16;
constexpr int kBitsPerAxis = 8;

// A row's place on a Z-order curve over cells of half the first extent. The curve repeats in space,
// so it needs no bounding box; any key is a valid one.
template <class T>
__device__ uint32_t curve_key(const Geometry& g, int64_t i) {
  const T extent =
      g.extents != nullptr ? *static_cast<const T*>(g.extents) : static_cast<T>(g.extent);
  uint32_t key = 0;
  for (int a = 0; a < 3; ++a) {
    const auto cell = static_cast<uint32_t>(
        __double2ll_rd(2 * static_cast<const T*>(g.row_positions)[3 * i + a] / extent));
    for (int bit = 0; bit < kBitsPerAxis; ++bit) key |= (cell >> bit & 1) << (3 * bit + a);
  }
  return key;
}

template <class Body>
__global__ void each_element_kernel(int64_t rows, int64_t channels, int lanes, Body body) {
  const int64_t n = global_thread_id() >> __popc(lanes - 1);
  if (n >= rows) return;
  for (int64_t c = threadIdx.x & (lanes - 1); c < channels; c += lanes) body(n, c);
}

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

// Large enough to hide the tail of each launch, and within the limit of 1 GB on scratch memory.
int64_t chunk_bytes(const CudaContext&) {
  return 640 << 20;
}

const int32_t* spatial_order(const CudaContext& context, const Geometry& g, DType dtype) {
  const int64_t rows = g.lists.rows;
  if (rows < kOrderRowsFrom || g.lists.entries < 2 * rows) return nullptr;
  cub::DoubleBuffer<uint32_t> keys(context.scratch<uint32_t>(rows),
                                   context.scratch<uint32_t>(rows));
  cub::DoubleBuffer<int32_t> order(context.scratch<int32_t>(rows), context.scratch<int32_t>(rows));
  for_each(context, rows,
           [g, dtype, keys = keys.Current(), order = order.Current()] __device__(int64_t i) {
             keys[i] = dtype == DType::Double ? curve_key<double>(g, i) : curve_key<float>(g, i);
             order[i] = static_cast<int32_t>(i);
           });
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, order, static_cast<uint32_t>(rows),
                                           0, 3 * kBitsPerAxis, context.stream);
  });
  return order.Current();
}

void load_rows(const CudaContext& context, const LoadParams& p) {
  load_rows_with(p, each_element(context));
}
void store_rows(const CudaContext& context, const StoreParams& p) {
  store_rows_with(p, each_element(context));
}

}  // namespace torch_ops
