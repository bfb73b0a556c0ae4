// Brings the operands into the form that the tensor cores read, and launches the plan's kernel.
#include "common/cuda/warp.cuh"

#include "quantized/cuda/words.cuh"

namespace torch_ops::quantized {
namespace {

// A warp sums one aligned row, and writes its part of the Correction. With the sums s and the zero
// points z of both: sum (a - za)(b - zb) = raw - za (sb - length zb) - sa zb, and the bits that
// differ are sa + sb - 2 raw.
__global__ void correction_kernel(PackedRows x, int64_t bytes, bool is_a, int length, bool dot,
                                  Pack<int32_t, 2>* out) {
  const int64_t row = global_thread_id() / kWarp;
  if (row >= x.rows) return;
  int sum = 0;
#pragma unroll 4
  for (int64_t i = lane_id(); i < bytes / 16; i += kWarp) {
    const auto words = reinterpret_cast<const Pack<uint32_t, 4>*>(x.data + row * x.stride)[i];
    for (const uint32_t word : words.at) {
      sum += x.bits == 1   ? __popc(word)
             : x.is_signed ? __dp4a(static_cast<int>(word), 0x01010101, 0)
                           : static_cast<int>(__dp4a(word, 0x01010101U, 0U));
    }
  }
  sum = cg::reduce(this_warp(), sum, cg::plus<int>());
  if (lane_id() > 0) return;
  if (x.bits == 1) {
    if (dot) sum = (is_a ? length : 0) - 2 * sum;
    out[row] = {is_a ? 1 : sum, is_a ? sum : 1};
  } else {
    const int zero = x.zero_point(row, 0);
    out[row] = {is_a ? -zero : sum - length * zero, is_a ? sum : -zero};
  }
}

Correction find_correction(const CudaContext& context, const AlignedProducts& p) {
  const auto terms = [&](const PackedRows& x, const PackedRows& other, int64_t bytes, bool is_a) {
    auto* out = context.scratch<Pack<int32_t, 2>>(x.rows);
    const bool needs_sums = x.bits == 1 || other.zero_points.data != nullptr;
    launch(context, correction_kernel, {ceil_div(x.rows, 4), 4 * kWarp}, x, needs_sums ? bytes : 0,
           is_a, p.length, p.dot, out);
    return out;
  };
  return {p.a.bits > 1 ? 1
          : p.dot      ? 4
                       : -2,
          terms(p.a, p.b, p.a_bytes, true), terms(p.b, p.a, p.b_bytes, false)};
}

// 16 aligned bytes of nibbles, as 32 bytes.
struct WidenNibbles {
  PackedRows from;
  int64_t vectors;  // in a row
  Pack<uint32_t, 8>* out;

  __device__ void operator()(int64_t n) const {
    const int64_t row = n / vectors;
    const Words packed =
        reinterpret_cast<const Words*>(from.data + row * from.stride)[n - row * vectors];
    const Words low = widened(packed, 0, from.is_signed);
    const Words high = widened(packed, 1, from.is_signed);
    Pack<uint32_t, 8> bytes;
#pragma unroll
    for (int w = 0; w < 8; ++w)
      bytes.at[w] = __byte_perm(low.at[w / 2], high.at[w / 2], w % 2 == 0 ? 0x5140 : 0x7362);
    out[n] = bytes;
  }
};

// One word of any aligned copy.
struct CopyWord {
  PackedRows from;
  int64_t length;
  int bits;
  int64_t group, padded_group;  // 0 if the elements stay in their places
  int64_t words;                // in a row
  uint32_t* out;

  __device__ void operator()(int64_t n) const {
    const int64_t row = n / words;
    const int64_t first = (n - row * words) * 32 / bits;
    uint32_t word = 0;
    if (bits == 1) {
      for (int i = 0; i < 4 && first + 8 * i < length; ++i) {
        const auto rubbish = static_cast<int>(greater<int64_t>(0, first + 8 * i + 8 - length));
        word |= static_cast<uint32_t>(from.data[row * from.stride + first / 8 + i]) >>
                rubbish << (rubbish + 8 * i);
      }
    } else {
      const int64_t begin = group > 0 ? first / padded_group * group + first % padded_group : first;
      const int64_t end = group > 0 ? lesser(length, (first / padded_group + 1) * group) : length;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i * bits < 32 && begin + i < end)
          word |= (from.value(row, begin + i) & ((1U << bits) - 1)) << (i * bits);
      }
    }
    out[n] = word;
  }
};

}  // namespace

int64_t align_rows(const CudaContext& context, PackedRows& x, int64_t length, int bits,
                   int64_t group) {
  const int64_t padded_group = ceil_div(group, kNibbleStep) * kNibbleStep;
  const bool regroups = padded_group != group;
  const int64_t elements = regroups ? ceil_div(length, group) * padded_group : length;
  const int64_t bytes = greater<int64_t>(1, ceil_div(elements * bits, 128)) * 16;
  const bool has_pitch = x.rows == 1 || (x.stride % 16 == 0 && 8 * x.stride >= length * x.bits);
  const bool is_whole = !regroups && length > 0 && length * x.bits % 128 == 0 && has_pitch &&
                        is_aligned<uint4>(x.data);
  if (is_whole && bits == x.bits) {
    if (x.rows == 1) x.stride = bytes;
    return bytes;
  }
  auto* copy = context.scratch<uint32_t>(x.rows * bytes / 4);
  if (is_whole) {
    for_each(context, x.rows * bytes / 32,
             WidenNibbles{x, bytes / 32, reinterpret_cast<Pack<uint32_t, 8>*>(copy)});
  } else {
    for_each(context, x.rows * bytes / 4,
             CopyWord{x, length, bits, regroups ? group : 0, padded_group, bytes / 4, copy});
  }
  x.data = reinterpret_cast<const uint8_t*>(copy), x.stride = bytes, x.bits = bits;
  return bytes;
}

void inner_products(const CudaContext& context, const InnerProducts& products, const Plan& plan) {
  AlignedProducts p{products, 0, 0, {}};
  const bool has_zero_points = p.a.zero_points.data != nullptr || p.b.zero_points.data != nullptr;
  p.a_bytes = align_rows(context, p.a, p.length, p.a.bits == 1 ? 1 : 8, p.group);
  p.b_bytes = align_rows(context, p.b, p.length,
                         p.b.bits == 1        ? 1
                         : plan.keeps_nibbles ? 4
                                              : 8,
                         p.group);
  if (p.group == 0 && (has_zero_points || p.a.bits == 1))
    p.correction = find_correction(context, p);
  (plan.is_wgmma() ? wgmma_products : mma_products)(context, p, plan.choice.kernel);
}

}  // namespace torch_ops::quantized
