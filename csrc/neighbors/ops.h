// The neighbour search's arguments and results.
#pragma once

#include <string>
#include <tuple>

#include "common/host.h"
#include "neighbors/kernels.h"

namespace torch_ops::neighbors {

// Distances, index and row splits: values first, as in torch.topk.
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

// The arguments of _search: a radius search if there is a radius, else the k nearest.
struct Search {
  Tensor points;
  Tensor queries;
  OptionalTensor radius;
  int64_t k = 0;
  std::string metric;
  bool ignore_query_point = false;
  OptionalTensor points_row_splits;
  OptionalTensor queries_row_splits;
  OptionalTensor period;  // [3], or [B, 3] for a box for each cloud
  std::optional<int64_t> max_neighbors;
  bool sort = false;
  bool exclude_self = false;
  std::optional<c10::SymInt> capacity;

  bool has_boxes() const { return period && period->dim() == 2; }
  // Whether its rows are by distance.
  bool is_sorted() const { return !radius || sort || max_neighbors; }

  auto fields() {
    return std::tie(points, queries, radius, k, metric, ignore_query_point, points_row_splits,
                    queries_row_splits, period, max_neighbors, sort, exclude_self, capacity);
  }
};

// The kernels' part, on checked and contiguous arguments: see search.cpp.
ThreeTensors run_search(const Search& s, Metric metric);

namespace call {
ThreeTensors search(const Search& s);
}

}  // namespace torch_ops::neighbors
