// The arithmetic of the conversions, the same on both devices.
//
// A converter has the types From and To, whose elements hold kFrom and kTo values. in(row, group)
// returns a function of a run, which converts kRun values between two arrays.
#pragma once

#include "quantized/kernels.h"

namespace torch_ops::quantized {

// NOLINTBEGIN(bugprone-macro-parentheses,*-implicit-widening-*,*-crtp-constructor-*)

// The loop over a run. Unrolled, GCC would no longer turn it into vectors.
#ifdef __CUDACC__
#define TORCH_OPS_EACH(k, count) _Pragma("unroll") for (int k = 0; k < (count); ++k)
#else
#define TORCH_OPS_EACH(k, count) _Pragma("GCC unroll 1") for (int k = 0; k < (count); ++k)
#endif

template <class From_, class To_, int kFromValues = 1, int kToValues = 1>
struct Between {
  using From = From_;
  using To = To_;
  static constexpr int kFrom = kFromValues, kTo = kToValues;
};

// A true division, never a product with the reciprocal, which rounds some halves the other way.
template <class A>
TORCH_OPS_HD uint8_t rounded_byte(A x, A scale, A zero_point, A low, A high) {
  const A steps = std::rint(x / scale);
  const A value = (is_nan(steps) ? 0 : steps) + zero_point;
  return static_cast<uint8_t>(static_cast<int>(lesser(greater(value, low), high)));
}

template <class T>
struct Rounder : Between<T, uint8_t> {
  using A = Acc<T>;
  Rounding p;
  int64_t groups;

  template <int kRun>
  TORCH_OPS_HD auto in(int64_t row, int64_t group) const {
    const A scale = p.scales.at<A>(row, group), zero_point = p.zero_points.at<A>(row, group);
    const bool is_bad = p.fault != nullptr && (scale == 0 || !std::isfinite(scale));
    if (is_bad) report_fault(p.fault, row * groups + group);
    const A low = is_bad ? (p.low < 0 ? -128 : 0) : p.low, high = is_bad ? low : p.high;
    return [=](const T* __restrict x, uint8_t* __restrict to) {
      TORCH_OPS_EACH(k, kRun)
      to[k] = rounded_byte(widen(x[k]), scale, zero_point, low, high);
    };
  }
};

template <int kRun>
TORCH_OPS_HD void unpack_nibbles(const uint8_t* __restrict from, uint8_t sign,
                                 uint8_t* __restrict to) {
  TORCH_OPS_EACH(k, kRun / 2) {
    const auto both = static_cast<uint16_t>((from[k] | from[k] << 4) & 0x0f0f);
    const auto extended = static_cast<uint16_t>(both | (both & sign * 0x101) * 0x1e);
    memcpy(to + 2 * k, &extended, sizeof(extended));
  }
}

template <class T, int kBits>
struct Dequantizer : Between<uint8_t, T, 8 / kBits> {
  using A = Acc<T>;
  Dequantizing p;
  bool is_signed;

  template <int kRun>
  TORCH_OPS_HD auto in(int64_t row, int64_t group) const {
    const A scale = p.scales.at<A>(row, group), zero_point = p.zero_points.at<A>(row, group);
    return [=, is_signed = is_signed](const uint8_t* __restrict from, T* __restrict to) {
      uint8_t nibbles[kRun];
      if constexpr (kBits == 4) unpack_nibbles<kRun>(from, is_signed ? 8 : 0, nibbles);
      const int sign = is_signed ? 128 : 0;
      TORCH_OPS_EACH(k, kRun)
      to[k] = T((static_cast<A>(((kBits == 4 ? nibbles[k] : from[k]) ^ sign) - sign) - zero_point) *
                scale);
    };
  }
};

// The others are the same in all groups, and have convert<kRun>(from, to).
template <class Self>
struct Uniform {
  template <int kRun>
  TORCH_OPS_HD auto in(int64_t /*row*/, int64_t /*group*/) const {
    return [self = static_cast<const Self&>(*this)](const auto* from, auto* to) {
      self.template convert<kRun>(from, to);
    };
  }
};

template <class From, class To>
struct Saturator : Between<From, To>, Uniform<Saturator<From, To>> {
  template <int kRun>
  TORCH_OPS_HD void convert(const From* __restrict from, To* __restrict to) const {
    using A = std::common_type_t<Acc<From>, To>;
    constexpr To kLow = std::numeric_limits<To>::min(), kHigh = std::numeric_limits<To>::max();
    TORCH_OPS_EACH(k, kRun) {
      const A x = greater<A>(is_nan(widen(from[k])) ? 0 : widen(from[k]), kLow);
      if constexpr (sizeof(To) < 4 || std::is_integral_v<From>) {
        to[k] = static_cast<To>(lesser<A>(x, kHigh));
      } else {
        // As a float, the high end may be the number past it.
        const bool is_high = x >= static_cast<A>(kHigh);
        to[k] = static_cast<To>(is_high ? 0 : x) | (is_high ? kHigh : 0);
      }
    }
  }
};

// Eight flags are the bytes of a word. A product gathers their bits, or spreads them.
template <class T>
struct BitPacker : Between<T, uint8_t, 1, 8>, Uniform<BitPacker<T>> {
  bool is_little;

