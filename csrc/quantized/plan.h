// Which kernel multiplies: shapes and chip in, kernel and tile out.
#pragma once

#include "common/choice.h"
#include "common/scalar.h"

namespace torch_ops::quantized {

enum class Kernel {
  Cpu,
  Library,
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
  bool is_wide;           // in float64
  bool fits_the_library;  // whether torch's _int_mm gives the sums
  bool is_raw;            // whether those are the result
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

// For a layer that does not round its input.
enum class LayerKernel { Widening, Library };

// A block of the GPU's kernel takes so many rows of the weight, and a multiple of so many columns.
constexpr int kLayerOutputs = 128;
constexpr int kLayerColumns = 256;

// The most rows of x in a block.
TORCH_OPS_HD constexpr int widest_block(bool is_float32, bool has_wgmma) {
  return is_float32 ? (has_wgmma ? 64 : 32) : has_wgmma ? 256 : 64;
}

struct LayerShape {
  DType dtype;
  int64_t rows, outputs, length;
  int64_t bits;
  int64_t group;  // 0 for one in each row
  bool allows_tf32;
};

struct LayerPlan {
  Choice<LayerKernel> choice;
  int width = 0;      // the rows of x in a block
  int64_t slice = 0;  // the columns of a block; for the library, the rows of the weight at a time
  bool is_in_16_bits = false;  // the library's product

  std::string describe() const {
    return std::string("quantized: kernel=") + choice.name + " width=" + std::to_string(width) +
           " slice=" + std::to_string(slice);
  }
};

LayerPlan plan_layer(const LayerShape&, const Chip&, const Overrides&);

}  // namespace torch_ops::quantized
