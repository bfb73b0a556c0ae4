// What the GPU's two kernels for farthest points share.
#pragma once

#include "common/cuda/warp.cuh"
#include "neighbors/probe.h"
#include "sampling/kernels.h"

namespace torch_ops::sampling {

template <class T>
using L2Probe = neighbors::Probe<T, neighbors::Metric::L2, false>;

// FarthestParams with its arrays on the device.
template <class T>
struct Sampling {
  FarthestParams p;
  const neighbors::Point<T>* sorted;
  neighbors::SearchParams search;  // of all the points, by cloud
  const int64_t* group_splits;     // [clouds + 1]: see kGroup

  __device__ int size(int64_t cloud) const { return p.splits[cloud + 1] - p.splits[cloud]; }
  __device__ int count(int64_t cloud) const {
    return p.out_splits[cloud + 1] - p.out_splits[cloud];
  }
};

constexpr int kGroup = kWarp * kWarp;  // sorted points of one cloud, in 32 leaves

// A point by its distance from the samples, which is -1 for a sample or for no point.
template <class T>
struct alignas(8) Rank {
  T distance = -1;
  int32_t index = neighbors::kNoIndex;

  __device__ bool beats(const Rank& other) const {
    return (distance > other.distance) | ((distance == other.distance) & (index < other.index));
  }

  __device__ Rank best_of_lanes() const {
    // The bits of a distance, or of -1, order as it does.
    const T most = bit_cast<T>(greatest_of_lanes(bit_cast<std::make_signed_t<Bits<T>>>(distance)));
    return {most, least_of_lanes(distance == most ? index : neighbors::kNoIndex)};
  }
};

template <class T>
__device__ T distance_between(const T (&a)[3], const T (&b)[3]) {
  return L2Probe<T>::norm(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}

// Its distance is no greater than that of any point inside.
template <class T>
__device__ T distance_to_box(const T (&at)[3], const T (&low)[3], const T (&high)[3]) {
  const auto inside = [&](int a) { return fmin(fmax(at[a], low[a]), high[a]); };
  return distance_between<T>({inside(0), inside(1), inside(2)}, at);
}

template <class T>
__device__ bool has_extreme(const T (&at)[3]) {
  return neighbors::is_extreme(at[0]) | neighbors::is_extreme(at[1]) | neighbors::is_extreme(at[2]);
}

template <class T>
void sample_in_rounds(const CudaContext&, const Sampling<T>&, int64_t groups);

}  // namespace torch_ops::sampling
