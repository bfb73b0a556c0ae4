#include "neighbors/plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/scalar.h"

namespace torch_ops::neighbors {
static int tune(const char* name, int value) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : value;
}  // TUNE

SortPlan plan_sort(int64_t points, int coordinate_bytes, const Overrides& overrides) {
  const bool uses_buckets = points > SortPlan::kMostRuns * overrides.capped(SortPlan::kShortRun);
  const int run = uses_buckets ? longest_run(coordinate_bytes) : SortPlan::kShortRun;
  return {static_cast<int>(overrides.capped(run)), uses_buckets};
}

SearchPlan plan_search(const SearchShape& s, const Chip& chip, const Overrides& overrides) {
  // For fewer, sorting the queries costs more than their shared walks save.
  const bool are_many =
      s.queries >= (s.searches_itself ? tune("T_SELF", 2048) : tune("T_TWO", 8192));
  const bool has_groups =
      choose<bool>(overrides, {{true, "groups", true, are_many}, {false, "warps"}}).kernel;
  if (!has_groups)
    return {false, 1, 0, s.lists_within ? std::min<int64_t>(s.queries, 8192) : 0, 32, 0, 0};

  // Groups are as large as still leaves each multiprocessor some warps.
  const int64_t most =
      overrides.forces("groups") ? 32 : s.queries / (tune("T_WARPS", 24) * chip.multiprocessors);
  const auto group = static_cast<int>(overrides.capped(
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, 32)))));
  // 8 KB each.
  const int64_t kept = std::min<int64_t>(ceil_div(s.queries, group), tune("T_KEPT", 1 << 17));
  return {true,
          group,
          512 / s.coordinate_bytes,
          s.lists_within ? kept : 0,
          tune("T_FEW", 20),
          tune("T_PRE", 0),
          tune("T_CHUNK", 0)};
}

std::string SearchPlan::describe() const {
  return sorts_queries ? "search: kernel=groups group=" + std::to_string(group)
                       : "search: kernel=warps";
}

}  // namespace torch_ops::neighbors
