// box_filter: its borders and volumes, from means over the pixels inside a plane.
//
// A border is padded on by slices, whose gradients need no atomics, and by less than the image's
// size. What a window holds beyond that is the same wherever it lies.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include "common/checks.h"
#include "common/registration.h"
#include "integral_image/ops.h"

namespace torch_ops::integral_image {
namespace {

enum class Border { Inside, Zeros, Replicate, Circular, Reflect, Symmetric };

// A window along one axis. An even one reaches one pixel further back, as OpenCV's does.
struct Span {
  int64_t before = 0, after = 0;
  Border border = Border::Inside;

  static Span of(int64_t size, Border border) {
    return {size / 2, (size - 1) / 2, size > 1 ? border : Border::Inside};
  }
  double size() const { return static_cast<double>(before) + static_cast<double>(after) + 1; }
};

// The span reaches less far than the axis is long.
Tensor padded(const Tensor& x, int axis, const Span& span) {
  const c10::SymInt size = x.sym_size(axis);
  const auto margin = [&](int64_t count, bool is_before) {
    const auto pixels = [&](bool from_start, int64_t skipped, int64_t length) {
      return x.narrow_symint(axis, from_start ? skipped : size - skipped - length, length);
    };
    if (span.border == Border::Circular) return pixels(!is_before, 0, count);
    if (span.border >= Border::Reflect)
      return pixels(is_before, span.border == Border::Reflect ? 1 : 0, count).flip(axis);
    const Tensor like = pixels(is_before, 0, count);
    return span.border == Border::Zeros ? like.new_zeros_symint(like.sym_sizes())
                                        : pixels(is_before, 0, 1).expand_as(like);
  };
  return span.border == Border::Inside
             ? x
             : at::cat({margin(span.before, true), x, margin(span.after, false)}, axis);
}

// NOLINTNEXTLINE(misc-no-recursion): each call shortens a span or makes it circular
Tensor plane_means(const Tensor& x, std::array<Span, 2> spans) {
  for (const int axis : {-2, -1}) {
    Span& span = spans[axis + 2];
    if (span.border == Border::Inside || x.sym_size(axis) > std::max(span.before, span.after))
      continue;
    const Span whole = span;
    const int64_t size = x.sym_size(axis).guard_int(__FILE__, __LINE__);
    if (span.border >= Border::Reflect) {
      const Tensor mirrored =
          (span.border == Border::Reflect ? x.slice(axis, 1, -1) : x).flip(axis);
      span.border = Border::Circular;
      return plane_means(at::cat({x, mirrored}, axis), spans).narrow(axis, 0, size);
    }
    const bool is_circular = span.border == Border::Circular;
    const auto cut = [&](int64_t& reach) {
      const int64_t rest = is_circular ? reach % size : std::min(reach, size - 1);
      return static_cast<double>(std::exchange(reach, rest) - rest) / whole.size();
    };
    const double before = cut(span.before), after = cut(span.after);
    Tensor near = plane_means(x, spans) * (span.size() / whole.size());
    if (span.border == Border::Zeros) return near;
    const Tensor wide = x.to(at::kDouble);
    Tensor far =
        is_circular ? wide.mean(axis, true) * (before + after) : wide.narrow(axis, 0, 1) * before;
    if (!is_circular && after > 0) far = far + wide.narrow(axis, -1, 1) * after;
    span = {};
    return (near + plane_means(far, spans)).to(x.scalar_type());
  }
  const auto [down, across] = spans;
  Tensor means = call::window_sum(padded(padded(x, -2, down), -1, across),
                                  {down.before, down.after, across.before, across.after}, true);
  if (down.border != Border::Inside) means = means.narrow_symint(-2, down.before, x.sym_size(-2));
  return across.border == Border::Inside ? means
                                         : means.narrow_symint(-1, across.before, x.sym_size(-1));
}

Tensor box_filter_op(const Tensor& image, c10::IntArrayRef kernel_size,
                     std::string_view border_name) {
  TORCH_CHECK(!kernel_size.empty() && kernel_size.size() <= 3 && std::ranges::min(kernel_size) > 0,
              "kernel_size must be one positive size, or a height and a width, with or without a "
              "depth before them, got ",
              kernel_size);
  auto border = static_cast<Border>(check_choice(
      "border", border_name, {"inside", "zeros", "replicate", "circular", "reflect", "symmetric"}));
  check_image(image);
  const bool is_volume = kernel_size.size() == 3;
  TORCH_CHECK(!is_volume || image.dim() >= 3,
              "image must have shape [..., D, H, W] beside three sizes, got invalid shape ",
              image.sym_sizes());
  if (border != Border::Inside && image.sym_numel() == 0) border = Border::Inside;
  const std::array spans = {Span::of(kernel_size[is_volume ? 1 : 0], border),
                            Span::of(kernel_size.back(), border)};
  if (!is_volume && border == Border::Inside) return plane_means(image, spans);

  const at::ScalarType type = image.is_floating_point() ? image.scalar_type() : at::kFloat;
  Tensor means = plane_means(image.to(accumulation_type(type)), spans);
  if (is_volume)
    means = plane_means(means.flatten(-2), {Span::of(kernel_size[0], border), {}})
                .reshape_symint(image.sym_sizes());
  return means.to(type).contiguous();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library,
                   "box_filter(Tensor image, int[2] kernel_size, str border='inside') -> Tensor",
                   &box_filter_op);
}

}  // namespace torch_ops::integral_image
