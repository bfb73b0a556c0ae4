#include "segments/ops.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include "common/checks.h"
#include "common/derived.h"
#include "common/registration.h"
#include "segments/inverse.h"
#include "segments/kernels.h"

namespace torch_ops::segments {
namespace {

void check_values(const Tensor& values) {
  TORCH_CHECK(values.dim() > 0, "values must have at least one axis, got invalid shape []");
  check_dtype({"values", values},
              {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong});
}

// Like `values`, with another length.
Tensor new_rows(const Tensor& values, const c10::SymInt& length, at::ScalarType type) {
  std::vector<c10::SymInt> shape = values.sym_sizes().vec();
  shape[0] = length;
  return at::empty_symint(shape, values.options().dtype(type));
}

Tensor new_totals(const Tensor& values, const c10::SymInt& rows, Reduction reduction) {
  const bool widens = !values.is_floating_point() && reduction == Reduction::Sum;
  return new_rows(values, rows, widens ? at::kLong : values.scalar_type());
}

void run_reduce(const Tensor& values, const RowSplits& rows, Reduction reduction,
                const int64_t* order, const Tensor& out, const int32_t* visit = nullptr) {
  const ReduceParams params{.dtype = dtype_of(values),
                            .reduction = reduction,
                            .rows = rows,
                            .channels = out.numel() / out.size(0),
                            .values = values.const_data_ptr(),
                            .order = order,
                            .out = out.data_ptr(),
                            .visit = visit};
  Launcher(out.device())([&](const auto& context) { reduce_rows(context, params); });
}

void run_gather(const Tensor& values, const Lists& lists, const Tensor& out) {
  const GatherParams params{.dtype = dtype_of(values),
                            .lists = lists,
                            .channels = out.numel() / out.size(0),
                            .values = values.const_data_ptr(),
                            .out = out.data_ptr()};
  Launcher(out.device())([&](const auto& context) { gather(context, params); });
}

void check_data(const ListNames& names, const Tensor& row_splits, const OptionalTensor& index,
                const Lists& lists) {
  Launcher launcher(row_splits.device());
  if (!launcher.can_wait()) return;
  Tensor faults = new_faults(2, row_splits.device());
  launcher([&](const auto& context) { find_faults(context, {lists, faults.data_ptr<int64_t>()}); });
  faults = faults.cpu();
  const int64_t split = faults.const_data_ptr<int64_t>()[0];
  const int64_t edge = faults.const_data_ptr<int64_t>()[1];
  TORCH_CHECK(split == kNoFault, names.row_splits, " must start at 0, never fall, and end at ",
              lists.entries, ", but ", names.row_splits, "[", split, "] is ",
              row_splits[split].item<int64_t>());
  TORCH_CHECK(edge == kNoFault, names.index, " must be at least 0 and below the number of ",
              names.columns, ", ", lists.columns, ", but ", names.index, "[", edge, "] is ",
              index.value_or(Tensor())[edge].item<int64_t>());
}

void refuse_overflow(const Tensor& values, const RowSplits& rows, bool check, const Tensor& sums) {
  const Tensor twin = at::empty(sums.sizes(), sums.options().dtype(at::kDouble));
  run_reduce(values.to(at::kDouble).contiguous(), rows, Reduction::Sum, nullptr, twin);
  const Tensor wrapped = wrapped_sums(sums, twin);
  TORCH_CHECK(!check || !Launcher(sums.device()).can_wait() || !wrapped.any().item<bool>(),
              "the sums of values must fit in int64, but they overflow it. Pass the values as "
              "float64 for rounded sums");
  sums.masked_fill_(wrapped, poison<int64_t>());
}

Tensor segment_reduce_op(const Tensor& values, const Tensor& row_splits, std::string_view reduce,
                         bool check, bool spare) {
  check_values(values);
  const c10::SymInt rows = check_row_splits({"row_splits", row_splits}, {"values", values});
  const auto reduction =
      static_cast<Reduction>(check_choice("reduce", reduce, {"sum", "mean", "min", "max"}));
  if (reduction == Reduction::Mean) check_dtype({"values of a mean", values}, kFloatTypes);
  Tensor out = new_totals(values, rows, reduction);
  if (out.is_meta()) return out;

  const Tensor splits = row_splits.contiguous();
  if (check) check_splits_data("row_splits", splits, values.size(0), spare);
  if (out.numel() == 0) return out;
  const RowSplits view = row_splits_of(splits, values.size(0), spare);
  run_reduce(values.contiguous(), view, reduction, nullptr, out);
  if (values.scalar_type() == at::kLong && reduction == Reduction::Sum)
    refuse_overflow(values, view, check, out);
  return out;
}

Tensor segment_expand_op(const Tensor& values, const Tensor& row_splits, c10::SymInt entries,
                         bool spare) {
  check_values(values);
  check_row_splits({"row_splits", row_splits}, {"values", values});
  check_shape({"row_splits", row_splits}, {values.sym_size(0) + 1});
  Tensor out = new_rows(values, entries, values.scalar_type());
  if (out.is_meta() || out.numel() == 0) return out;

  const Tensor splits = row_splits.contiguous();
  run_gather(values.contiguous(), {row_splits_of(splits, out.size(0), spare), {}, 0}, out);
  if (spare) clear_spare_room(out, splits);
  return out;
}

// These two get row splits only with a list that has spare room.
void check_columns(const Tensor& values, const Tensor& index, const OptionalTensor& row_splits) {
  check_values(values);
  check_index({"index", index}, {"values", values});
  if (row_splits) check_row_splits({"row_splits", *row_splits}, {"values", values});
}

Tensor gather_op(const Tensor& values, const Tensor& index, const OptionalTensor& row_splits) {
  check_columns(values, index, row_splits);
  Tensor out = new_rows(values, index.sym_size(0), values.scalar_type());
  if (out.is_meta() || out.numel() == 0) return out;

  const Tensor columns = index.contiguous();
  const OptionalTensor splits = contiguous(row_splits);
  run_gather(values.contiguous(), lists_of(columns, splits, values.size(0), splits.has_value()),
             out);
  if (splits) clear_spare_room(out, *splits);
  return out;
}

Tensor scatter_sum_op(const Tensor& values, const Tensor& index, c10::SymInt columns,
                      const OptionalTensor& row_splits) {
  check_columns(values, index, row_splits);
  check_shape({"index", index}, {values.sym_size(0)});
  check_point_count("columns", columns);
  Tensor out = new_totals(values, columns, Reduction::Sum);
  if (out.is_meta() || out.numel() == 0) return out;

  const bool spare = row_splits.has_value();
  const InvertedLists inverse =
      kept_inverse(index.contiguous(), contiguous(row_splits), out.size(0), spare);
  // The result is the same in any order, so one that a convolution has left needs no verifying.
  std::shared_ptr<Derived> visit;
  for (const Derivation order : {Derivation::ColumnOrder, Derivation::RowOrder}) {
    if (visit == nullptr && index.is_cuda())
      visit = Slot(index, order, Trust::Verified, {out.size(0)}).find<Derived>();
  }
  run_reduce(values.contiguous(), row_splits_of(inverse.row_splits, index.size(0), spare),
             Reduction::Sum, inverse.edges.const_data_ptr<int64_t>(), out,
             visit != nullptr ? visit->memory[0].const_data_ptr<int32_t>() : nullptr);
  return out;
}

Tensor reduce_by_row(const Edges& edges, const Tensor& values, std::string_view reduce) {
  static const auto op = find_op<decltype(segment_reduce_op)>("torch_ops::segment_reduce");
  return op.call(values, edges.row_splits, reduce, false, edges.spare);
}

}  // namespace

void clear_spare_room(const Tensor& values, const Tensor& row_splits) {
  if (values.numel() == 0) return;
  const SpareParams params{dtype_of(values), row_splits_of(row_splits, values.size(0), true),
                           values.numel() / values.size(0), values.numel(), values.data_ptr()};
  Launcher(values.device())([&](const auto& context) { clear_spare_room(context, params); });
}

void poison_if_incomplete(const Tensor& values, const Tensor& row_splits, int64_t entries) {
  const SpareParams params{dtype_of(values), row_splits_of(row_splits, entries, true), 0,
                           values.numel(), values.data_ptr()};
  Launcher(values.device())([&](const auto& context) { clear_spare_room(context, params); });
}

void check_splits_data(const char* name, const Tensor& row_splits, int64_t entries, bool spare) {
  check_data({name}, row_splits, std::nullopt, {row_splits_of(row_splits, entries, spare), {}, 0});
}

void check_lists_data(const Tensor& index, const Tensor& row_splits, int64_t columns,
                      const ListNames& names, bool spare) {
  check_data(names, row_splits, index, lists_of(index, row_splits, columns, spare));
}

Tensor Edges::sum_by_row(const Tensor& values) const {
  return reduce_by_row(*this, values, "sum");
}

Tensor Edges::mean_by_row(const Tensor& values) const {
  return reduce_by_row(*this, values, "mean");
}

Tensor Edges::of_rows(const Tensor& values) const {
  static const auto op = find_op<decltype(segment_expand_op)>("torch_ops::_segment_expand");
  return op.call(values, row_splits, size, spare);
}

Tensor Edges::sum_by_column(const Tensor& values, c10::SymInt columns) const {
  static const auto op = find_op<decltype(scatter_sum_op)>("torch_ops::_scatter_sum");
  return op.call(values, index, std::move(columns), spare ? row_splits : OptionalTensor());
}

Tensor Edges::of_columns(const Tensor& values) const {
  static const auto op = find_op<decltype(gather_op)>("torch_ops::_gather");
  return op.call(values, index, spare ? row_splits : OptionalTensor());
}

Tensor Edges::cleared(const Tensor& values) const {
  if (!spare) return values;
  const Tensor is_edge = at::arange(size, row_splits.options().dtype(at::kLong)).lt(row_splits[-1]);
  return at::where(is_edge, values, 0);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library,
         "segment_reduce(Tensor values, Tensor row_splits, str reduce='sum', bool check=True, "
         "bool spare=False) -> Tensor",
         &segment_reduce_op);
  define(library,
         "_segment_expand(Tensor values, Tensor row_splits, SymInt entries, bool spare=False) -> "
         "Tensor",
         &segment_expand_op);
  define(library, "_gather(Tensor values, Tensor index, Tensor? row_splits=None) -> Tensor",
         &gather_op);
  define(library,
         "_scatter_sum(Tensor values, Tensor index, SymInt columns, Tensor? row_splits=None) -> "
         "Tensor",
         &scatter_sum_op);
}

}  // namespace torch_ops::segments
