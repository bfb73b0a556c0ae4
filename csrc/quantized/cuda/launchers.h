// The CUDA kernels among which a Plan chooses.
#pragma once

#include "common/cuda/mma.cuh"
#include "quantized/kernels.h"

namespace torch_ops::quantized {

// The elements that a warp takes at a step of 4-bit rows. Groups are padded to whole steps.
constexpr int kNibbleStep = 128;

// sum = factor raw + the dot product of by_row[m] and by_column[n]. That takes zero points out of a
// raw sum, and turns pairs of ones into differing bits.
struct Correction {
  int32_t factor = 1;
  const Pack<int32_t, 2>* by_row = nullptr;
  const Pack<int32_t, 2>* by_column = nullptr;
};

// Rows are aligned, with zeros up to their `bytes`. a does not have 4 bits.
struct AlignedProducts : InnerProducts {
  int64_t a_bytes;
  int64_t b_bytes;
  Correction correction;

  MmaKind kind() const {
    if (a.bits == 1) return MmaKind::Bits;
    return static_cast<MmaKind>((a.is_signed ? 0 : 2) + (b.is_signed || b.bits == 4 ? 0 : 1));
  }
};

// Rows of whole, aligned 16-byte vectors, with nothing but zeros past `length` elements: a copy
// unless they are such already. Nibbles become bytes if `bits` is 8, and each `group` of elements
// is padded to whole steps. Returns the bytes in a row.
int64_t align_rows(const CudaContext&, PackedRows& rows, int64_t length, int bits,
                   int64_t group = 0);

// The Hopper kernel does not take nibbles, nor groups with zero points or float64 scales.
void wgmma_products(const CudaContext&, const AlignedProducts&, Kernel);
void mma_products(const CudaContext&, const AlignedProducts&, Kernel);

// Calls body(std::integral_constant<MmaKind, kind>{}).
template <int kFirst = 0, class Body>
void dispatch_kind(MmaKind kind, const Body& body) {
  constexpr auto kKind = static_cast<MmaKind>(kFirst);
  if (kind == kKind) return body(std::integral_constant<MmaKind, kKind>{});
  if constexpr (kKind != MmaKind::Bits) dispatch_kind<kFirst + 1>(kind, body);
}

}  // namespace torch_ops::quantized
