// Chooses the kernel.
#include "common/cuda.cuh"
#include "csr_spmv/cuda/launchers.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops {

Layout plan_layout(const CudaContext& context, const Context& lasting, const Lists& m) {
  auto* cuts = lasting.scratch<int32_t>(count_tiles(m, kBlockItems) + 1);
  Layout layout{.cuts = cuts, .faults = lasting.scratch<Faults>(1)};
  cut_tiles(context, m, kBlockItems, cuts, layout.faults);
  if (0 < m.entries && m.entries < (1 << 30) + (1 << 29)) {  // both encodings count in int32
    if (knob("SP_PANELS", 1)) layout.panels = plan_panels(context, lasting, m);
    if (layout.panels.starts == nullptr && knob("SP_SLICES", 1))
      layout.slices = plan_slices(context, lasting, m);
  }
  if (knob("SP_SHOW", 0))
    printf("[panels %d x%d slices %d x%d wide %d largest %d] ", layout.panels.count,
           layout.panels.lanes, layout.slices.count, layout.slices.lanes, layout.slices.wide,
           layout.slices.largest),
        fflush(stdout);
  check_cuda(cudaStreamSynchronize(context.stream));  // any stream may use it next
  return layout;
}

const Faults* multiply(const CudaContext& context, const Product& p, const Layout& layout) {
  if (p.k > 1) return multiply_matrix(context, p);
  if (layout.slices.slices != nullptr) {
    multiply_slices(context, p, layout.slices);
  } else if (layout.panels.starts != nullptr) {
    multiply_panels(context, p, layout.panels);
  } else {
    return multiply_vector(context, p, layout);
  }
  return layout.faults;
}

}  // namespace torch_ops
