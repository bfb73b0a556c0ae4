// One search: build the tree, count the edges, make room for them, and list them.
#include <ATen/ops/diff.h>

#include <unistd.h>

#include <utility>

#include "neighbors/ops.h"
#include "neighbors/range.h"
#include "neighbors/space.h"
#include "segments/kernels.h"
#include "segments/ops.h"

namespace torch_ops::neighbors {
namespace {

// The number of edges and the faults lie side by side, so the host waits and copies once.
struct Status {
  int64_t edges;
  std::array<int64_t, kFaults> faults;
};

Clouds clouds_of(const char* name, const Tensor& positions, const OptionalTensor& row_splits,
                 bool waits) {
  const int64_t size = positions.size(0);
  if (!row_splits) return {positions.const_data_ptr(), {}, size};
  TORCH_CHECK(row_splits->numel() > 1 || size == 0, name, " must start at 0 and end at ", size,
              ", but has only one entry");
  if (waits) segments::check_splits_data(name, *row_splits, size);
  return {positions.const_data_ptr(), row_splits_of(*row_splits, size), size};
}

void raise_faults(const Search& s, const Status& status) {
  const auto& faults = status.faults;
  refuse_position("points", s.points, faults[kBadPoint]);
  refuse_position("queries", s.queries, faults[kBadQuery]);
  const Tensor period = s.period.value_or(Tensor());
  const int64_t axis = faults[kBadPeriod];
  TORCH_CHECK(axis == kNoFault, "period must be positive, or 0 for an open axis, but period[",
              s.has_boxes() ? c10::str(axis / 3, ", ") : "", axis % 3, "] is ",
              period.flatten()[axis].item<double>());
  if (const int64_t row = faults[kBadRadius]; row != kNoFault) {
    const auto radius = s.radius.value_or(Tensor()).flatten()[row].item<double>();
    TORCH_CHECK(radius >= 0, "radius must be at least 0, but radius[", row, "] is ", radius);
    TORCH_CHECK(false, "radius must be less than half the period, ",
                period.index({period.gt(0)}).min().item<double>(), ", got ", radius);
  }
}

// Returns where the rows are written. Unless the host has waited, a fault breaks all the row
// splits.
template <class Context>
const int64_t* room_for(const Context& context, const Search& s, const SearchParams& p,
                        int64_t capacity, int64_t* splits, bool has_waited) {
  const int64_t rows = p.queries.size;
  RoomParams room{rows,    capacity, splits, context.template scratch<int64_t>(rows + 1),
                  nullptr, false,    nullptr};
  Tensor leaves_range;
  if (!has_waited) {
    if (s.points_row_splits) {
      segments::find_faults(context, {{p.points.members, {}, 0}, &p.faults[kBadPointSplit]});
      segments::find_faults(context, {{p.queries.members, {}, 0}, &p.faults[kBadQuerySplit]});
    }
    room.faults = p.faults;
    leaves_range = radius_leaves_range(s);
    room.leaves_range = is_number(leaves_range) && leaves_range.item<bool>();
    if (!is_number(leaves_range)) room.leaves_range_on_device = leaves_range.const_data_ptr<bool>();
  }
  make_room(context, room);
  return room.room;
}

std::pair<Tensor, Tensor> new_edges(const Search& s, int64_t edges) {
  const Tensor& points = s.points;
  const double bytes = static_cast<double>(edges) * static_cast<double>(4 + points.element_size());
  const auto message = [&] {
    return c10::str(s.capacity ? "the capacity is " : "the search finds ", edges,
                    " edges, and their ", bytes / 1e9, " GB do not fit in the memory of ",
                    points.device(), ". Use a smaller radius or k, or fewer queries at a time");
  };
  // Linux may grant more than it has, and end the process once the pages are written.
  const auto installed = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  TORCH_CHECK_WITH(OutOfMemoryError, !points.is_cpu() || bytes < installed, message());
  try {
    return {new_output({edges}, points.options().dtype(at::kInt)),
            new_output({edges}, points.options())};
  } catch (const c10::Error&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, message());
  }
}

// A row of the k nearest is as long as k, or as the cloud less the points that are ignored. Those
// are the points within a Linf radius of 0, and a radius of -1 holds none.
SearchParams counting_params(SearchParams params) {
  const bool excludes = std::exchange(params.exclude_self, false);
  if (params.has_radius) return params;
  params.metric = Metric::Linf;
  params.radius = params.ignore_query_point ? 0 : -1;
  params.k += excludes ? 1 : 0;  // trim_counts may take one off
  params.ignore_query_point = false;
  return params;
}

// `radii` holds what the result borrows.
SearchParams params_of(const Search& s, Metric metric, bool waits, int64_t* faults, Tensor& radii) {
  const int64_t others = std::max<int64_t>(s.points.size(0) - (s.exclude_self ? 1 : 0), 0);
  SearchParams params{
      .dtype = dtype_of(s.points),
      .metric = metric,
      .ignore_query_point = s.ignore_query_point,
      .exclude_self = s.exclude_self,
      .has_radius = s.radius.has_value(),
      .lists_within = !s.is_sorted(),
      .points = clouds_of("points_row_splits", s.points, s.points_row_splits, waits),
      .queries = clouds_of("queries_row_splits", s.queries, s.queries_row_splits, waits),
      .k = std::min(s.radius ? s.max_neighbors.value_or(others) : s.k, others),
      .radius = 0,
      .radii = nullptr,
      .radii_stride = 0,
      .period = data_or_null(s.period),
      .period_stride = s.has_boxes() ? 3 : 0,
      .faults = faults};
  if (s.radius && is_number(*s.radius)) {
    params.radius = s.radius->item<double>();
    TORCH_CHECK(params.radius >= 0, "radius must be at least 0, got ", params.radius);
  } else if (s.radius) {
    radii = s.radius->to(s.points.scalar_type()).contiguous();
    params.radii = radii.const_data_ptr();
    params.radii_stride = radii.numel() > 1 ? 1 : 0;
  }
  return params;
}

}  // namespace

