#include "common/checks.h"

#include <c10/core/ScalarType.h>

#include <algorithm>

namespace torch_ops {
namespace {

template <class Items, class Spell>
std::string join(const Items& items, const char* separator, const Spell& spell) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + spell(item);
  return text;
}

std::string python_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

// True unless the condition is known to be false. One that involves a data-dependent size becomes a
// run-time assertion of the traced graph.
bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

}  // namespace

void check_type(const char* name, at::ScalarType type, c10::ArrayRef<at::ScalarType> allowed) {
  TORCH_CHECK(std::find(allowed.begin(), allowed.end(), type) != allowed.end(), name, " must be ",
              join(allowed, " or ", python_name), ", got ", python_name(type));
}

void check_dtype(Arg arg, c10::ArrayRef<at::ScalarType> allowed) {
  TORCH_CHECK(arg.tensor.layout() == at::kStrided, arg.name, " must be a dense tensor, got layout ",
              arg.tensor.layout());
  const at::ScalarType type = arg.tensor.scalar_type();
  TORCH_CHECK(std::find(allowed.begin(), allowed.end(), type) != allowed.end(), arg.name,
              " must have dtype ", join(allowed, " or ", python_name), ", got ", python_name(type));
}

void check_device(Arg arg, Arg like) {
  TORCH_CHECK(arg.tensor.device() == like.tensor.device(), arg.name, " must be on the device of ",
              like.name, ", ", like.tensor.device(), ", got ", arg.tensor.device());
}

void check_shape(Arg arg, std::initializer_list<Axis> shape) {
  const c10::SymIntArrayRef sizes = arg.tensor.sym_sizes();
  const auto fits = [](const Axis& axis, const c10::SymInt& size) {
    return axis.name != nullptr || holds(size.sym_eq(axis.size));
  };
  const auto spell = [](const Axis& axis) {
    return axis.name != nullptr ? std::string(axis.name) : c10::str(axis.size);
  };
  TORCH_CHECK(
      sizes.size() == shape.size() && std::equal(shape.begin(), shape.end(), sizes.begin(), fits),
      arg.name, " must have shape [", join(shape, ", ", spell), "], got invalid shape ", sizes);
}

void check_point_count(const char* name, const c10::SymInt& count) {
  // A symbolic size is checked when the kernel runs; a guard here would bound exported programs.
  const int64_t known = count.maybe_as_int().value_or(0);
  TORCH_CHECK(0 <= known && known <= kMaxPoints, name, " must number from 0 to ", kMaxPoints,
              ", got ", known);
}

void check_index(Arg arg, Arg like) {
  check_shape(arg, {"n"});
  check_dtype(arg, kIndexTypes);
  check_device(arg, like);
}

c10::SymInt check_row_splits(Arg arg, Arg like) {
  check_index(arg, like);
  c10::SymInt rows = arg.tensor.sym_size(0) - 1;
  TORCH_CHECK(holds(rows.sym_ge(0)), arg.name, " must hold at least the leading 0, got no element");
  check_point_count(arg.name, rows);
  return rows;
}

at::Tensor saturated_long(const at::Tensor& integers) {
  at::Tensor wide = integers.to(at::kLong);
  if (integers.scalar_type() != at::kUInt64) return wide;
  return wide.masked_fill(wide.lt(0), std::numeric_limits<int64_t>::max());
}

at::Tensor as_index(const at::Tensor& index) {
  const at::ScalarType type = index.scalar_type();
  return type != at::kInt && c10::isIntegralType(type, false) ? saturated_long(index) : index;
}

int check_choice(const char* name, std::string_view value,
                 c10::ArrayRef<std::string_view> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), value);
  const auto quote = [](std::string_view text) { return c10::str('"', text, '"'); };
  TORCH_CHECK(found != choices.end(), name, " must be one of ", join(choices, ", ", quote),
              ", got ", quote(value));
  return static_cast<int>(found - choices.begin());
}

}  // namespace torch_ops
