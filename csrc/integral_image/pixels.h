// The types that a table is computed in, on either device.
#pragma once

#include "integral_image/kernels.h"

namespace torch_ops::integral_image {

// Long sums of a table's entries. Integer tables are unsigned here, so that they wrap.
template <class Entry>
using Sum = std::conditional_t<std::is_integral_v<Entry>, Entry, double>;

template <class To, class Pixel>
TORCH_OPS_HD To pixel_value(Pixel pixel, bool squared) {
  using Wide = std::conditional_t<std::is_same_v<Pixel, double>, double, To>;
  const auto value = static_cast<Wide>(widen(pixel));  // NOLINT(bugprone-signed-char-misuse)
  return static_cast<To>(squared ? value * value : value);
}

// Calls body(Pixel{}, Entry{}). The operator converts the image for the rarer pairs of types.
template <class Body>
void dispatch_table(const TableParams& p, const Body& body) {
  dispatch<int32_t, int64_t, float, double>(p.table.dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      const auto with = [&](auto pixel) { body(pixel, std::make_unsigned_t<T>{}); };
      if (p.image.dtype == p.table.dtype) return with(T{});
      dispatch<uint8_t, int8_t, uint16_t, int16_t, int32_t>(p.image.dtype, with);
    } else {
      dispatch<uint8_t, Half, BFloat16, float, double>(p.image.dtype,
                                                       [&](auto pixel) { body(pixel, T{}); });
    }
  });
}

}  // namespace torch_ops::integral_image
