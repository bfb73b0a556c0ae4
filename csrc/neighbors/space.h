// The kernels know three axes. Clouds of one or two, and periods, are brought into that form here,
// with differentiable calls.
#pragma once

#include "common/checks.h"
#include "segments/ops.h"

namespace torch_ops::neighbors {

// The number of columns of `positions`, which has to be 1, 2 or 3.
int check_dimensions(Arg positions, const char* count);

// Raises for the position [row] of [N, 3] that is not finite, unless `row` is kNoFault.
void refuse_position(const char* name, const Tensor& positions, int64_t row);

// Pads the last axis to 3.
Tensor with_three_axes(const Tensor& tensor, double value = 0);

struct CloudSplits {
  const char* name;
  const OptionalTensor& row_splits;
};

// It is [dimensions], or [B, dimensions] if there are the row splits of B clouds.
void check_period(const Tensor& period, int dimensions, CloudSplits clouds, Arg like);

// From that, or a number, to [3] or [B, 3], on the device of `like`.
OptionalTensor full_period(const OptionalTensor& period, int dimensions, CloudSplits clouds,
                           Arg like, at::ScalarType type);

// Each edge's point minus its query, with no regard to a period.
Tensor differences(const segments::Edges& edges, const Tensor& points, const Tensor& queries);

// The periodic box of each edge of a list.
class Boxes {
 public:
  // `queries_row_splits` are needed if each cloud has its own period.
  Boxes(const segments::Edges& edges, Tensor period, const OptionalTensor& queries_row_splits);

  // From values of the period's shape to ones that broadcast to [E, 3], and the adjoint of that.
  Tensor by_edge(const Tensor& values) const;
  Tensor sum(const Tensor& values) const;

  // How many periods to take from differences [E, 3] to reach the nearest image. It has no
  // gradient.
  Tensor crossed(const Tensor& differences) const;
  Tensor nearest_image(const Tensor& differences, const Tensor& crossed) const;
  Tensor nearest_image(const Tensor& differences) const {
    return nearest_image(differences, crossed(differences));
  }

 private:
  segments::Edges rows_;  // with a row for each cloud, if each has its own period
  Tensor period_;
  Tensor lengths_;  // by edge, with 0 for an open axis
};

}  // namespace torch_ops::neighbors
