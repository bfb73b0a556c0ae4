// Prefix sums across the blocks of one launch.
//
// A chain is a sequence of links, each owned by a block that was launched after the one before. A
// link has several lanes, one for each thread that takes part. Links form groups: the last of a
// group publishes the sum of everything up to itself, the others only their own term. So a link
// adds up what lies between it and the end of the last group. That order is fixed, unlike that of a
// decoupled look-back, and float sums have the same bits on every run.
//
// A slot is its own flag, so no fence is needed: it is ready once it differs from kEmpty. The rare
// sum with just those bits sets the slot's escape byte instead.
#pragma once

#include "common/cuda/launch.cuh"

namespace torch_ops::integral_image {

constexpr int kEmptyByte = 0xfb;

template <class S>
struct Chains {
  using Slot = Bits<S>;
  static constexpr Slot kEmpty = ~Slot{0} / 0xff * kEmptyByte;
  static constexpr int kBatch = 16;  // loads in flight

  // Both are [chains, warps, length - 1, 32], and start filled with kEmptyByte.
  volatile Slot* slots;
  volatile uint8_t* escapes;
  unsigned length;
  int lanes;
  unsigned group;  // a power of two

  int64_t slots_for(int64_t chains) const { return chains * warps() * (length - 1) * kWarp; }

  // First every link offers its term, and then asks for the sum before it.
  __device__ void offer(int64_t chain, unsigned link, int lane, S term) const {
    if (!ends_group(link)) publish(chain, link, lane, term);
  }

  __device__ S before(int64_t chain, unsigned link, int lane, S term) const {
    S sum = 0;
    // The end of the last group comes last, since it is the latest to be ready.
    int wanted = (link & (group - 1)) + (link >= group);
    for (unsigned end = link; wanted > 0; end -= kBatch, wanted -= kBatch) {
      sum += gather(slot(chain, end - 1, lane), wanted);
    }
    if (ends_group(link)) publish(chain, link, lane, sum + term);
    return sum;
  }

 private:
  TORCH_OPS_HD int warps() const { return (lanes + kWarp - 1) / kWarp; }
  __device__ bool ends_group(unsigned link) const { return ((link + 1) & (group - 1)) == 0; }

  __device__ int64_t slot(int64_t chain, unsigned link, int lane) const {
    return ((chain * warps() + lane / kWarp) * (length - 1) + link) * kWarp + lane % kWarp;
  }

  __device__ void publish(int64_t chain, unsigned link, int lane, S value) const {
    if (link + 1 == length) return;
    slots[slot(chain, link, lane)] = bit_cast<Slot>(value);
    if (bit_cast<Slot>(value) == kEmpty) escapes[slot(chain, link, lane)] = 0;
  }

  // Waits for up to kBatch links, from the one with slot `last` backwards, and adds them.
  __device__ S gather(int64_t last, int count) const {
    Slot bits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bits[i] = i < count ? kEmpty : 0;
    for (unsigned tries = 1;; ++tries) {
      unsigned missing = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (bits[i] == kEmpty) bits[i] = (slots + last)[-i * kWarp];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) missing |= bits[i] == kEmpty ? 1U << i : 0;
      if (tries % 16 == 0) {
        while (missing != 0 && escapes[last - (__ffs(missing) - 1) * kWarp] == 0)
          missing &= missing - 1;
      }
      if (missing == 0) break;
      __nanosleep(100);
    }
    S sum = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum += bit_cast<S>(bits[i]);
    return sum;
  }
};

}  // namespace torch_ops::integral_image
