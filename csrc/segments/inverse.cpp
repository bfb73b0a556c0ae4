#include "segments/inverse.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "common/derived.h"
#include "segments/kernels.h"

namespace torch_ops::segments {
namespace {

InvertedLists new_inverse(const Tensor& index, bool has_rows, int64_t columns) {
  const at::TensorOptions wide = index.options().dtype(at::kLong);
  return {at::empty({has_rows ? index.numel() : 0}, wide.dtype(at::kInt)),
          at::empty({columns + 1}, wide), at::empty({index.numel()}, wide)};
}

InvertParams params_of(const Tensor& index, const OptionalTensor& row_splits, bool spare,
                       const InvertedLists& inverse) {
  return {.lists = lists_of(index, row_splits, inverse.row_splits.numel() - 1, spare),
          .row_splits = inverse.row_splits.data_ptr<int64_t>(),
          .rows = row_splits ? inverse.index.data_ptr<int32_t>() : nullptr,
          .edges = inverse.edges.data_ptr<int64_t>()};
}

struct KeptInverse : Derived {
  InvertedLists inverse;
  Tensor fingerprints;
};

}  // namespace

InvertedLists invert_lists(const Tensor& index, const OptionalTensor& row_splits, int64_t columns,
                           bool spare) {
  TORCH_CHECK(columns > 0 || spare || index.numel() == 0,
              "index must be empty if there are no points, got ", index.numel(), " entries");
  InvertedLists inverse = new_inverse(index, row_splits.has_value(), columns);
  if (index.numel() == 0 || columns == 0) {
    spare&& row_splits ? inverse.row_splits.copy_((*row_splits)[-1]) : inverse.row_splits.zero_();
    if (index.numel() > 0) {
      inverse.index.zero_();
      at::arange_out(inverse.edges, index.numel());
    }
    return inverse;
  }
  Launcher(index.device())(
      [&](const auto& context) { invert(context, params_of(index, row_splits, spare, inverse)); });
  return inverse;
}

InvertedLists kept_inverse(const Tensor& index, const OptionalTensor& row_splits, int64_t columns,
                           bool spare, InReplays lists) {
  Launcher launcher(index.device());
  const bool is_capturing = !launcher.can_wait();
  if (index.numel() == 0 || columns == 0 || index.numel() > std::numeric_limits<int32_t>::max())
    return invert_lists(index, row_splits, columns, spare);

  const Tensor splits = row_splits.value_or(index);
  const Slot slot(index, row_splits ? Derivation::Inverse : Derivation::ColumnInverse,
                  Trust::Verified,
                  {columns, splits.numel(), version_of(splits), splits.element_size(),
                   index.element_size(), spare ? 1 : 0});
  auto kept = slot.find<KeptInverse>();
  const bool is_new = kept == nullptr;
  if (is_new) {
    kept = std::make_shared<KeptInverse>();
    outside_graphs(index.device(), [&] {
      kept->fingerprints = at::empty({2, Fingerprints::kParts}, index.options().dtype(at::kLong));
      // A graph starts with no fingerprints, and so sorts in its first replay at least.
      if (is_capturing) kept->fingerprints.zero_();
      kept->inverse = is_capturing ? new_inverse(index, row_splits.has_value(), columns)
                                   : invert_lists(index, row_splits, columns, spare);
    });
    kept->memory = {kept->inverse.index, kept->inverse.row_splits, kept->inverse.edges,
                    kept->fingerprints};
  }
  using Action = Fingerprints::Action;
  const bool sorts_anew = is_new && is_capturing && lists == InReplays::Changes;
  launcher([&](const auto& context) {
    const InvertParams params = params_of(index, row_splits, spare, kept->inverse);
    if (sorts_anew) invert(context, params);
    refresh_inverse(context, params,
                    {static_cast<uint64_t*>(kept->fingerprints.data_ptr()),
                     sorts_anew || (is_new && !is_capturing) ? Action::Record : Action::Verify});
  });
  if (is_new) slot.keep(kept);
  return kept->inverse;
}

}  // namespace torch_ops::segments
