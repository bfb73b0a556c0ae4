#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "common/autograd.h"
#include "common/checks.h"
#include "common/registration.h"
#include "neighbors/space.h"
#include "sampling/kernels.h"
#include "segments/ops.h"

namespace torch_ops::sampling {
namespace {

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

// Returns the number of clouds.
c10::SymInt check_clouds(const Tensor& points, const OptionalTensor& row_splits) {
  neighbors::check_dimensions({"points", points}, "N");
  check_dtype({"points", points}, {at::kFloat, at::kDouble});
  check_point_count("points", points.sym_size(0));
  return row_splits ? check_row_splits({"row_splits", *row_splits}, {"points", points}) : 1;
}

void refuse_capture(const Tensor& points, const char* name) {
  TORCH_CHECK(Launcher(points.device()).can_wait(), name,
              " waits for the GPU, so it cannot be captured in a CUDA graph: call it outside");
}

// A number for all clouds, or one for each.
void check_by_cloud(Arg arg, const c10::SymInt& clouds) {
  check_dtype(arg, kIndexTypes);
  if (arg.tensor.dim() > 0) check_shape(arg, {clouds});
}

Tensor by_cloud(const Tensor& numbers, int64_t clouds) {
  return numbers.to(at::kCPU, at::kLong).expand({clouds}).contiguous();
}

struct Farthest {
  Tensor points;
  OptionalTensor count;
  std::optional<double> ratio;
  OptionalTensor row_splits;
  OptionalTensor start;

