#pragma once

#include "neighbors/tree.h"

namespace torch_ops::neighbors {

// Sorts points that are in the order of their indices into ZOrder. T is float or double.
template <class T>
void sort_clouds(const CpuContext& context, const Clouds& clouds, Point<T>* points);

}  // namespace torch_ops::neighbors
