// How a GPU searches: sizes and chip in, kernels and the size of a group out.
#pragma once

#include "common/choice.h"

namespace torch_ops::neighbors {

struct SearchShape {
  int64_t queries;
  int coordinate_bytes;
  bool searches_itself;
  bool lists_within;  // as against the nearest
};

struct SortPlan {
  static constexpr int kShortRun = 1024;
  static constexpr int kMostRuns = 32;

  int run;            // the points that a block sorts at a time
  bool uses_buckets;  // or else runs are merged
};

struct SearchPlan {
  static constexpr int kKeptBatches = 8;  // by a group, from counting to listing

  bool sorts_queries;
  int group;            // the queries that share a walk, at most 32
  int longest_in_lane;  // a longer row of the nearest takes a warp
  int64_t kept_groups;  // the first so many keep their hits
  int spare_hits;       // for those of them that find more than kKeptBatches

  std::string describe() const;
};

constexpr int longest_run(int coordinate_bytes) {
  return coordinate_bytes == 4 ? 1792
                               : 1280;  // odd numbers to a thread, for the banks, in under 64 KB
}

SortPlan plan_sort(int64_t points, int coordinate_bytes, const Overrides&);
SearchPlan plan_search(const SearchShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::neighbors
