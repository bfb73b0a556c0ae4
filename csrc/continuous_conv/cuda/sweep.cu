// Chooses among the kernels that run a whole sweep.

#include "continuous_conv/cuda/launchers.h"

namespace torch_ops::continuous_conv {

bool try_whole_sweep(const CudaContext& context, const SweepParams& p) {
  if (!context.chip.has_wgmma) return false;
  const PatchLayout layout = patch_layout(context, p.column_values.dtype, p.column_values.channels);
  const bool fused = layout.dtype == DType::BFloat16 && takes_fused_sweep(p);
  if (!fused && !takes_split_sweep(p, layout)) return false;
  const auto features = patch_features(context, p.geometry, p.column_values, layout);
  fused ? run_fused_sweep(context, p, features) : run_split_sweep(context, p, features);
  return true;
}

}  // namespace torch_ops::continuous_conv
