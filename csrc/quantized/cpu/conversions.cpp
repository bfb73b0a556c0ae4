// A thread takes pieces of groups, and converts them in runs that the compiler turns into vectors.
#include "common/cpu/parallel.h"
#include "quantized/converters.h"

namespace torch_ops::quantized {
namespace {

constexpr int kRun = 32;
constexpr int64_t kPiece = 1 << 15;

// Calls body(row, group, first value, values) for each piece of at most `size` values.
template <class Body>
void for_each_piece(const Matrices& matrices, int64_t size, const Body& body) {
  const int64_t groups = ceil_div(matrices.length, matrices.group),
                pieces = ceil_div(matrices.group, size);
  parallel_for(matrices.rows * groups * pieces, ceil_div(kPiece, lesser(matrices.group, size)),
               [&](int64_t begin, int64_t end) {
                 const Matrices m = matrices;  // no store can alias a local copy
                 const Body own = body;
                 int64_t row = begin / pieces / groups, group = begin / pieces % groups,
                         piece = begin % pieces;
                 for (int64_t n = begin; n < end; ++n) {
                   const int64_t first = group * m.group + piece * size;
                   own(row, group, first,
                       lesser(lesser((group + 1) * m.group, m.length) - first, size));
                   if (++piece == pieces) piece = 0, ++group;
                   if (group == groups) group = 0, ++row;
                 }
               });
}

}  // namespace

void convert(const CpuContext& /*context*/, const Matrices& m, const Conversion& conversion) {
  with_converter(m, conversion, [&]<class C>(const C& converter) {
    for_each_piece(m, kPiece, [=](int64_t row, int64_t group, int64_t first, int64_t count) {
      const auto run = converter.template in<kRun>(row, group);
      const auto* from =
          static_cast<const typename C::From*>(m.from) + row * m.stride + first / C::kFrom;
      auto* to =
          static_cast<typename C::To*>(m.to) + row * ceil_div(m.length, C::kTo) + first / C::kTo;
      typename C::From last[kRun / C::kFrom];
      typename C::To results[kRun / C::kTo];
      for (; count > 0; count -= kRun, from += std::size(last), to += std::size(results)) {
        if (count >= kRun) {
          run(from, to);
          continue;
        }
        memset(last, 0, sizeof(last));
        memcpy(last, from, ceil_div(count, C::kFrom) * sizeof(*from));
        run(last, results);
        memcpy(to, results, ceil_div(count, C::kTo) * sizeof(*to));
      }
    });
  });
}

void derive_scales(const CpuContext& /*context*/, const ScaleDerivation& p) {
  dispatch_floats(p.x.from_type, [&]<class T>(T) {
    for_each_piece(p.x, p.x.group,
                   [p, groups = ceil_div(p.x.length, p.x.group)](int64_t row, int64_t group,
                                                                 int64_t first, int64_t count) {
                     const auto* x = static_cast<const char*>(p.x.from) +
                                     (row * p.x.stride + first) * sizeof(T);
                     Reach<T> reach;
                     for (int64_t k = 0; k < count; ++k) {
                       Bits<T> bits;
                       memcpy(&bits, x + k * sizeof(T), sizeof(T));
                       reach.add(bits);
                     }
                     reach.store(p, row * groups + group);
                   });
  });
}

}  // namespace torch_ops::quantized
