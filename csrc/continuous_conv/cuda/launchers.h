// The CUDA kernels that patches.cu and sweep.cu choose from. docs/kernels.md says why each is
// there.
#pragma once

#include "continuous_conv/kernels.h"

namespace torch_ops::continuous_conv {

// float32 patches from float32 features, which are aligned and as wide as the patches.
bool takes_narrow_patches(const PatchParams&);
void build_narrow_patches(const CudaContext&, const PatchParams&);
bool takes_sorted_patches(const PatchParams&);
void build_sorted_patches(const CudaContext&, const PatchParams&);

// From sm_80 on. The features are aligned and as wide as the patches, a multiple of 8.

void build_bfloat16_patches(const CudaContext&, const PatchParams&);

// Hopper only. Both take what patch_features returns in place of the columns' values.
bool takes_fused_sweep(const SweepParams&);
void run_fused_sweep(const CudaContext&, const SweepParams&, PointRows<const void*> features);
bool takes_split_sweep(const SweepParams&, PatchLayout);
void run_split_sweep(const CudaContext&, const SweepParams&, PointRows<const void*> features);

}  // namespace torch_ops::continuous_conv
