// box_sum and its adjoint.
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/empty.h>

#include "common/checks.h"
#include "common/registration.h"
#include "integral_image/ops.h"

namespace torch_ops::integral_image {
namespace {

// Returns the shape of the sums, given the table's leading axes.
std::vector<c10::SymInt> check_boxes(const Tensor& boxes, c10::SymIntArrayRef leading, Arg like) {
  const c10::SymIntArrayRef shape = boxes.sym_sizes();
  bool fits = shape.size() >= 2 && shape.back() == 4;
  // With fewer axes, boxes for each of N images would be taken for those of each channel.
  if (fits && shape.size() > 2) {
    fits =
        shape.size() == leading.size() + 2 &&
        std::equal(leading.begin(), leading.end(), shape.begin(),
                   [](const auto& images, const auto& own) { return own == 1 || own == images; });
  }
  TORCH_CHECK(fits, "boxes must have shape [K, 4], or [..., K, 4] with the table's leading axes ",
              leading, " or 1 in their place, got invalid shape ", shape);
  check_dtype({"boxes", as_index(boxes)}, kIndexTypes);
  check_device({"boxes", boxes}, like);
  std::vector<c10::SymInt> sums = leading.vec();
  sums.push_back(boxes.sym_size(-2));
  return sums;
}

// The boxes of non-empty sums, with the tensor that the view borrows from.
struct OwnedBoxes {
  Tensor corners;
  Boxes view{};

  OwnedBoxes(const Tensor& boxes, const Tensor& sums, int64_t height, int64_t width, bool padded) {
    const int64_t count = sums.size(-1);
    const bool shared = boxes.numel() == 4 * count;
    std::vector<int64_t> shape = sums.sizes().vec();
    shape.push_back(4);
    corners = as_index(shared ? boxes : boxes.expand(shape)).contiguous();
    view = {indices_of(corners), shared ? 0 : count, sums.numel() / count, count, height, width,
            padded ? 1 : 0};
  }
};

Tensor box_sum_op(const Tensor& table, const Tensor& boxes, bool check, bool padded) {
  TORCH_CHECK(table.dim() >= 2, "table must have shape [..., H, W], got invalid shape ",
              table.sym_sizes());
  check_dtype({"table", table}, kTableTypes);
  const auto leading = table.sym_sizes().slice(0, table.dim() - 2);
  Tensor sums = at::empty_symint(check_boxes(boxes, leading, {"table", table}), table.options());
  if (sums.is_meta() || sums.numel() == 0) return sums;

  Launcher launcher(table.device());
  const OwnedBoxes owned(boxes, sums, table.size(-2), table.size(-1), padded);
  const Tensor entries = as_batch(table);
  const Tensor fault = check && launcher.can_wait() ? new_faults(1, table.device()) : Tensor();
  launcher([&](const auto& context) {
    sum_boxes(context, {owned.view, readable(entries), sums.data_ptr(),
                        fault.defined() ? fault.data_ptr<int64_t>() : nullptr});
  });
  const int64_t first = fault.defined() ? fault.item<int64_t>() : kNoFault;
  if (first != kNoFault) {
    const Tensor box = owned.corners.view({-1, 4})[first].to(at::kCPU, at::kLong);
    TORCH_CHECK(false, "boxes must have x from 0 to ", table.size(-1) - owned.view.padding,
                " and y from 0 to ", table.size(-2) - owned.view.padding, ", but box ",
                first % owned.view.count,
                owned.view.batch_stride > 0 && owned.view.batch > 1
                    ? c10::str(" of image ", first / owned.view.count)
                    : "",
                " is ", c10::IntArrayRef(box.const_data_ptr<int64_t>(), 4));
  }
  return sums;
}

Tensor box_scatter_op(const Tensor& sums, const Tensor& boxes, c10::SymInt height,
                      c10::SymInt width, bool padded) {
  TORCH_CHECK(sums.dim() >= 1, "sums must have shape [..., K], got invalid shape []");
  check_dtype({"sums", sums}, {at::kFloat, at::kDouble});
  auto shape = check_boxes(boxes, sums.sym_sizes().slice(0, sums.dim() - 1), {"sums", sums});
  TORCH_CHECK(sums.sym_size(-1) == shape.back(), "sums must have shape [..., ", shape.back(),
              "], got invalid shape ", sums.sym_sizes());
  shape.back() = std::move(height);
  shape.push_back(std::move(width));
  // All boxes may share a corner, and the terms of many would lose float32's accuracy.
  const bool are_few = sums.is_meta() || sums.size(-1) <= 64;
  Tensor table =
      new_output(shape, sums.options().dtype(are_few ? sums.scalar_type() : at::kDouble));
  if (table.is_meta() || table.zero_().numel() == 0 || sums.numel() == 0)
    return table.to(sums.scalar_type());

  const OwnedBoxes owned(boxes, sums, table.size(-2), table.size(-1), padded);
  const Tensor values = sums.contiguous();
  const Tensor positions = at::empty({4 * sums.numel()}, sums.options().dtype(at::kLong));
  const Tensor terms = at::empty({4 * sums.numel()}, sums.options());
  Launcher(sums.device())([&](const auto& context) {
    box_terms(context, {owned.view, dtype_of(values), values.const_data_ptr(),
                        positions.data_ptr<int64_t>(), terms.data_ptr()});
  });
  // On each device, the one of torch's two scatters that adds in a fixed order.
  Tensor flat = table.view(-1);
  if (flat.is_cpu()) {
    flat.index_add_(0, positions, terms.to(flat.scalar_type()));
  } else {
    at::_index_put_impl_(flat, {positions}, terms.to(flat.scalar_type()), /*accumulate=*/true,
                         /*unsafe=*/true);
  }
  return table.to(sums.scalar_type());
}

}  // namespace

Tensor call::box_sum(const Tensor& table, const Tensor& boxes, bool check, bool padded) {
  static const auto op = find_op<decltype(box_sum)>("torch_ops::box_sum");
  return op.call(table, boxes, check, padded);
}

Tensor call::box_scatter(const Tensor& sums, const Tensor& boxes, c10::SymInt height,
                         c10::SymInt width, bool padded) {
  static const auto op = find_op<decltype(box_scatter)>("torch_ops::_box_scatter");
  return op.call(sums, boxes, std::move(height), std::move(width), padded);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library,
         "box_sum(Tensor table, Tensor boxes, bool check=True, bool padded=False) -> Tensor",
         &box_sum_op);
  define(library,
         "_box_scatter(Tensor sums, Tensor boxes, SymInt height, SymInt width, bool padded=False) "
         "-> Tensor",
         &box_scatter_op);
}

}  // namespace torch_ops::integral_image
