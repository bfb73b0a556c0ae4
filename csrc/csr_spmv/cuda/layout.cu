// Chooses the kernel.
#include "common/cuda.cuh"
#include "csr_spmv/cuda/launchers.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops {
namespace {

constexpr int kSamples = 1024;

// Counts the sampled entries whose column is far from the one before.
__global__ void sample_jumps_kernel(Lists m, int* jumps) {
  const int64_t e = 1 + block::thread_id() * (m.entries - 1) / kSamples;
  const int count = block::reduce(llabs(m.index[e] - m.index[e - 1]) >= 256 ? 1 : 0,
                                  [](int a, int b) { return a + b; });
  if (block::thread_id() == 0) *jumps = count;
}

}  // namespace

Layout plan_layout(const CudaContext& context, const Context& lasting, const Lists& m) {
  auto* cuts = lasting.scratch<int32_t>(count_tiles(m, kBlockItems) + 1);
  Layout layout{.cuts = cuts, .faults = lasting.scratch<Faults>(1)};
  cut_tiles(context, m, kBlockItems, cuts, layout.faults);
  if (0 < m.entries && m.entries < (1 << 30) + (1 << 29)) {  // both encodings count in int32
    layout.panels = plan_panels(context, lasting, m);
    if (layout.panels.starts == nullptr) layout.slices = plan_slices(context, lasting, m);
  }
  if (m.entries > 1) {
    auto* jumps = context.scratch<int>(1);
    launch(context, sample_jumps_kernel, {1, kSamples}, m, jumps);
    layout.scattered = fetch(context, jumps) > knob("SP_JUMPS", kSamples / 2);
    if (knob("SP_SHOW", 0)) printf("%d ", fetch(context, jumps)), fflush(stdout);
  }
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
