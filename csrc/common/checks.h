// Checks of arguments that need no data, so CPU, CUDA and Meta kernels share them. Each message
// names the argument, what it should be and what it was.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <string>
#include <string_view>

namespace torch_ops {

inline constexpr std::array kFloatTypes = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
inline constexpr std::array kIndexTypes = {at::kInt, at::kLong};

inline constexpr std::array kIntegerTypes = {at::kChar, at::kByte,   at::kShort, at::kUInt16,
                                             at::kInt,  at::kUInt32, at::kLong,  at::kUInt64};

// Points and rows are numbered in int32, with the largest value spare.
constexpr int64_t kMaxPoints = 2147483646;

// An argument and its name.
struct Arg {
  const char* name;
  const at::Tensor& tensor;
};

// One axis of an expected shape: a size, or a name that stands for any size.
struct Axis {
  Axis(const char* name) : name(name) {}
  Axis(c10::SymInt size) : size(std::move(size)) {}
  Axis(int size) : size(size) {}

  const char* name = nullptr;
  c10::SymInt size;
};

void check_type(const char* name, at::ScalarType type, c10::ArrayRef<at::ScalarType> allowed);
void check_dtype(Arg arg, c10::ArrayRef<at::ScalarType> allowed);
void check_device(Arg arg, Arg like);
void check_shape(Arg arg, std::initializer_list<Axis> shape);

// The number of points, or of rows, is at most kMaxPoints.
void check_point_count(const char* name, const c10::SymInt& count);

// A 1-d int32 or int64 tensor on the device of `like`.
void check_index(Arg arg, Arg like);

// The same, with at least one element. Returns the number of rows.
c10::SymInt check_row_splits(Arg arg, Arg like);

// Integers of any type as int64, on which torch has all its operators. The upper half of uint64
// becomes the largest int64, which is as far out of range wherever these are indices or are
// clamped.
at::Tensor saturated_long(const at::Tensor& integers);

// An index of another integer type than int32 or int64, as int64. Anything else is left alone.
at::Tensor as_index(const at::Tensor& index);

// The position of `value` among `choices`.
int check_choice(const char* name, std::string_view value, c10::ArrayRef<std::string_view> choices);

}  // namespace torch_ops
