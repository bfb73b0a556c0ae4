#include "common/host.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/mman.h>

#include <atomic>

#ifdef TORCH_OPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "common/cpu/parallel.h"

namespace torch_ops {

int thread_count() {
  return at::get_num_threads();
}

bool use_avx2() {
  // torch's own choice, so that ATEN_CPU_CAPABILITY=default selects our baseline too.
  static const bool use = at::get_cpu_capability().starts_with("AVX");
  return use;
}

#ifdef __x86_64__
bool use_avx512() {
  static const bool use = at::get_cpu_capability() == "AVX512" &&
                          __builtin_cpu_supports("avx512vnni") &&
                          __builtin_cpu_supports("avx512vpopcntdq");
  return use;
}
#endif

void parallel_ranges(int64_t count, int64_t grain,
                     const std::function<void(int64_t, int64_t)>& body) {
  std::atomic<int64_t> next = 0;
  const int64_t workers = std::min<int64_t>(thread_count(), ceil_div(count, grain));
  at::parallel_for(0, workers, 1, [&](int64_t /*first*/, int64_t /*last*/) {
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      body(begin, std::min(count, begin + grain));
    }
  });
}

Launcher::Launcher(c10::Device device) : device_(device), guard_(device) {
#ifndef TORCH_OPS_WITH_CUDA
  TORCH_CHECK(
      !device.is_cuda(), "torch_ops was built without CUDA, but got a tensor on ", device,
      ". Install the CUDA toolkit that matches torch.version.cuda, put its nvcc on PATH, "
      "leave TORCH_OPS_CUDA unset, and start again: the import then compiles the GPU kernels");
#endif
  TORCH_CHECK(device.is_cpu() || device.is_cuda(), "torch_ops has no kernels for ", device);
}

Chip Launcher::chip() const {
#ifdef TORCH_OPS_WITH_CUDA
  if (device_.is_cuda()) return cuda_chip(device_.index());
#endif
  return {.multiprocessors = thread_count()};
}

void* Launcher::allocate(int64_t bytes) {
  return scratch_.emplace_back(new_output({bytes}, at::dtype(at::kByte).device(device_)))
      .data_ptr();
}

#ifdef TORCH_OPS_WITH_CUDA
CudaContext Launcher::cuda_context(const Context& base) const {
  return {base, c10::cuda::getCurrentCUDAStream(device_.index()).stream(), chip()};
}

void copy_to_host(const CudaContext& context, void* to, const void* from, size_t bytes) {
  c10::cuda::memcpy_and_sync(to, from, static_cast<int64_t>(bytes), cudaMemcpyDeviceToHost,
                             context.stream);
}

bool Launcher::can_wait() const {
  return device_.is_cpu() ||
         c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None;
}
#else
bool Launcher::can_wait() const {
  return true;
}
#endif

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

DType dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBool:
    case at::kByte:
      return DType::UInt8;
    case at::kChar:
      return DType::Int8;
    case at::kUInt16:
      return DType::UInt16;
    case at::kShort:
      return DType::Int16;
    case at::kInt:
      return DType::Int32;
    case at::kLong:
      return DType::Int64;
    case at::kHalf:
      return DType::Half;
    case at::kBFloat16:
      return DType::BFloat16;
    case at::kFloat:
      return DType::Float;
    case at::kDouble:
      return DType::Double;
    default:
      TORCH_CHECK(false, "torch_ops has no kernels for ", tensor.scalar_type());
  }
}

at::ScalarType accumulation_type(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 ? at::kFloat : type;
}

Indices indices_of(const Tensor& index) {
  return {index.const_data_ptr(), index.scalar_type() == at::kLong};
}

RowSplits row_splits_of(const Tensor& row_splits, int64_t entries, bool spare) {
  return {indices_of(row_splits), row_splits.numel() - 1, entries, spare ? -1 : entries};
}

Lists lists_of(const Tensor& index, const OptionalTensor& row_splits, int64_t columns, bool spare) {
  const int64_t edges = index.numel();
  return {row_splits ? row_splits_of(*row_splits, edges, spare) : RowSplits{{}, 0, edges},
          indices_of(index), columns};
}

Tensor new_output(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  Tensor out = at::empty_symint(shape, options);
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = 2 << 20;
  if (out.is_cpu() && out.nbytes() >= 2 * kHugePage) {
    void* first = out.data_ptr();
    size_t bytes = out.nbytes();
    std::align(kHugePage, kHugePage, first, bytes);
    madvise(first, bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
#endif
  return out;
}

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

Tensor wide_mm(const Tensor& a, const Tensor& b) {
  const at::ScalarType type = accumulation_type(a.scalar_type());
  if (type == a.scalar_type() || Launcher(a.device()).chip().architecture < 80)
    return at::mm(a.to(type), b.to(type));
  // cuBLAS stores this one through TMA, which initcheck does not count as writing.
  Tensor out = at::zeros({a.size(0), b.size(1)}, a.options().dtype(type));
  return at::mm_out(out, a, b, type);
}

Tensor long_mm(const Tensor& a, const Tensor& b) {
  constexpr int64_t kRun = 512;  // terms that are summed apart
  if (!a.is_cpu() || a.scalar_type() == at::kDouble || a.size(1) <= kRun) return wide_mm(a, b);
  const int64_t runs = a.size(1) / kRun;
  // As many runs at once as have their results in cache.
  const int64_t step =
      std::max<int64_t>(1, (1 << 19) / std::max<int64_t>(1, a.size(0) * b.size(1)));
  Tensor total;
  const auto add = [&](const Tensor& part) {
    total =
        total.defined() ? total.add_(part) : part.to(runs > 32 * step ? at::kDouble : at::kFloat);
  };
  for (int64_t first = 0; first < runs; first += step) {
    const int64_t count = std::min(step, runs - first);
    const Tensor left = a.narrow(1, first * kRun, count * kRun).to(at::kFloat);
    const Tensor right = b.narrow(0, first * kRun, count * kRun).to(at::kFloat);
    add(count == 1 ? left.mm(right)
                   : left.unflatten(1, {count, kRun})
                         .transpose(0, 1)
                         .bmm(right.unflatten(0, {count, kRun}))
                         .sum(0));
  }
  if (a.size(1) % kRun != 0) add(wide_mm(a.slice(1, runs * kRun), b.slice(0, runs * kRun)));
  return total.to(at::kFloat);
}

Tensor wrapped_sums(const Tensor& sums, const Tensor& in_float64) {
  return in_float64.sub(sums).abs_().gt(0x1p63);
}

Tensor new_faults(int64_t count, c10::Device device) {
  return at::full({count}, kNoFault, at::dtype(at::kLong).device(device));
}

}  // namespace torch_ops
