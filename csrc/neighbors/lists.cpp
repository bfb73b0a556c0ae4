// What is made from lists: checked copies, the inverse, the edges' vectors, and row splits.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>

#include "common/checks.h"
#include "common/registration.h"
#include "neighbors/ops.h"
#include "neighbors/space.h"
#include "segments/inverse.h"
#include "segments/ops.h"

namespace torch_ops::neighbors {
namespace {

void check_lists(const Tensor& index, const Tensor& row_splits, const c10::SymInt& num_points) {
  check_index({"index", index}, {"index", index});
  check_row_splits({"row_splits", row_splits}, {"index", index});
  check_point_count("num_points", num_points);
}

// Checked copies of a user's lists, which later changes to the originals cannot reach.
std::tuple<Tensor, Tensor> neighbors_from_lists_op(const Tensor& index, const Tensor& row_splits,
                                                   c10::SymInt num_points) {
  check_lists(index, row_splits, num_points);
  const Tensor own_index = at::empty_symint(index.sym_sizes(), index.options().dtype(at::kInt));
  const Tensor own_splits =
      at::empty_symint(row_splits.sym_sizes(), index.options().dtype(at::kLong));
  if (index.is_meta()) return {own_index, own_splits};

  segments::check_lists_data(index.contiguous(), row_splits.contiguous(), num_points.expect_int());
  // Under graph capture nothing was checked, and a bad index must not wrap into range.
  own_index.copy_(index.scalar_type() == at::kLong ? index.clamp(-1, kMaxPoints) : index);
  own_splits.copy_(row_splits);

  return {own_index, own_splits};
}

// Returns the index and row splits of the reversed edges, and the old position of each.
ThreeTensors invert_neighbors_op(const Tensor& index, const Tensor& row_splits,
                                 c10::SymInt num_points, bool check, bool spare) {
  check_lists(index, row_splits, num_points);
  if (index.is_meta()) {
    const auto options = index.options().dtype(at::kLong);
    return {at::empty_symint(index.sym_sizes(), options.dtype(at::kInt)),
            at::empty_symint({num_points + 1}, options),
            at::empty_symint(index.sym_sizes(), options)};
  }
  const Tensor columns = index.contiguous();
  const Tensor splits = row_splits.contiguous();
  if (check) segments::check_lists_data(columns, splits, num_points.expect_int(), {}, spare);
  const segments::InvertedLists inverse =
      segments::invert_lists(columns, splits, num_points.expect_int(), spare);

  return {inverse.index, inverse.row_splits, inverse.edges};
}

// Each edge's point minus its query, to the nearest image.
Tensor displacement_op(const Tensor& points, const Tensor& queries, const Tensor& index,
                       const Tensor& row_splits, const OptionalTensor& period,
                       const OptionalTensor& queries_row_splits, bool spare) {
  const Arg like{"points", points};
  const int dimensions = check_dimensions(like, "N");
  check_dtype(like, kFloatTypes);
  check_shape({"queries", queries},
              {check_row_splits({"row_splits", row_splits}, like), dimensions});
  check_dtype({"queries", queries}, points.scalar_type());
  check_device({"queries", queries}, like);
  check_index({"index", index}, like);
  const segments::Edges edges = segments::edges_of(index, row_splits, spare);
  const OptionalTensor lengths =
      full_period(period, dimensions, {"queries_row_splits", queries_row_splits}, like,
                  accumulation_type(points.scalar_type()));
  if (!lengths) return differences(edges, points, queries);
  return Boxes(edges, lengths->narrow(-1, 0, dimensions), queries_row_splits)
      .nearest_image(differences(edges, to_float32(points), to_float32(queries)))
      .to(points.scalar_type());
}

// The splits of `count` rows, given each entry's row. `name` is for messages.
Tensor row_splits_op(const Tensor& rows, c10::SymInt count, std::string_view name) {
  check_choice("name", name, {"batch", "edge_index[1]", "rows"});
  const auto type = rows.scalar_type();
  TORCH_CHECK(
      rows.dim() == 1 && rows.layout() == at::kStrided && (type == at::kInt || type == at::kLong),
      name, " must be a vector of int32 or int64, got ", type, " of shape ", rows.sym_sizes());
  TORCH_CHECK(count.sym_ge(0).expect_true(__FILE__, __LINE__), "the number of rows of ", name,
              " must be at least 0, got ", count);
  if (rows.is_meta()) return at::empty_symint({count + 1}, rows.options().dtype(at::kLong));

  check_point_count("rows", count);
  const int64_t end = count.expect_int();
  Tensor splits = at::searchsorted(rows.contiguous(), at::arange(end + 1, rows.options()));
  if (rows.numel() == 0) return splits;
  const Tensor is_bad = rows.slice(0, 1)
                            .lt(rows.slice(0, 0, -1))
                            .any()
                            .logical_or(rows[0].lt(0))
                            .logical_or(rows[-1].ge(end));
  if (!Launcher(rows.device()).can_wait()) return splits.masked_fill_(is_bad, poison<int64_t>());
  TORCH_CHECK(!is_bad.item<bool>(), name, " must be sorted and lie in [0, ", end,
              "), got values from ", rows.min().item<int64_t>(), " to ",
              rows.max().item<int64_t>());
  return splits;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library,
         "neighbors_from_lists(Tensor index, Tensor row_splits, SymInt num_points) -> (Tensor "
         "index, Tensor row_splits)",
         &neighbors_from_lists_op);
  define(library,
         "invert_neighbors(Tensor index, Tensor row_splits, SymInt num_points, bool check=True, "
         "bool spare=False) "
         "-> (Tensor index, Tensor row_splits, Tensor edges)",
         &invert_neighbors_op);
  define_composite(library,
                   "_displacement(Tensor points, Tensor queries, Tensor index, Tensor row_splits, "
                   "Tensor? period, "
                   "Tensor? queries_row_splits, bool spare) -> Tensor",
                   &displacement_op);
  define(library, "_row_splits(Tensor rows, SymInt count, str name) -> Tensor", &row_splits_op);
}

}  // namespace torch_ops::neighbors
