// What a radius search keeps between counting and listing, so that it walks the tree only once.
#pragma once

#include "common/cuda/launch.cuh"
#include "neighbors/plan.h"

namespace torch_ops::neighbors {

constexpr int kWords = 4;  // of 32 candidates, in a batch
constexpr int kKept = SearchPlan::kKeptBatches;
using Words = Pack<uint32_t, kWords>;

__device__ inline int count_bits(const Words& words) {
  int count = 0;
  for (const uint32_t word : words.at) count += __popc(word);
  return count;
}

// A lane's share of a batch.
struct Hits {
  Words positions;  // of its candidate in each word
  Words within;     // for its query, a bit for each candidate
};

// Of a group. One that finds more goes on in a spare one.
struct alignas(128) KeptHits {
  Words positions[kKept][kWarp];
  Words within[kKept][kWarp];
  int counts[kWarp];
  int batches;       // -1 in a group's first, if it has to walk again
  int next;          // its distance from this one, or 0
  int spares_taken;  // in the first of all
};

}  // namespace torch_ops::neighbors
