// One block's sort of a run of points, in its dynamic shared memory.
#pragma once

#include <cub/block/block_merge_sort.cuh>

#include "neighbors/cuda/z_keys.cuh"

namespace torch_ops::neighbors {

// It sorts keys that end in the place of their point, and then orders those that share a cell.
template <class T, int kThreads, int kItems>
struct RunSorter {
  static constexpr int kRun = kThreads * kItems;
  static constexpr int kPlaceBits = 11;
  static constexpr uint64_t kPlace = (1 << kPlaceBits) - 1;
  static constexpr int kCrowd = 24;  // so many in one cell are not ranked by counting
  static_assert(kRun <= kPlace + 1 && ZKeys<T>::kBits + kPlaceBits < 64);

  using Sort = cub::BlockMergeSort<uint64_t, kThreads, kItems>;

  Point<T> points[kRun];
  union {
    typename Sort::TempStorage sorting;
    uint64_t sorted[kRun];
    Bounds<T> bounds[kWarp];
  };
  ZKeys<T> key_of;
  uint16_t order[kRun];

  // read(i) is the i-th of `size` points.
  template <class Read>
  __device__ void sort(int size, const Read& read, Point<T>* out) {
    Bounds<T> own;
#pragma unroll 2
    for (int i = threadIdx.x; i < size; i += kThreads) own = own.with(points[i] = read(i));
    key_of.fit(own, bounds);
    for (int i = threadIdx.x; i < size; i += kThreads)
      sorted[i] = key_of(points[i]) << kPlaceBits | i;
    sort_keys(size, [](uint64_t a, uint64_t b) { return a < b; });

    bool is_crowded = false;
    for (int i = threadIdx.x + kCrowd; i < size; i += kThreads)
      is_crowded |= share_a_cell(sorted[i - kCrowd], sorted[i]);
    is_crowded = __syncthreads_or(is_crowded);
    if (is_crowded) {
      sort_keys(size, [&](uint64_t a, uint64_t b) {
        return share_a_cell(a, b) && a != b ? is_before(a, b) : a < b;
      });
    }
    for (int i = threadIdx.x; i < size; i += kThreads)
      order[is_crowded ? i : rank_in_cell(i, size)] = sorted[i] & kPlace;
    __syncthreads();

    constexpr unsigned kWords = sizeof(Point<T>) / 4;  // copied one by one, to coalesce
    for (unsigned w = threadIdx.x; w < size * kWords; w += kThreads) {
      reinterpret_cast<uint32_t*>(out)[w] =
          reinterpret_cast<const uint32_t*>(&points[order[w / kWords]])[w % kWords];
    }
    __syncthreads();
  }

 private:
  __device__ static bool share_a_cell(uint64_t a, uint64_t b) { return (a ^ b) <= kPlace; }

  __device__ bool is_before(uint64_t a, uint64_t b) const {
    const Point<T>&x = points[a & kPlace], &y = points[b & kPlace];
    const bool coincide = (x.at[0] == y.at[0]) & (x.at[1] == y.at[1]) & (x.at[2] == y.at[2]);
    return coincide ? x.index < y.index : ZOrder<T>{}(x, y);
  }

  template <class IsLess>
  __device__ __forceinline__ void sort_keys(int size, const IsLess& is_less) {
    const int first = threadIdx.x * kItems;
    uint64_t keys[kItems];
    __syncthreads();
    for (int n = 0; n < kItems; ++n) keys[n] = first + n < size ? sorted[first + n] : ~uint64_t{0};
    Sort(sorting).Sort(keys, is_less, size, ~uint64_t{0});
    __syncthreads();
    for (int n = 0; n < kItems && first < size; ++n) sorted[first + n] = keys[n];
    __syncthreads();
  }

  __device__ int rank_in_cell(int i, int size) const {
    const uint64_t key = sorted[i];
    int first = i;
    while (first > 0 && share_a_cell(sorted[first - 1], key)) --first;
    int rank = first;
    for (int j = first; j < size && share_a_cell(sorted[j], key); ++j)
      rank += j != i && is_before(sorted[j], key) ? 1 : 0;
    return rank;
  }
};

}  // namespace torch_ops::neighbors
