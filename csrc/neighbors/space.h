// The kernels know three axes. Clouds of one or two, and periods, are brought into that form here,
// with differentiable calls.
#pragma once

#include "common/checks.h"
#include "common/host.h"

namespace torch_ops::neighbors {

// The number of columns of `positions`, which has to be 1, 2 or 3.
int check_dimensions(Arg positions, const char* count);

// Pads the last axis to 3.
Tensor with_three_axes(const Tensor& tensor, double value = 0);

// From a number, [1] or [dimensions] to [3], on the device of `like`.
OptionalTensor full_period(const OptionalTensor& period, int dimensions, Arg like,
                           at::ScalarType type);

// Each edge's point minus its query, [E, 3], with no regard to a period.
Tensor displacements(const Tensor& points, const Tensor& queries, const Tensor& index,
                     const Tensor& row_splits);

// How many periods to take from displacements [E, 3] to reach the nearest image. It has no
// gradient.
Tensor periods_crossed(const Tensor& displacement, const Tensor& period);

}  // namespace torch_ops::neighbors
