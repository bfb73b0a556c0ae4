// The two kernels for the nearest points. They share the rows by their length.
#pragma once

#include "neighbors/probe.h"

namespace torch_ops::neighbors {

// Takes the rows of at most `longest` edges.
void list_nearest_in_lanes(const CudaContext&, const SearchParams&, const Tree&,
                           const SearchResult&, int longest);

// Whether the rows are to be poisoned.
__device__ inline bool has_bad_input(const SearchParams& p) {
  return p.faults[kBadPoint] != kNoFault || p.faults[kBadQuery] != kNoFault ||
         p.faults[kBadPeriod] != kNoFault;
}

}  // namespace torch_ops::neighbors
