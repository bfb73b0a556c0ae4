#include "neighbors/plan.h"

#include <algorithm>
#include <bit>

#include "common/scalar.h"

namespace torch_ops::neighbors {

SortPlan plan_sort(int64_t points, int coordinate_bytes, const Overrides& overrides) {
  const bool uses_buckets = points > SortPlan::kMostRuns * overrides.capped(SortPlan::kShortRun);
  const int run = uses_buckets ? longest_run(coordinate_bytes) : SortPlan::kShortRun;
  return {static_cast<int>(overrides.capped(run)), uses_buckets};
}

SearchPlan plan_search(const SearchShape& s, const Chip& chip, const Overrides& overrides) {
  // For fewer, sorting the queries costs more than their shared walks save.
  const bool are_many = s.queries >= (s.searches_itself ? 2048 : 8192);
  const bool has_groups =
      choose<bool>(overrides, {{true, "groups", true, are_many}, {false, "warps"}}).kernel;
  // Groups are as large as still leaves each multiprocessor 24 warps.
  const int64_t most = !has_groups ? 1
                       : overrides.forces("groups")
                           ? 32
                           : s.queries / (int64_t{24} * chip.multiprocessors);
  const auto group =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, 32)));
  SearchPlan plan{has_groups, static_cast<int>(overrides.capped(group)),
                  has_groups ? 512 / s.coordinate_bytes : 0, 0, 0};
  // 8 KB each, and so 0.6 GB at most.
  if (s.lists_within)
    plan.kept_groups = std::min<int64_t>(ceil_div(s.queries, plan.group), 1 << 16);
  plan.spare_hits = static_cast<int>(ceil_div(plan.kept_groups, 16));
  return plan;
}

std::string SearchPlan::describe() const {
  return sorts_queries ? "search: kernel=groups group=" + std::to_string(group)
                       : "search: kernel=warps";
}

}  // namespace torch_ops::neighbors
