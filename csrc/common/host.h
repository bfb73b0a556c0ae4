// The bridge from tensors to kernels: devices, streams, scratch memory and raw views.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <optional>
#include <vector>

#include "common/context.h"
#include "common/lists.h"

namespace torch_ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Makes a device current and runs launchers on it. Scratch memory lives as long as the Launcher.
class Launcher {
 public:
  explicit Launcher(c10::Device device);

  // Calls body(context), with a CpuContext or a CudaContext.
  template <class Body>
  void operator()(const Body& body) {
    const Context base{[this](int64_t bytes) { return allocate(bytes); }};
    if (device_.is_cpu()) return body(CpuContext{base});
#ifdef TORCH_OPS_WITH_CUDA
    body(cuda_context(base));
#endif
  }

  Chip chip() const;

  // False while a CUDA graph is being captured, when the host cannot wait for a result.
  bool can_wait() const;

 private:
  void* allocate(int64_t bytes);
  CudaContext cuda_context(const Context& base) const;

  c10::Device device_;
  c10::DeviceGuard guard_;
  std::vector<Tensor> scratch_;
};

c10::Stream current_stream(c10::Device device);

DType dtype_of(const Tensor& tensor);

// float32 for the 16-bit floats, otherwise the type itself.
at::ScalarType accumulation_type(at::ScalarType type);

// These views borrow from contiguous tensors. `spare` is RowSplits::has_spare_room.
Indices indices_of(const Tensor& index);
RowSplits row_splits_of(const Tensor& row_splits, int64_t entries, bool spare = false);
Lists lists_of(const Tensor& index, const OptionalTensor& row_splits, int64_t columns,
               bool spare = false);

inline const void* data_or_null(const OptionalTensor& tensor) {
  return tensor ? tensor->const_data_ptr() : nullptr;
}

inline OptionalTensor contiguous(const OptionalTensor& tensor) {
  return tensor ? OptionalTensor(tensor->contiguous()) : std::nullopt;
}

// A 0-d CPU tensor stands for a number, and may go with tensors on any device.
inline bool is_number(const Tensor& tensor) {
  return tensor.dim() == 0 && tensor.is_cpu();
}

// at::empty, for a result that is written once at the speed of memory. On the CPU a large one gets
// huge pages, as NumPy's arrays do, since page faults would otherwise take longer than the kernel.
Tensor new_output(c10::SymIntArrayRef shape, const at::TensorOptions& options);

// Whether torch lets float32 products on the GPU drop to TF32.
bool allows_tf32();

// a @ b, summed and returned in at least float32, whatever torch's settings allow for 16 bits.
Tensor wide_mm(const Tensor& a, const Tensor& b);

// The same for sums of any length, whose terms the CPU's library may add one after the other.
Tensor long_mm(const Tensor& a, const Tensor& b);

// Which int64 sums have wrapped. They lie 2^64 or more from the same sums in float64.
Tensor wrapped_sums(const Tensor& sums, const Tensor& in_float64);

// `count` slots for report_fault, all clear.
Tensor new_faults(int64_t count, c10::Device device);

// An operator of this library, to be called through the dispatcher.
template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace torch_ops
