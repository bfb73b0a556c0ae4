// The kernels for patches that patches.cu hands on to. Their features are aligned, and have the
// patches' type and width.
#pragma once

#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {

void build_narrow_patches(const CudaContext&, const PatchParams&);

// `count` rows, or a copy of them in the layout's type and width.
PointRows<const void*> padded_rows(const CudaContext&, int64_t count, PointRows<const void*>,
                                   PatchLayout);

}  // namespace torch_ops::continuous_conv
