// integral_image. The other operators are in boxes.cpp and windows.cpp.
#include "integral_image/ops.h"

#include <ATen/ops/aminmax.h>

#include "common/checks.h"
#include "common/registration.h"

namespace torch_ops::integral_image {
namespace {

constexpr uint64_t kLargestEntry = std::numeric_limits<int64_t>::max();

// The largest magnitude in an integer type.
uint64_t largest_pixel(at::ScalarType type) {
  if (type == at::kBool) return 1;
  const uint64_t half_range = uint64_t{1} << (8 * c10::elementSize(type) - 1);
  return c10::isSignedType(type) ? half_range : 2 * half_range - 1;
}

// How many pixels of this magnitude an int64 table can sum.
int64_t safe_pixels(uint64_t magnitude, bool squared) {
  const uint64_t divisor = std::max<uint64_t>(magnitude, 1);
  return static_cast<int64_t>(kLargestEntry / divisor / (squared ? divisor : 1));
}

at::ScalarType check_table_type(const Tensor& image, std::optional<at::ScalarType> dtype,
                                bool squared) {
  const bool floats = image.is_floating_point();
  const at::ScalarType type = dtype.value_or(floats ? at::kDouble : at::kLong);
  check_type("dtype", type, c10::ArrayRef(kTableTypes).slice(floats ? 2 : 0));
  if (type == at::kLong && image.element_size() <= 2) {
    // A symbolic size is checked when the kernel runs.
    const int64_t pixels = (image.sym_size(-2) * image.sym_size(-1)).maybe_as_int().value_or(0);
    const int64_t limit = safe_pixels(largest_pixel(image.scalar_type()), squared);
    TORCH_CHECK(pixels <= limit, "image must have at most ", limit,
                " pixels, or its int64 table could overflow, got ", pixels,
                ". Pass dtype=torch.float64 for rounded sums");
  }
  return type;
}

// As the kernels want it: see dispatch_table.
Tensor prepared(const Tensor& image, at::ScalarType table_type) {
  Tensor batch = as_batch(image);
  if (!c10::isFloatingType(table_type)) {
    if (batch.element_size() == 8 || batch.scalar_type() == at::kUInt32)
      batch = batch.to(table_type);
  } else if (!batch.is_floating_point() && !has_unsigned_bytes(batch)) {
    batch = batch.to(batch.element_size() <= 2 ? at::kFloat : at::kDouble);
  }
  return batch.stride(2) == 1 || batch.size(2) == 1 ? batch : batch.contiguous();
}

Tensor new_table(const Tensor& image, at::ScalarType type, bool pad, bool squared) {
  std::vector<c10::SymInt> shape = image.sym_sizes().vec();
  for (const size_t axis : {shape.size() - 2, shape.size() - 1}) shape[axis] += pad ? 1 : 0;
  Tensor table = new_output(shape, image.options().dtype(type));
  if (table.is_meta()) return table;
  if (image.numel() == 0) return table.zero_();

  Launcher launcher(image.device());
  const Tensor pixels = prepared(image, type);
  const Tensor entries = pad ? as_batch(table).slice(1, 1).slice(2, 1) : as_batch(table);
  const TablePlan plan = planned([&](const Overrides& overrides) {
    const bool small_terms = has_unsigned_bytes(pixels) && !squared && !table.is_floating_point();
    return plan_table({pixels.size(0), pixels.size(1), pixels.size(2),
                       static_cast<int>(table.element_size()), small_terms},
                      launcher.chip(), overrides);
  });
  launcher([&](const auto& context) {
    build_table(context, {readable(pixels), writable(entries), pad, squared}, plan);
  });
  return table;
}

// Whether the sums of a 32- or 64-bit image fit depends on its values. A bound settles most images.
void refuse_overflow(const Tensor& image, Tensor& table, bool pad, bool squared) {
  const int64_t pixels = image.size(-2) * image.size(-1);
  if (pixels <= safe_pixels(largest_pixel(image.scalar_type()), squared)) return;
  const bool can_wait = Launcher(image.device()).can_wait();
  if (can_wait) {
    const auto magnitude = [](const Tensor& pixel) {
      const auto value = pixel.item<int64_t>();
      return value < 0 ? -static_cast<uint64_t>(value) : static_cast<uint64_t>(value);
    };
    const auto [least, most] = at::aminmax(saturated_long(image));
    // One more covers a uint64 pixel that was saturated.
    if (pixels <= safe_pixels(std::max(magnitude(least), magnitude(most)) + 1, squared)) return;
  }
  const Tensor wrapped = wrapped_sums(table, new_table(image, at::kDouble, pad, squared));
  TORCH_CHECK(!can_wait || !wrapped.any().item<bool>(),
              "the sums of image must fit in int64, but they overflow it. Pass "
              "dtype=torch.float64 for rounded sums");
  table.masked_fill_(wrapped, poison<int64_t>());
}

Tensor integral_image_op(const Tensor& image, std::optional<at::ScalarType> dtype, bool pad,
                         bool squared) {
  check_image(image);
  Tensor table = new_table(image, check_table_type(image, dtype, squared), pad, squared);
  if (!dtype && !image.is_floating_point() && !image.is_meta() && image.numel() > 0)
    refuse_overflow(image, table, pad, squared);
  return table;
}

template <class Pointer>
Images<Pointer> images_of(const Tensor& batch, Pointer data) {
  return {dtype_of(batch), data,           batch.size(0),
          batch.size(1),   batch.size(2),  batch.stride(0),
          batch.stride(1), batch.stride(2)};
}

}  // namespace

void check_image(const Tensor& image) {
  TORCH_CHECK(image.dim() >= 2, "image must have shape [..., H, W], got invalid shape ",
              image.sym_sizes());
  check_dtype({"image", image},
              {at::kBool, at::kByte, at::kUInt16, at::kChar, at::kShort, at::kInt, at::kUInt32,
               at::kLong, at::kUInt64, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble});
}

Tensor as_batch(const Tensor& images) {
  return images.dim() == 2 ? images.unsqueeze(0) : images.flatten(0, -3);
}

Images<const void*> readable(const Tensor& batch) {
  return images_of(batch, batch.const_data_ptr());
}

Images<void*> writable(const Tensor& batch) {
  return images_of(batch, batch.data_ptr());
}

Tensor call::integral_image(const Tensor& image, std::optional<at::ScalarType> dtype, bool pad,
                            bool squared) {
  static const auto op = find_op<decltype(integral_image)>("torch_ops::integral_image");
  return op.call(image, dtype, pad, squared);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library,
         "integral_image(Tensor image, ScalarType? dtype=None, bool pad=False, bool squared=False) "
         "-> Tensor",
         &integral_image_op);
}

}  // namespace torch_ops::integral_image
