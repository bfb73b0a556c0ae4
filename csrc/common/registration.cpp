#include "common/registration.h"

#include <ATen/autocast_mode.h>

namespace torch_ops {

// Each family adds its operators as a fragment of this library.
TORCH_LIBRARY(torch_ops, library) {
  static_cast<void>(library);
}

Tensor to_autocast_type(const Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

Tensor to_float32(const Tensor& tensor) {
  return tensor.to(accumulation_type(tensor.scalar_type()));
}

}  // namespace torch_ops
