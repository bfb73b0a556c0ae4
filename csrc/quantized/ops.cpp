// The products of matrices, and the nearest codes.
#include "quantized/ops.h"

#include <ATen/Context.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "common/checks.h"
#include "common/cpu/parallel.h"
#include "common/registration.h"
#include "quantized/output.h"

namespace torch_ops::quantized {
namespace {

// Codes' distances, and twice those, fit in int32 with room to spare.
constexpr int64_t kLongestCode = 1 << 25;

void check_product(const QuantizedProduct& p) {
  check_packed({"a", p.a}, p.a_bits, p.length, {"a", p.a});
  check_packed({"b", p.b}, p.b_bits, p.length, {"a", p.a});
  TORCH_CHECK(p.a_bits == p.b_bits || (p.a_bits == 8 && p.b_bits == 4),
              "a_bits must be bits, or 8 beside 4, got ", p.a_bits, " beside ", p.b_bits);
  TORCH_CHECK(p.b_bits == 1 ? !p.a_zero_point && !p.b_zero_point : !p.dot,
              "dot is only for bits=1 and zero points only for the others, got bits=", p.b_bits);
  check_type("out_dtype", p.out_dtype,
             {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kHalf, at::kBFloat16,
              at::kFloat, at::kDouble});
  const bool grouped = p.group > 0;
  TORCH_CHECK(!grouped || (p.b_bits == 4 && p.b_scale && !p.c),
              "groups must have bits=4, a b_scale and no c, got bits=", p.b_bits);
  const c10::SymInt group = fitted_group(p.group, p.length);
  const c10::SymInt groups = grouped ? (p.length + group - 1) / group : 1;
  const c10::SymInt m = p.a.sym_size(0);
  const c10::SymInt n = p.b.sym_size(0);
  check_per_row("a_scale", p.a_scale, kFloatTypes, m, 1, {"a", p.a});
  check_per_row("b_scale", p.b_scale, kFloatTypes, n, groups, {"a", p.a});
  check_per_row("bias", p.bias, kFloatTypes, n, 1, {"a", p.a});
  check_per_row("a_zero_point", p.a_zero_point, kIntegerTypes, m, 1, {"a", p.a});
  check_per_row("b_zero_point", p.b_zero_point, kIntegerTypes, n, groups, {"a", p.a});
  if (p.c) {
    check_dtype({"c", *p.c}, kIndexTypes);
    check_device({"c", *p.c}, {"a", p.a});
    check_shape({"c", *p.c}, {m, n});
  }
}

// Whether float32 could overflow or underflow between one scale and the other.
bool is_extreme_number(const OptionalTensor& scale) {
  const double size = scale && is_number(*scale) ? std::abs(scale->item<double>()) : 1;
  return size != 0 && (size < 0x1p-100 || size > 0x1p80);
}

// The kernels take zero points in their operand's type. One that does not fit raises, or where the
// host cannot wait, is noted in `is_bad`.
OptionalTensor narrowed(const char* name, const OptionalTensor& zero_point, at::ScalarType type,
                        Tensor& is_bad) {
  if (!zero_point || zero_point->scalar_type() == type) return zero_point;
  const Tensor wide = saturated_long(*zero_point);
  Tensor narrow = wide.to(type);
  const Tensor differs = wide.ne(narrow);
  if (Launcher(wide.device()).can_wait()) {
    TORCH_CHECK(!differs.any().item<bool>(), name, " must be from ",
                type == at::kByte ? "0 to 255" : "-128 to 127", " beside these values, got ",
                wide.masked_select(differs)[0].item<int64_t>());
  } else {
    is_bad = is_bad.defined() ? is_bad.logical_or(differs.any()) : differs.any();
  }
  return narrow;
}

// On the CPU, _int_mm is a plain loop without oneDNN or VNNI, and saturates if oneDNN is told to
// use older instructions.
bool cpu_library_is_exact() {
  if (vector_bytes() < 64 || !at::hasMKLDNN() || !at::globalContext().userEnabledMkldnn())
    return false;
  static const bool is_exact = [] {
    const Tensor high = at::full({64, 64}, 127, at::kChar);
    return at::_int_mm(high, high.t()).eq(64 * 127 * 127).all().item<bool>();
  }();
  return is_exact;
}

bool fits_the_library(const QuantizedProduct& p) {
  const auto is_plain = [](const Tensor& x) {
    return x.scalar_type() == at::kChar && x.is_contiguous() && x.stride(0) == x.size(1) &&
           x.stride(1) == 1 && x.numel() < 1 << 30 &&
           is_aligned<Pack<char, 16>>(x.const_data_ptr());
  };
  return p.b_bits == 8 && !p.c && !p.a_zero_point && !p.b_zero_point && p.length > 1 &&
         p.length <= kLongestSum && p.a.size(0) * p.b.size(0) < 1 << 30 && is_plain(p.a) &&
         is_plain(p.b) && (p.a.is_cuda() || cpu_library_is_exact());
}

void run_product(const QuantizedProduct& p, const Tensor& out) {
  const bool wide = p.out_dtype == at::kDouble || is_wide(p.a_scale) || is_wide(p.b_scale) ||
                    is_wide(p.bias) || is_extreme_number(p.a_scale) || is_extreme_number(p.b_scale);
  std::vector<Tensor> owned;
  const auto per_row = [&](const OptionalTensor& x) -> PerRow {
    if (!x) return {};
    const auto options = out.options().dtype(!x->is_floating_point() ? x->scalar_type()
                                             : wide                  ? at::kDouble
                                                                     : at::kFloat);
    return per_row_view(
        owned.emplace_back(is_number(*x) ? at::full({1, 1}, x->item(), options) : x->to(options)));
  };
  const auto output = [&](const Tensor& to, const OptionalTensor& c) -> Output {
    return {dtype_of(to),
            to.data_ptr(),
            to.size(1),
            c ? indices_of(*c) : Indices{},
            c ? c->stride(0) : 0,
            c ? c->stride(1) : 0,
            wide,
            {},
            {},
            {}};
  };
  const Tensor a = with_contiguous_rows(p.a);
  const Tensor b = with_contiguous_rows(p.b);
  InnerProducts products{
      packed_rows(a, p.a_bits), packed_rows(b, p.b_bits), 0, p.group.expect_int(), p.dot, {}};
  Tensor is_bad;
  products.a.zero_points =
      per_row(narrowed("a_zero_point", p.a_zero_point, a.scalar_type(), is_bad));
  products.b.zero_points =
      per_row(narrowed("b_zero_point", p.b_zero_point, b.scalar_type(), is_bad));

  // Rows whose sums could pass int32 go in pieces, each of which is the next one's c.
  const int64_t longest = p.b_bits == 1 ? kLongestBitSum : kLongestSum;
  int64_t left = p.length.expect_int();
  OptionalTensor c = p.c;
  const auto run = [&] {
    Launcher launcher(out.device());
    const bool is_raw = p.out_dtype == at::kInt && !products.out.is_scaled();
    const Plan plan = planned([&](const Overrides& overrides) {
      return plan_product({a.size(0), b.size(0), products.length, p.b_bits == 4, products.group > 0,
                           p.a_zero_point || p.b_zero_point, wide, fits_the_library(p), is_raw},
                          launcher.chip(), overrides);
    });
    Tensor sums = out;
    if (plan.choice.kernel == Kernel::Library) {
      if (!is_raw) sums = at::empty(out.sizes(), out.options().dtype(at::kInt));
      at::_int_mm_out(sums, a, b.t());
      if (is_raw) return;
      // What is left is a product of no columns, to which those are added.
      products.length = 0;
      products.out.c = indices_of(sums), products.out.c_row_stride = out.size(1),
      products.out.c_column_stride = 1;
    }
    launcher([&](const auto& context) { inner_products(context, products, plan); });
  };
  for (Tensor sums; products.group == 0 && left > longest; left -= longest, c = sums) {
    if (!sums.defined()) sums = at::empty(out.sizes(), out.options().dtype(at::kLong));
    products.length = longest;
    products.out = output(sums, c);
    run();
    products.a.data += longest * p.a_bits / 8;
    products.b.data += longest * p.b_bits / 8;
  }
  products.length = left;
  products.group = std::min(products.group, left);
  products.out = output(out, c);
  products.out.a_scale = per_row(p.a_scale);
  products.out.b_scale = per_row(p.b_scale);
  products.out.bias = per_row(p.bias);
  run();
  if (is_bad.defined())
    with_output_type(dtype_of(out),
                     [&]<class T>(T) { out.masked_fill_(is_bad, widen(poison<T>())); });
}

Tensor wide_mm_op(const Tensor& a, const Tensor& b) {
  check_dtype({"a", a}, kFloatTypes);
  check_shape({"a", a}, {"M", "K"});
  check_dtype({"b", b}, a.scalar_type());
  check_shape({"b", b}, {a.sym_size(1), "N"});
  check_device({"b", b}, {"a", a});
  const NoAutocast no_autocast;
  if (!a.is_meta()) return long_mm(a, b);
  return at::empty_symint({a.sym_size(0), b.sym_size(1)},
                          a.options().dtype(accumulation_type(a.scalar_type())));
}

std::tuple<Tensor, Tensor> hamming_topk_op(const Tensor& queries, const Tensor& database,
                                           int64_t k) {
  TORCH_CHECK(queries.dim() > 0, "queries must have shape [..., bytes], got invalid shape []");
  check_dtype({"queries", queries}, kByteTypes);
  check_same_codes({"database", database}, queries.scalar_type());
  check_device({"database", database}, {"queries", queries});
  check_shape({"database", database}, {"N", queries.sym_size(-1)});
  check_point_count("database", database.sym_size(0));
  const int64_t bytes = queries.sym_size(-1).maybe_as_int().value_or(0);
  TORCH_CHECK(bytes <= kLongestCode, "queries must have at most ", kLongestCode, " bytes, got ",
              bytes);
  TORCH_CHECK(0 <= k && k <= database.sym_size(0).maybe_as_int().value_or(k),
              "k must be from 0 to the size of the database, ", database.sym_size(0), ", got ", k);
  std::vector<c10::SymInt> shape = queries.sym_sizes().vec();
  shape.back() = k;
  const Tensor distances = at::empty_symint(shape, queries.options().dtype(at::kInt));
  const Tensor indices = at::empty_symint(shape, queries.options().dtype(at::kLong));
  if (queries.is_meta() || indices.numel() == 0) return {distances, indices};

  const Tensor few = with_contiguous_rows(queries.unsqueeze(0).flatten(0, -2));
  const Tensor many = with_contiguous_rows(database);
  const NearestCodes search{packed_rows(few, 1),           packed_rows(many, 1),       bytes, k,
                            distances.data_ptr<int32_t>(), indices.data_ptr<int64_t>()};
  Launcher(queries.device())([&](const auto& context) { nearest_codes(context, search); });
  if (k <= kLongestSorted) return {distances, indices};
  const auto [sorted, order] = distances.sort(/*stable=*/true, -1, false);
  return {sorted, indices.gather(-1, order)};
}

}  // namespace

void check_packed(Arg x, int64_t bits, const c10::SymInt& length, Arg like) {
  TORCH_CHECK(bits == 1 || bits == 4 || bits == 8, "bits must be 8, 4 or 1, got ", bits);
  check_dtype(x, kByteTypes);
  check_device(x, like);
  check_shape(x, {"rows", (length * bits + 7) / 8});
}

Tensors inner_products_op(const QuantizedProduct& p) {
  check_product(p);
  Tensor out = new_output({p.a.sym_size(0), p.b.sym_size(0)}, p.a.options().dtype(p.out_dtype));
  if (!out.is_meta() && out.numel() > 0) run_product(p, out);
  return {out};
}

void check_per_row(const char* name, const OptionalTensor& x, c10::ArrayRef<at::ScalarType> types,
                   const c10::SymInt& rows, const c10::SymInt& groups, Arg like) {
  if (!x) return;
  check_dtype({name, *x}, types);
  // A compiler's stand-in for a number is on the meta device.
  if (is_number(*x) || (x->is_meta() && x->dim() == 0)) return;
  check_device({name, *x}, like);
  const auto is_one = [&](int axis) {
    return x->dim() == 2 && x->sym_size(axis).maybe_as_int() == 1;
  };
  check_shape({name, *x}, {is_one(0) ? 1 : rows, is_one(1) ? 1 : groups});
}

void check_same_codes(Arg codes, at::ScalarType type) {
  check_dtype(codes, kByteTypes);
  TORCH_CHECK(codes.tensor.scalar_type() == type, codes.name, " must have dtype ",
              type == at::kByte ? "uint8, got int8" : "int8, got uint8",
              ". Make int8 codes uint8 by what they are: (codes.int() + 128).byte() if they are "
              "bytes less 128, as sentence-transformers' are, "
              "and codes.view(torch.uint8) only if they are the same bytes seen as signed");
}

Tensor with_contiguous_rows(const Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix : matrix.contiguous();
}

PackedRows packed_rows(const Tensor& matrix, int64_t bits) {
  return {static_cast<const uint8_t*>(matrix.const_data_ptr()),
          matrix.size(0),
          matrix.stride(0),
          static_cast<int>(bits),
          matrix.scalar_type() == at::kChar,
          {}};
}

Tensor call::inner_products(const QuantizedProduct& p) {
  static const auto op = find_boxed_op("torch_ops::_inner_products");
  return boxed(op, p).run_one();
}

Tensor call::wide_mm(const Tensor& a, const Tensor& b) {
  static const auto op = find_op<decltype(call::wide_mm)>("torch_ops::_wide_mm");
  return op.call(a, b);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library,
         "_inner_products(Tensor a, Tensor b, Tensor? c, Tensor? a_scale, Tensor? b_scale, Tensor? "
         "bias, Tensor? a_zero_point, Tensor? b_zero_point, int a_bits, int b_bits, SymInt length, "
         "SymInt group, bool dot, ScalarType out_dtype) -> Tensor",
         Boxed<QuantizedProduct, inner_products_op>{});
  define(library, "_wide_mm(Tensor a, Tensor b) -> Tensor", &wide_mm_op);
  define(
      library,
      "hamming_topk(Tensor queries, Tensor database, int k) -> (Tensor distances, Tensor indices)",
      &hamming_topk_op);
}

}  // namespace torch_ops::quantized
