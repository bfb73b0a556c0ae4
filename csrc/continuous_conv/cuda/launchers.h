// The kernels for patches that patches.cu hands on to. Their features are aligned, and have the
// patches' type and width.
#pragma once

#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {

void build_narrow_patches(const CudaContext&, const PatchParams&);
void build_sorted_patches(const CudaContext&, const PatchParams&);
void build_bfloat16_patches(const CudaContext&, const PatchParams&);

}  // namespace torch_ops::continuous_conv
