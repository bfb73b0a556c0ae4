// Tables of images that are too low or too narrow to fill a tile.
#pragma once

#include "integral_image/kernels.h"

namespace torch_ops::integral_image {

void build_thin_table(const CudaContext&, const TableParams&);

}  // namespace torch_ops::integral_image