  template <int kRun>
  TORCH_OPS_HD void convert(const T* __restrict from, uint8_t* __restrict to) const {
    Pack<uint8_t, kRun> flags;
    TORCH_OPS_EACH(k, kRun) {
      if constexpr (kIsHalf<T>) {
        constexpr uint16_t kInfinity = std::is_same_v<T, Half> ? 0x7c00 : 0x7f80;
        flags.at[k] = static_cast<uint16_t>(from[k].bits - 1) < kInfinity;
      } else {
        flags.at[k] = from[k] > 0;
      }
    }
    const auto words = bit_cast<Pack<uint64_t, kRun / 8>>(flags);
    for (int k = 0; k < kRun / 8; ++k)
      to[k] = words.at[k] * (is_little ? 0x0102040810204080 : 0x8040201008040201) >> 56;
  }
};

struct BitUnpacker : Between<uint8_t, uint8_t, 8>, Uniform<BitUnpacker> {
  bool is_little;

  template <int kRun>
  TORCH_OPS_HD void convert(const uint8_t* __restrict from, uint8_t* __restrict to) const {
    constexpr uint64_t kOnes = 0x0101010101010101;
    const uint64_t places = is_little ? 0x8040201008040201 : 0x0102040810204080;
    for (int k = 0; k < kRun / 8; ++k) {
      const uint64_t flags = ((from[k] * kOnes & places) + 127 * kOnes) >> 7 & kOnes;
      memcpy(to + 8 * k, &flags, sizeof(flags));
    }
  }
};

template <class T>
struct NibblePacker : Between<T, uint8_t, 1, 2>, Uniform<NibblePacker<T>> {
  bool is_signed;
  int64_t* fault;

  template <int kRun>
  TORCH_OPS_HD void convert(const T* __restrict from, uint8_t* __restrict to) const {
    const T sign = is_signed ? 8 : 0;
    const uint8_t least = is_signed ? 128 : 0;
    T all = 0;
    TORCH_OPS_EACH(k, kRun / 2) {
      const T low = from[2 * k], high = from[2 * k + 1], both = (low + sign) | (high + sign);
      to[k] = both > 15 ? least : static_cast<uint8_t>((low & 15) | high << 4);
      all |= both;
    }
    if (all > 15 && fault != nullptr) report_fault(fault, 0);
  }
};

struct NibbleUnpacker : Between<uint8_t, uint8_t, 2>, Uniform<NibbleUnpacker> {
  bool is_signed;

  template <int kRun>
  TORCH_OPS_HD void convert(const uint8_t* from, uint8_t* to) const {
    unpack_nibbles<kRun>(from, is_signed ? 8 : 0, to);
  }
};

// NOLINTEND(bugprone-macro-parentheses,*-implicit-widening-*,*-crtp-constructor-*)
#undef TORCH_OPS_EACH

// Calls body(converter).
template <class Body>
void with_converter(const Matrices& m, const Conversion& conversion, const Body& body) {
  const bool is_signed = m.from_type == DType::Int8;
  if (const auto* rounding = std::get_if<Rounding>(&conversion)) {
    dispatch_floats(m.from_type, [&]<class T>(T) {
      body(Rounder<T>{{}, *rounding, ceil_div(m.length, m.group)});
    });
  } else if (const auto* p = std::get_if<Dequantizing>(&conversion)) {
    dispatch_floats(m.to_type, [&]<class T>(T) {
      p->bits == 4 ? body(Dequantizer<T, 4>{{}, *p, is_signed})
                   : body(Dequantizer<T, 8>{{}, *p, is_signed});
    });
  } else if (std::holds_alternative<Saturating>(conversion)) {
    dispatch<Half, BFloat16, float, double, int32_t, int64_t>(m.from_type, [&]<class From>(From) {
      dispatch<int8_t, uint8_t, int16_t, uint16_t, int32_t, int64_t>(
          m.to_type, [&]<class To>(To) { body(Saturator<From, To>{}); });
    });
  } else if (const auto& [bits, unpacks, is_little, fault] = std::get<Packing>(conversion);
             unpacks) {
    bits == 4 ? body(NibbleUnpacker{{}, {}, is_signed}) : body(BitUnpacker{{}, {}, is_little});
  } else if (bits == 4) {
    dispatch<uint8_t, uint32_t, uint64_t>(
        is_signed ? DType::UInt8 : m.from_type, [&, own = fault]<class T>(T) {
          body(NibblePacker<T>{{}, {}, m.to_type == DType::Int8, own});
        });
  } else {
    dispatch<Half, BFloat16, float, double, int8_t, uint8_t>(
        m.from_type, [&, own = is_little]<class T>(T) { body(BitPacker<T>{{}, {}, own}); });
  }
}

// How far some floats reach above and below zero, from their bits. As signed integers the positive
// ones are the greatest, as unsigned ones the negative, and each kind of NaN is beyond its
// infinity.
template <class T>
struct Reach {
  using A = Acc<T>;
  using Signed = std::make_signed_t<Bits<T>>;
  static constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);
  Signed up = 0;
  Bits<T> down = kSign;

  TORCH_OPS_HD void add(Bits<T> bits) {
    up = greater(up, static_cast<Signed>(bits)), down = greater(down, bits);
  }

  TORCH_OPS_HD void store(const ScaleDerivation& p, int64_t at) const {
    const auto below = static_cast<Signed>(down ^ kSign);
    const auto step = [&](Signed bits) {
      return static_cast<double>(widen(bit_cast<T>(bits))) / p.high;
    };
    const bool is_symmetric = p.x.to_type == DType::Int8;
    const A scale =
        greater(static_cast<A>(is_symmetric ? step(greater(up, below)) : step(up) + step(below)),
                std::numeric_limits<A>::min());
    static_cast<A*>(p.scales)[at] = scale;
    static_cast<uint8_t*>(p.x.to)[at] =
        is_symmetric ? 0 : rounded_byte<A>(widen(bit_cast<T>(below)), scale, 0, 0, 255);
  }
};

}  // namespace torch_ops::quantized
