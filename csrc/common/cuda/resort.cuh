// A stable sort that is kept, in one cooperative launch: it takes the keys' fingerprint, and sorts
// only if that has changed. CUB is faster at sorting, but only the host can decide to call it.
//
// It is a radix sort of the items' numbers, 8 bits at a time. Each warp counts the digits in its
// own range of positions, and then moves that range in order.
#pragma once

#include "common/cuda/warp.cuh"
#include "common/fingerprint.h"

namespace torch_ops {

struct Resort {
  static constexpr int kThreads = 512;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kDigits = 256;

  Fingerprints fingerprints;
  int64_t count;                     // below 2^31
  int bits;                          // of a key, at least 1
  uint32_t* items;                   // [count], the result
  uint32_t* spare;                   // [count]
  uint32_t* block_counts = nullptr;  // [blocks, kDigits]
};

// This thread's share of the fingerprint of `count` aligned words. Arrays of one fingerprint need
// different salts.
__device__ inline uint64_t fingerprint_words(const void* data, int64_t count, uint64_t salt) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  const int64_t vectors = is_aligned<uint4>(data) ? count / 4 : 0;
  uint64_t sum = 0;
#pragma unroll 4
  for (int64_t v = global_thread_id(); v < vectors; v += threads) {
    const auto pair = static_cast<const Pack<uint64_t, 2>*>(data)[v];
    sum +=
        fingerprint_term(pair.at[0], salt + 4 * v) + fingerprint_term(pair.at[1], salt + 4 * v + 2);
  }
  for (int64_t w = 4 * vectors + global_thread_id(); w < count; w += threads)
    sum += fingerprint_term(static_cast<const uint32_t*>(data)[w], salt + w);
  return sum;
}

// One digit. Without `from` the items are still in the order of their numbers.
template <class Keys>
__device__ void resort_pass(const Resort& s, const Keys& keys, int shift, const uint32_t* from,
                            uint32_t* to) {
  constexpr int kDigits = Resort::kDigits;
  __shared__ uint32_t places[Resort::kWarps][kDigits];
  __shared__ uint32_t totals[kDigits];
  uint32_t* own = places[threadIdx.x / kWarp];
  const int64_t span = ceil_div(s.count, int64_t{gridDim.x} * Resort::kWarps);
  const int64_t begin = global_thread_id() / kWarp * span, end = lesser(begin + span, s.count);
  const auto item_at = [&](int64_t n) {
    return from != nullptr ? from[n] : static_cast<uint32_t>(n);
  };
  const auto digit_of = [&](uint32_t item) { return keys.key(item) >> shift & (kDigits - 1); };

  for (int d = lane_id(); d < kDigits; d += kWarp) own[d] = 0;
  __syncwarp();
#pragma unroll 4
  for (int64_t n = begin + lane_id(); n < end; n += kWarp) atomicAdd(&own[digit_of(item_at(n))], 1);
  __syncthreads();

  // A thread for each digit turns the counts into places: by digit, then block, then warp.
  const int d = threadIdx.x;
  if (d < kDigits) {
    uint32_t sum = 0;
    for (auto& of_warp : places) {
      const uint32_t count = of_warp[d];
      of_warp[d] = sum;
      sum += count;
    }
    s.block_counts[blockIdx.x * kDigits + d] = sum;
  }
  cg::this_grid().sync();
  uint32_t before = 0;
  if (d < kDigits) {
    uint32_t total = 0;
#pragma unroll 16
    for (int b = 0; b < gridDim.x; ++b) {
      const uint32_t count = s.block_counts[b * kDigits + d];
      total += count;
      before += b < blockIdx.x ? count : 0;
    }
    totals[d] = total;
  }
  __syncthreads();
  if (d < kDigits) {
    for (int lower = 0; lower < d; ++lower) before += totals[lower];
    for (auto& of_warp : places) of_warp[d] += before;
  }
  __syncthreads();

  constexpr int kInFlight = 4;
  for (int64_t first = begin; first < end; first += kInFlight * kWarp) {
    uint32_t items[kInFlight], digits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      items[i] = item_at(lesser(first + i * kWarp + lane_id(), end - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) digits[i] = digit_of(items[i]);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool exists = first + i * kWarp + lane_id() < end;
      const unsigned same = __match_any_sync(kAllLanes, exists ? digits[i] : kDigits);
      const int rank = __popc(same & ((1U << lane_id()) - 1));
      if (exists) to[own[digits[i]] + rank] = items[i];
      __syncwarp();
      if (exists && rank == 0) own[digits[i]] += __popc(same);
      __syncwarp();
    }
  }
  cg::this_grid().sync();
}

// All threads call the functions of Keys:
//   fingerprint()   this thread's share; it may also write what key() reads
//   key(item)
//   finish(items)   after a sort
template <class Keys>
__global__ void __launch_bounds__(Resort::kThreads, 2)
    resort_kernel(const __grid_constant__ Resort s, const __grid_constant__ Keys keys) {
  const uint64_t sum = block::reduce(keys.fingerprint(), cg::plus<uint64_t>());
  if (threadIdx.x == 0) s.fingerprints.update(blockIdx.x, sum);
  cg::this_grid().sync();
  const uint64_t* changed = s.fingerprints.parts + Fingerprints::kParts;
  if (!__syncthreads_or(threadIdx.x < gridDim.x && changed[threadIdx.x] != 0)) return;

  const uint32_t* from = nullptr;
  for (int shift = 0; shift < s.bits; shift += 8) {
    uint32_t* to = (s.bits - 1 - shift) / 8 % 2 == 0 ? s.items : s.spare;
    resort_pass(s, keys, shift, from, to);
    from = to;
  }
  keys.finish(s.items);
}

// The grid leaves room on each multiprocessor, so that it need not wait for other streams' kernels.
template <class Keys>
void resort(const CudaContext& context, Resort s, const Keys& keys) {
  static_assert(Fingerprints::kParts <= Resort::kThreads && Resort::kDigits <= Resort::kThreads);
  const int64_t blocks = lesser<int64_t>(lesser(context.chip.multiprocessors, Fingerprints::kParts),
                                         ceil_div(s.count, 2 * Resort::kThreads));
  s.block_counts = context.scratch<uint32_t>(blocks * Resort::kDigits);
  launch_cooperative(context, resort_kernel<Keys>, {blocks, Resort::kThreads}, s, keys);
}

}  // namespace torch_ops