  auto fields() { return std::tie(points, count, ratio, row_splits, start); }
};

c10::SymInt check_farthest(const Farthest& f) {
  const c10::SymInt clouds = check_clouds(f.points, f.row_splits);
  TORCH_CHECK(f.count.has_value() != f.ratio.has_value(),
              "one of count and ratio must be given, got ", f.count ? "both" : "neither");
  TORCH_CHECK(f.ratio.value_or(0) >= 0, "ratio must be at least 0, got ", f.ratio.value_or(0));
  if (f.count) check_by_cloud({"count", *f.count}, clouds);
  if (f.start) check_by_cloud({"start", *f.start}, clouds);
  return clouds;
}

// All are on the CPU.
Tensor sample_splits(const Farthest& f, const Tensor& splits, const Tensor& starts) {
  const int64_t clouds = starts.numel();
  const Tensor counts = f.count ? by_cloud(*f.count, clouds) : Tensor();
  Tensor out_splits = at::empty({clouds + 1}, splits.options());
  auto* out = out_splits.data_ptr<int64_t>();
  out[0] = 0;
  for (int64_t n = 0; n < clouds; ++n) {
    const int64_t size = row_splits_of(splits, f.points.size(0)).row(n).size();
    // A ratio is rounded, and 0.1 of 30 points must not come to more than 3.
    const double share =
        std::min(f.ratio.value_or(0), 1.0) * static_cast<double>(size) * (1 - 0x1p-50);
    const int64_t count =
        f.count ? counts.const_data_ptr<int64_t>()[n] : std::llround(std::ceil(share));
    TORCH_CHECK(count >= 0, "count must be at least 0, got ", count);
    const int64_t start = starts.const_data_ptr<int64_t>()[n];
    TORCH_CHECK(start >= 0 && (start < size || size == 0),
                "start must be at least 0 and below the size of each cloud, got ", start,
                " for cloud ", n, " of ", size, " points");
    out[n + 1] = out[n] + std::min(count, size);
  }
  return out_splits;
}

Tensor run_farthest(const Tensor& points, const Tensor& splits, const Tensor& out_splits,
                    const Tensor& starts) {
  Tensor index = new_output({out_splits.const_data_ptr<int64_t>()[starts.numel()]},
                            points.options().dtype(at::kLong));
  int64_t bad_point = kNoFault;
  int64_t out_of_range = kNoFault;
  const Tensor positions = neighbors::with_three_axes(points).contiguous();
  Launcher(points.device())([&](const auto& context) {
    farthest_points(
        context,
        {dtype_of(points), positions.const_data_ptr(), starts.numel(),
         splits.const_data_ptr<int64_t>(), out_splits.const_data_ptr<int64_t>(),
         starts.const_data_ptr<int64_t>(), index.data_ptr<int64_t>(), &bad_point, &out_of_range});
  });
  neighbors::refuse_position("points", positions, bad_point);
  if (out_of_range == kNoFault) return index;
  TORCH_CHECK(points.scalar_type() == at::kFloat,
              "the squared distances between points must lie within the range of float64, but "
              "those of cloud ",
              out_of_range, " leave it. Scale the positions");
  return run_farthest(points.to(at::kDouble), splits, out_splits, starts);
}

Tensors farthest_op(const Farthest& f) {
  const int64_t clouds = check_farthest(f).expect_int();
  refuse_capture(f.points, "farthest_point_sample");
  const int64_t size = f.points.size(0);
  const Tensor splits = f.row_splits ? f.row_splits->to(at::kCPU, at::kLong).contiguous()
                                     : at::tensor({int64_t{0}, size}, at::kLong);
  if (f.row_splits) segments::check_splits_data("row_splits", splits, size);
  const Tensor starts = f.start ? by_cloud(*f.start, clouds) : splits.new_zeros({clouds});
  const Tensor out_splits = sample_splits(f, splits, starts);
  const Tensor on_device = out_splits.to(f.points.device());
  return {run_farthest(f.points, splits, out_splits, starts), on_device};
}

// As with the search, only Python can give the results' sizes, and this brings the checks to
// tracing.
template <bool kAutocast>
Tensors public_farthest(const Farthest& given) {
  static const auto op = find_boxed_op("torch_ops::_farthest_points");
  const NoAutocast no_autocast;
  Farthest f = given;
  f.points = (kAutocast ? to_float32(f.points) : f.points).detach();
  check_farthest(f);
  return boxed(op, std::move(f)).run();
}

void check_voxels(const Tensor& points, const Tensor& voxel_size,
                  const OptionalTensor& row_splits) {
  check_clouds(points, row_splits);
  const Arg size{"voxel_size", voxel_size};
  check_dtype(size, {at::kFloat, at::kDouble, at::kInt, at::kLong});
  if (voxel_size.dim() > 1 || voxel_size.sym_numel() != 1) check_shape(size, {points.sym_size(1)});
  if (!is_number(voxel_size)) check_device(size, {"points", points});
}

CellParams cell_params(const Tensor& positions, const Tensor& voxel_size) {
  const Tensor sizes = voxel_size.to(at::kCPU, at::kDouble).contiguous();
  CellParams params{};
  params.dtype = dtype_of(positions), params.positions = positions.const_data_ptr();
  params.points = positions.size(0), params.axes = static_cast<int>(positions.size(1));
  for (int a = 0; a < params.axes; ++a) {
    const double size = params.sizes[a] = sizes.const_data_ptr<double>()[sizes.numel() > 1 ? a : 0];
    TORCH_CHECK(size > 0 && std::isfinite(size), "voxel_size must be positive and finite, got ",
                size);
  }
  return params;
}

// Side by side, so that the host fetches them together.
struct VoxelStatus {
  int64_t voxels;
  int64_t inexact;
};

// The members of all voxels, their row splits, and those of the voxels by cloud. Sorting the
// voxels' coordinates as floats needs no key that an outlier could overflow. They are
// float32, which sorts faster, unless that cannot hold them.
ThreeTensors voxels_op(const Tensor& points, const Tensor& voxel_size,
                       const OptionalTensor& given_splits) {
  check_voxels(points, voxel_size, given_splits);
  refuse_capture(points, "voxel_downsample");
  const int64_t size = points.size(0);
  const OptionalTensor row_splits = contiguous(given_splits);
  if (row_splits) segments::check_splits_data("row_splits", *row_splits, size);
  const Tensor positions = points.contiguous();
  CellParams cells = cell_params(positions, voxel_size);
  const Tensor index = new_output({size}, points.options().dtype(at::kInt));

  VoxelStatus status{};
  for (const DType type : {DType::Float, DType::Double}) {
    // Nothing reads the sort's faults, which come last.
    const Tensor before = new_faults(size + 2 + neighbors::kFaults, points.device());
    auto* sums = before.data_ptr<int64_t>();
    Tensor splits;
    Tensor cloud_splits;
    Launcher(points.device())([&](const auto& context) {
      cells.cells_dtype = type, cells.inexact = sums + size + 1;
      cells.cells = context.allocate(size * 3 * (type == DType::Float ? 4 : 8));
      find_cells(context, cells);
      const auto search = neighbors::plain_search(
          type, {cells.cells, row_splits ? row_splits_of(*row_splits, size) : RowSplits{}, size},
          sums + size + 2);
      const VoxelParams params{size, index.data_ptr<int32_t>(), sums};
      mark_voxels(context, search, params);
      neighbors::sum_counts(context, sums, size);
      cloud_splits = row_splits
                         ? before.index_select(0, *row_splits)
                         : before.as_strided({2}, {size}).clone(at::MemoryFormat::Contiguous);
      status = fetch(context, reinterpret_cast<const VoxelStatus*>(sums + size));
      splits = at::empty({status.voxels + 1}, before.options());
      split_voxels(context, params, splits.data_ptr<int64_t>());
    });
    if (status.inexact == kNoFault) return {index, splits, cloud_splits};
  }
  if (!points[status.inexact].isfinite().all().item<bool>())
    neighbors::refuse_position("points", neighbors::with_three_axes(points), status.inexact);
  TORCH_CHECK(
      false,
      "voxel_size must leave the voxels' coordinates within float64, but is too small for points[",
      status.inexact, "]");
}

template <bool kAutocast>
std::tuple<Tensor, Tensor, Tensor, Tensor> voxel_downsample(const Tensor& given,
                                                            const Tensor& voxel_size,
                                                            const OptionalTensor& row_splits) {
  static const auto op = find_op<decltype(voxels_op)>("torch_ops::_voxels");
  const NoAutocast no_autocast;
  const Tensor points = kAutocast ? to_float32(given) : given;
  check_voxels(points, voxel_size, row_splits);
  const auto [index, splits, cloud_splits] =
      op.call(points.detach(), voxel_size.detach(), row_splits);
  const segments::Edges members = segments::edges_of(index, splits);
  return {members.mean_by_row(members.of_columns(points)), cloud_splits, index, splits};
}

}  // namespace

#define FARTHEST_SCHEMA(name)                                                             \
  name "(Tensor points, Tensor? count=None, float? ratio=None, Tensor? row_splits=None, " \
       "Tensor? start=None) -> (Tensor index, Tensor row_splits)"

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_composite(library, FARTHEST_SCHEMA("farthest_point_sample"),
                   Boxed<Farthest, public_farthest<false>>{});
  impl_autocast(library, "farthest_point_sample", Boxed<Farthest, public_farthest<true>>{});
  define_composite(library,
                   "voxel_downsample(Tensor points, Tensor voxel_size, Tensor? row_splits=None) -> "
                   "(Tensor centroids, Tensor row_splits, Tensor members, Tensor member_splits)",
                   &voxel_downsample<false>);
  impl_autocast(library, "voxel_downsample", &voxel_downsample<true>);

  declare(library, FARTHEST_SCHEMA("_farthest_points"));
  declare(library,
          "_voxels(Tensor points, Tensor voxel_size, Tensor? row_splits) -> (Tensor members, "
          "Tensor member_splits, Tensor row_splits)");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    impl_for(library, "_farthest_points", key, Boxed<Farthest, farthest_op>{});
    impl_for(library, "_voxels", key, &voxels_op);
  }
  for (const char* name : {"_farthest_points", "_voxels"}) impl_autograd(library, name, {});
}

}  // namespace torch_ops::sampling
