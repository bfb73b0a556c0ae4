// The neighbour search, as a dispatcher call.
#pragma once

#include <string_view>
#include <tuple>

#include "common/host.h"

namespace torch_ops::neighbors {

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

namespace call {

// A radius search if there is a radius, else the k nearest. Returns distances, index and row
// splits: values first, as in torch.topk.
ThreeTensors search(const Tensor& points, const Tensor& queries, const OptionalTensor& radius,
                    int64_t k, std::string_view metric, bool ignore_query_point,
                    const OptionalTensor& points_row_splits,
                    const OptionalTensor& queries_row_splits, const OptionalTensor& period);

}  // namespace call
}  // namespace torch_ops::neighbors
