// What a Neighbors remembers about its own lists. It hangs on the index tensor, and dies with it.
#pragma once

#include <functional>

#include "segments/ops.h"

namespace torch_ops::neighbors {

// Marks lists that an operator has just made. No other lists are ever remembered, since a change to
// a user's tensor cannot be detected reliably.
void own_lists(const Tensor& index, const Tensor& row_splits);

// segments::invert_lists, done once.
segments::InvertedLists remembered_inverse(const Tensor& index, const Tensor& row_splits,
                                           int64_t columns);

// An order in which to visit the rows, or those of the inverse. Any order gives the right result,
// so the first that `make` returns is kept.
Tensor remembered_order(const Tensor& index, const Tensor& row_splits, bool of_inverse,
                        int64_t rows, const std::function<Tensor()>& make);

}  // namespace torch_ops::neighbors
