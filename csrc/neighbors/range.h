// Distances beyond the range of their type would all be infinite, or all 0, and so pick the wrong
// points. Only clouds with extreme coordinates can have them: see is_extreme in tree.h. For those,
// float32 falls back on float64, and float64 raises.
#pragma once

#include "neighbors/ops.h"

namespace torch_ops::neighbors {

// Whether a radius cannot tell distances apart, since its square overflows or underflows. It is a
// flag on the radius's device.
Tensor radius_leaves_range(const Search& s);

// The distances are rounded to float32 afterwards.
ThreeTensors search_in_float64(const Search& s);

// Replaces the sorted rows that hold such a distance.
ThreeTensors with_true_nearest(const Search& s, const ThreeTensors& found);

// For a search that does not wait, and so cannot be repeated.
void poison_overflow(const Tensor& distance, const Tensor& index);

}  // namespace torch_ops::neighbors
