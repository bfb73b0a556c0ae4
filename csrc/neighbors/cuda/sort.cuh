#pragma once

#include "neighbors/tree.h"

namespace torch_ops::neighbors {

// Writes all the points to load.out, in ZOrder.
template <class T>
void sort_clouds(const CudaContext&, const LoadPoints<T>& load);

}  // namespace torch_ops::neighbors
