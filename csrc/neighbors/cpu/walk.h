// Walking the tree on the CPU. The loops over a node's 32 slots are what the compiler vectorises.
#pragma once

#include <array>
#include <bit>

#include "neighbors/probe.h"

namespace torch_ops::neighbors {

// Bit s is test(s).
template <class Test>
uint32_t slots_where(const Test& test) {
  // SSE2 cannot shift each lane by its own count.
  static constexpr auto kBits = [] {
    std::array<uint32_t, kFan> bits{};
    for (int s = 0; s < kFan; ++s) bits[s] = 1U << s;
    return bits;
  }();
  uint32_t mask = 0;
#pragma omp simd reduction(| : mask)
  for (int s = 0; s < kFan; ++s) mask |= kBits[s] & -static_cast<uint32_t>(test(s));
  return mask;
}

inline int take_lowest(uint32_t& mask) {
  const int slot = std::countr_zero(mask);
  mask &= mask - 1;
  return slot;
}

// The slots of a leaf or node that belong to the query's cloud, which is not empty.
template <class P>
uint32_t slots_in_cloud(const P& probe, int level, uint32_t n) {
  const auto before = [&](uint32_t slot) {
    const uint32_t count = lesser<uint32_t>(slot - lesser(slot, n * kFan), kFan);
    return static_cast<uint32_t>((uint64_t{1} << count) - 1);
  };
  return before(((probe.end - 1) >> (5 * level)) + 1) & ~before(probe.begin >> (5 * level));
}

// Those of them that it does not ignore.
template <class P, class Slots>
uint32_t eligible(const P& probe, const Slots& slots, int level, uint32_t n) {
  const uint32_t mask = slots_in_cloud(probe, level, n);
  if (!probe.ignore && probe.self == kNoIndex) return mask;
  return mask & ~slots_where([&](int s) { return probe.ignores(slots, s); });
}

// Walks the tree depth first without recursion, which `flatten` could not inline.
//   open(level, n) gives the slots of a node to consider;
//   pick(level, slots) removes the next one and returns it, or -1 to leave the node;
//   visit(n) handles a leaf.
template <class Open, class Pick, class Visit>
void walk(const Tree& tree, const Open& open, const Pick& pick, const Visit& visit) {
  std::array<uint32_t, Tree::kMaxLevels + 1> pending{};
  uint32_t n = 0;
  int level = tree.levels;
  pending[level] = open(level, n);
  while (level <= tree.levels) {
    const int slot = pending[level] == 0 ? -1 : pick(level, pending[level]);
    if (slot < 0) {
      ++level;
      n /= kFan;
    } else if (level == 1) {
      visit(n * kFan + slot);
    } else {
      n = n * kFan + slot;
      --level;
      pending[level] = open(level, n);
    }
  }
}

}  // namespace torch_ops::neighbors
