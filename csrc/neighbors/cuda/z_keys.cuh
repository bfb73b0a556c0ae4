// Integer keys for the points of a box, which rank them as ZOrder does unless two are equal. ZOrder
// takes 50 instructions. The grid is fitted to the box, so few points share a key.
#pragma once

#include "common/cuda/warp.cuh"
#include "neighbors/z_grid.h"

namespace torch_ops::neighbors {

// Moves bit n of ten to bit 3 n.
__device__ inline uint32_t spread(uint32_t x) {
  x = x * 0x10001 & 0xff0000ff;
  x = x * 0x101 & 0x0f00f00f;
  x = x * 0x11 & 0xc30c30c3;
  return x * 0x5 & 0x49249249;
}

template <class T>
struct Bounds {
  Box<T> box;  // its `first` is the first cloud
  int32_t last_cloud = 0;

  __device__ Bounds with(const Point<T>& point) const {
    const auto& [x, y, z] = point.at;
    return {box.joined({{x, y, z}, {x, y, z}, point.cloud}), max(last_cloud, point.cloud)};
  }

  __device__ Bounds of_all_lanes() const {
    Bounds all{{.first = least_of_lanes(box.first)}, greatest_of_lanes(last_cloud)};
    for (int a = 0; a < 3; ++a)
      all.box.low[a] = least_of_lanes(box.low[a]), all.box.high[a] = greatest_of_lanes(box.high[a]);
    return all;
  }
};

template <class T>
class ZKeys {
 public:
  static constexpr int kBits = 52;

  // Fits these keys, in shared memory like `of_warp`, to the points of all threads of a block. It
  // ends with a barrier.
  __device__ void fit(const Bounds<T>& own, Bounds<T>* of_warp) {
    const Bounds<T> warps = own.of_all_lanes();
    if (lane_id() == 0) of_warp[threadIdx.x / kWarp] = warps;
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const ZKeys fitted(of_warp[min(lane_id(), blockDim.x / kWarp - 1)].of_all_lanes());
      if (threadIdx.x == 0) *this = fitted;
    }
    __syncthreads();
  }

  __device__ bool covers(const Point<T>& point) const {
    bool is_inside = (point.cloud >= bounds_.box.first) & (point.cloud <= bounds_.last_cloud);
    for (int a = 0; a < 3; ++a)
      is_inside &= (point.at[a] >= bounds_.box.low[a]) & (point.at[a] <= bounds_.box.high[a]);
    return is_inside;
  }

  __device__ uint64_t operator()(const Point<T>& point) const {
    uint32_t low = 0, high = 0;
    for (int a = 0; a < 3; ++a) {
      const uint32_t cell = grid_.cell(point, a);
      low = 2 * low + spread(cell % 1024), high = 2 * high + spread(cell / 1024);
    }
    const uint64_t cloud = static_cast<uint32_t>(point.cloud - bounds_.box.first);
    return cloud << 3 * bits_ | uint64_t{high} << 30 | low;
  }

 private:
  __device__ explicit ZKeys(const Bounds<T>& bounds)
      : bounds_(bounds),
        bits_((kBits - (32 - __clz(bounds.last_cloud - bounds.box.first))) / 3),
        grid_(bounds.box, bits_) {}

  Bounds<T> bounds_;
  int bits_;  // of each axis
  ZGrid<T> grid_;
};

}  // namespace torch_ops::neighbors
