// The neighbour search's arguments and results.
#pragma once

#include <string>
#include <tuple>

#include "common/host.h"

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
  OptionalTensor period;

  auto fields() {
    return std::tie(points, queries, radius, k, metric, ignore_query_point, points_row_splits,
                    queries_row_splits, period);
  }
};

namespace call {
ThreeTensors search(const Search& s);
}

}  // namespace torch_ops::neighbors
