// Patches on tensor cores, for all types but float64, from sm_80 on.
#pragma once

#include "continuous_conv/kernels.h"

namespace torch_ops {

bool has_mma_patches(DType dtype);
PatchLayout mma_patch_layout(DType dtype, int64_t channels);
void build_mma_patches(const CudaContext&, const PatchParams&);

}  // namespace torch_ops
