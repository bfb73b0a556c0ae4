// Reductions and scans within a warp.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "common/cuda/launch.cuh"

namespace torch_ops {

namespace cg = cooperative_groups;

__device__ inline auto this_warp() {
  return cg::tiled_partition<kWarp>(cg::this_thread_block());
}

// Reduces over the lanes whose numbers differ only in the bits from `first` up to `lanes`, both
// powers of two, and gives each the result. With first = 1 those are `lanes` adjacent ones.
template <class T, class Op>
__device__ T reduce_lanes(T value, Op op, int lanes, int first = 1, unsigned callers = kAllLanes) {
  for (int step = first; step < lanes; step *= 2)
    value = op(value, __shfl_xor_sync(callers, value, step));
  return value;
}

template <class T>
__device__ T sum_lanes(T value, int lanes, int first = 1, unsigned callers = kAllLanes) {
  return reduce_lanes(value, cg::plus<T>(), lanes, first, callers);
}

// One loop for all of them, so that their shuffles overlap.
template <class T, int N>
__device__ Pack<T, N> sum_lanes(Pack<T, N> values, int lanes, int first = 1) {
  for (int step = first; step < lanes; step *= 2) {
    for (T& value : values.at) value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return values;
}

// The least or greatest of all lanes' values, none of which is NaN. From sm_80 on, one instruction
// reduces integers, so floats are made into integers of the same order.
template <template <class> class Op, class T>
__device__ T extreme_of_lanes(T value) {
  if constexpr (std::is_same_v<T, float>) {
    const auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return bit_cast<float>(ordered(extreme_of_lanes<Op>(ordered(bit_cast<int32_t>(value)))));
  } else {
    return cg::reduce(this_warp(), value, Op<T>());
  }
}

template <class T>
__device__ T least_of_lanes(T value) {
  return extreme_of_lanes<cg::less>(value);
}

template <class T>
__device__ T greatest_of_lanes(T value) {
  return extreme_of_lanes<cg::greater>(value);
}

// Sets of lanes are masks.
__device__ inline bool holds_this_lane(unsigned lanes) {
  return (lanes & 1U << lane_id()) != 0;
}

__device__ inline int rank_among(unsigned lanes) {
  return __popc(lanes & ((1U << lane_id()) - 1));
}

// Removes the highest member of a set that has one, and returns it.
__device__ inline int take_last(unsigned& members) {
  const int last = 31 - __clz(members);
  members ^= 1U << last;
  return last;
}

// The first n in [0, size) for which is_before(n) is false, or else `size`. Its lanes do not
// diverge.
template <class IsBefore>
__device__ uint32_t partition_point(uint32_t size, const IsBefore& is_before) {
  uint32_t first = 0;
  while (first < size) {
    const uint32_t middle = (first + size) / 2;
    const bool goes_on = is_before(middle);
    first = goes_on ? middle + 1 : first;
    size = goes_on ? size : middle;
  }
  return first;
}

// Inclusive sums within groups of adjacent lanes, given each lane's rank in its group. Cooperative
// groups need that size at compile time. All 32 lanes call it.
template <class T>
__device__ T scan_lanes(T value, int rank) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T other = __shfl_up_sync(kAllLanes, value, step);
    if (rank >= step) value += other;
  }
  return value;
}

}  // namespace torch_ops
