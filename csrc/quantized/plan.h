// Which kernel multiplies: shapes and chip in, kernel and tile out.
#pragma once

#include "common/choice.h"

namespace torch_ops::quantized {

enum class Kernel {
  Cpu,
  WgmmaGrouped,
  WgmmaSmall,
  WgmmaLarge,
  MmaGeneral,
  MmaLarge,
  MmaMedium,
  MmaFew
};

struct ProductShape {
  int64_t a_rows, b_rows, length;
  bool has_nibbles;  // in b
  bool has_groups;
  bool has_zero_points;
  bool is_wide;  // in float64
};

struct Plan {
  Choice<Kernel> choice;
  bool keeps_nibbles = false;  // whether b is widened only in registers

  bool is_wgmma() const {
    return choice.kernel == Kernel::WgmmaGrouped || choice.kernel == Kernel::WgmmaSmall ||
           choice.kernel == Kernel::WgmmaLarge;
  }
  std::string describe() const {
    return std::string("quantized: kernel=") + choice.name + (keeps_nibbles ? " nibbles" : "");
  }
};

Plan plan_product(const ProductShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::quantized
