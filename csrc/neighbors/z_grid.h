// Integer coordinates for the points of a box, whose interleaved bits rank them as ZOrder does.
#pragma once

#include <algorithm>

#include "neighbors/tree.h"

namespace torch_ops::neighbors {

// Reads each coordinate as a fixed-point number, from the highest place in which the box's corners
// differ. Points of one cell still need ZOrder.
template <class T>
class ZGrid {
 public:
  ZGrid() = default;

  // `bits`, of each axis, is from 1 to 31.
  TORCH_OPS_HD ZGrid(const Box<T>& box, int bits) : mask_((1U << bits) - 1) {
    int top = 0;
    T largest = 0;
    for (int a = 0; a < 3; ++a) {
      top = greater(top, ZOrder<T>::place(box.low[a], box.high[a]));
      if (box.low[a] != box.high[a]) largest = greater(largest, greater(-box.low[a], box.high[a]));
      flip_[a] = box.low[a] < 0 && box.high[a] >= 0 ? 1U << (bits - 1) : 0;
    }
    // A sign counts as one more bit, above all the others.
    if (top == ZOrder<T>::kSignPlace) top = exponent_of(largest) + kMantissa + 1;
    lowest_place_ = top - bits + 1;
  }

  // Whether no two whole numbers share a cell.
  bool parts_integers() const { return lowest_place_ <= ZOrder<T>::place(0, 1); }

  // The bits of a negative number are inverted, so that they rise with it.
  TORCH_OPS_HD uint32_t cell(const Point<T>& point, int axis) const {
    const T x = point.at[axis];
    const int exponent = exponent_of(x);
    const uint64_t mantissa =
        bit_cast<Bits<T>>(std::fabs(x)) - (static_cast<uint64_t>(exponent - 1) << kMantissa);
    const int shift = lowest_place_ - exponent;
    const uint64_t bits = mantissa >> std::clamp(shift, 0, 63) << std::clamp(-shift, 0, 63);
    return ((static_cast<uint32_t>(bits) ^ (x < 0 ? ~0U : 0U)) & mask_) ^ flip_[axis];
  }

 private:
  static constexpr int kMantissa = ZOrder<T>::kMantissa;

  // Subnormals have the scale of the least normal numbers.
  TORCH_OPS_HD static int exponent_of(T x) {
    return greater(static_cast<int>(bit_cast<Bits<T>>(std::fabs(x)) >> kMantissa), 1);
  }

  int lowest_place_;
  uint32_t mask_;
  uint32_t flip_[3];
};

}  // namespace torch_ops::neighbors
