// Patches on tensor cores, for all types but float64, from sm_80 on.
#pragma once

#include "continuous_conv/kernels.h"

namespace torch_ops {

bool has_mma_patches();

// float32 and float16 features. float16 would overflow where the result need not, so both give
// float32 patches, of this width.
int64_t tf32_patch_width(int64_t channels);
void build_tf32_patches(const CudaContext&, const PatchParams&);

// The width is a multiple of 8.
void build_bfloat16_patches(const CudaContext&, const PatchParams&);

}  // namespace torch_ops
