// Tries the encodings on a structure, and launches a plan's kernel.
#include "common/cuda/warp.cuh"
#include "csr_spmv/cuda/launchers.h"
#include "csr_spmv/merge_path.h"

namespace torch_ops::csr_spmv {
namespace {

constexpr int kSamples = 1024;

// Judges the scatter by how far a sample of the columns lie from the one before.
__global__ void scatter_kernel(Lists m, Scatter* scatter) {
  const int64_t e = 1 + block::thread_id() * (m.entries - 1) / kSamples;
  const int64_t jump = llabs(m.index[e] - m.index[e - 1]);
  const auto count = [](bool counts) {
    return block::reduce(int{counts}, [](int a, int b) { return a + b; });
  };
  const int past_a_line = count(jump >= 256);
  const int past_l1 = count(jump >= 1 << 14);
  if (block::thread_id() > 0) return;
  *scatter = past_l1 > kSamples * 3 / 4   ? Scatter::Far
             : past_a_line > kSamples / 2 ? Scatter::Near
                                          : Scatter::None;
}

// Eight lanes take one result.
template <class T>
__global__ void add_parts_kernel(const __grid_constant__ Product p, const Acc<T>* sums, int parts,
                                 int64_t length) {
  const int64_t i = global_thread_id() / 8;
  wait_for_predecessor();
  double sum = 0;
#pragma unroll 8
  for (int part = lane_id() % 8; part < (i < length ? parts : 0); part += 8)
    sum += sums[part * length + i];
  sum = sum_lanes(sum, 8);
  if (lane_id() % 8 == 0 && i < length) p.store<T>(i, static_cast<Acc<T>>(sum));
}

}  // namespace

void add_partial_results(const CudaContext& context, const Product& p, const void* sums,
                         int64_t parts, int64_t length) {
  dispatch_floats(p.dtype, [&]<class T>(T) {
    launch_dependent(context, add_parts_kernel<T>, {ceil_div(length * 8, 128), 128}, p,
                     static_cast<const Acc<T>*>(sums), static_cast<int>(parts), length);
  });
}

Layout plan_layout(const CudaContext& context, const Context& lasting, const Lists& m) {
  auto* cuts = lasting.scratch<int32_t>(count_tiles(m, kBlockItems) + 1);
  Layout layout{.cuts = cuts, .faults = lasting.scratch<Faults>(1)};
  cut_tiles(context, m, kBlockItems, cuts, layout.faults);
  if (0 < m.entries && m.entries < (1 << 30) + (1 << 29)) {  // both encodings count in int32
    layout.panels = plan_panels(context, lasting, m);
    if (layout.panels.starts == nullptr) layout.slices = plan_slices(context, lasting, m);
  }
  if (m.entries > 1) {
    auto* scatter = context.scratch<Scatter>(1);
    launch(context, scatter_kernel, {1, kSamples}, m, scatter);
    layout.scatter = fetch(context, scatter);
  }
  check_cuda(cudaStreamSynchronize(context.stream));  // any stream may use it next
  return layout;
}

const Faults* multiply(const CudaContext& context, const Product& p, const Layout& layout,
                       const Plan& plan) {
  const Kernel kernel = plan.choice.kernel;
  if (kernel == Kernel::Slabs) return multiply_matrix(context, p);
  if (kernel == Kernel::Tiles) return multiply_vector(context, p, layout);
  if (kernel == Kernel::Slices) multiply_slices(context, p, layout.slices);
  if (kernel == Kernel::Panels) multiply_panels(context, p, layout.panels);
  if (kernel == Kernel::Rows) multiply_rows(context, p, plan.lanes);
  if (kernel == Kernel::Columns) multiply_columns(context, p);
  return layout.faults;
}

}  // namespace torch_ops::csr_spmv