ThreeTensors run_search(const Search& s, Metric metric) {
  Launcher launcher(s.points.device());
  const bool rows_are_even = !s.radius && !s.ignore_query_point && !s.points_row_splits;
  const bool size_is_known = s.capacity || rows_are_even;
  TORCH_CHECK(size_is_known || launcher.can_wait(),
              "the size of this search's result depends on the data, so it cannot be captured in a "
              "CUDA graph: give radius_search a capacity, or search outside the graph");
  const bool waits = s.capacity ? s.points.is_cpu() : launcher.can_wait();

  const int64_t rows = s.queries.size(0);
  const Tensor row_splits = new_faults(rows + 1 + kFaults, s.points.device());
  auto* splits = row_splits.data_ptr<int64_t>();
  Tensor radii;
  SearchParams params = params_of(s, metric, waits, splits + rows + 1, radii);

  Tensor index;
  Tensor distance;
  bool is_extreme = false;
  bool needs_float64 = false;
  launcher([&](const auto& context) {
    const Tree tree = build_tree(context, params);
    if (rows_are_even && !s.period) {  // counting also checks the period
      even_splits(context, splits, rows, params.k);
    } else {
      count_neighbors(context, counting_params(params), tree, splits);
      if (s.exclude_self || s.max_neighbors) trim_counts(context, params, tree, splits);
      sum_counts(context, splits, rows);
    }
    int64_t edges = params.k * rows;
    if (waits) {
      const Status status = fetch(context, reinterpret_cast<const Status*>(splits + rows));
      raise_faults(s, status);
      edges = status.edges;
      is_extreme = status.faults[kExtremeCoordinate] != kNoFault;
    }
    needs_float64 = is_extreme && s.radius && radius_leaves_range(s).item<bool>();
    if (needs_float64) return;

    if (s.capacity) edges = s.capacity->expect_int();
    const int64_t* room = s.capacity ? room_for(context, s, params, edges, splits, waits) : splits;
    std::tie(index, distance) = new_edges(s, edges);
    const SearchResult result{room, index.data_ptr<int32_t>(), distance.data_ptr()};
    if (!s.is_sorted()) return list_within(context, params, tree, result);
    // The GPU picks its kernel by the longest row.
    if (s.radius && !s.max_neighbors && !s.points.is_cpu() && waits && rows > 0)
      params.k = at::diff(row_splits.narrow(0, 0, rows + 1)).max().item<int64_t>();
    list_nearest(context, params, tree, result);
  });
  if (needs_float64) return search_in_float64(s);
  row_splits.resize_({rows + 1});
  if (s.capacity) {
    segments::clear_spare_room(index, row_splits);
    segments::clear_spare_room(distance, row_splits);
  }
  if (!waits && s.is_sorted()) poison_overflow(distance, index);
  const ThreeTensors found{distance, index, row_splits};
  return is_extreme && s.is_sorted() ? with_true_nearest(s, found) : found;
}

}  // namespace torch_ops::neighbors
