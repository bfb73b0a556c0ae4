#include "csr_spmv/structure.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>

#include "segments/inverse.h"
#include "segments/kernels.h"
#include "segments/ops.h"

namespace torch_ops::csr_spmv {
namespace {

Slot slot_of(const Structure& s, Derivation what) {
  return {
      s.col_indices,
      what,
      Trust::Fixed,
      {address_of(s.crow_indices), s.crow_indices.numel(), version_of(s.crow_indices), s.columns}};
}

void encode(const Structure& checked, bool transposed, Encoded& out) {
  // The offsets are held so that their address is not used again.
  out.memory = {checked.crow_indices};
  if (transposed) {
    out.transpose = Transpose::of(checked, false);
    Structure& structure = out.transpose.structure;
    if (out.transpose.order.numel() <= std::numeric_limits<int32_t>::max()) {
      structure.crow_indices = structure.crow_indices.to(at::kInt);
      out.transpose.order = out.transpose.order.to(at::kInt);
    }
    out.memory.insert(out.memory.end(),
                      {structure.crow_indices, structure.col_indices, out.transpose.order});
  }
  const Context lasting{[&](int64_t bytes) {
    return out.memory
        .emplace_back(at::empty({bytes}, checked.col_indices.options().dtype(at::kByte)))
        .data_ptr();
  }};
  const Lists lists = (transposed ? out.transpose.structure : checked).lists();
  Launcher(checked.col_indices.device())(
      [&](const auto& context) { out.layout = plan_layout(context, lasting, lists); });
}

struct Reordered : Derived {
  std::shared_ptr<const Encoded> encoded;  // held so that its address is not used again
  std::optional<c10::Event> ready;
};

}  // namespace

void Structure::check() const {
  segments::check_lists_data(col_indices, crow_indices, columns,
                             {"crow_indices", "col_indices", "columns"});
}

void Structure::check_once() const {
  if (!Launcher(col_indices.device()).can_wait()) return;
  const Slot slot = slot_of(*this, Derivation::CheckedPattern);
  if (slot.find<Derived>()) return;
  check();
  slot.keep(std::make_shared<Derived>());
}

Transpose Transpose::of(const Structure& s, bool is_reused) {
  const segments::InvertedLists inverse =
      is_reused ? segments::kept_inverse(s.col_indices, s.crow_indices, s.columns, false,
                                         segments::InReplays::Stays)
                : segments::invert_lists(s.col_indices, s.crow_indices, s.columns);
  return {{inverse.row_splits, inverse.index, s.crow_indices.numel() - 1}, inverse.edges};
}

Tensor Transpose::reorder(const Tensor& values) const {
  Tensor out = at::empty({order.numel()}, values.options());
  const segments::GatherParams params{.dtype = dtype_of(values),
                                      .lists = lists_of(order, std::nullopt, values.numel()),
                                      .channels = 1,
                                      .values = values.const_data_ptr(),
                                      .out = out.data_ptr()};
  Launcher(values.device())([&](const auto& context) { segments::gather(context, params); });
  return out;
}

std::shared_ptr<const Encoded> find_encoded(const Structure& fixed, bool transposed) {
  const Slot slot = slot_of(fixed, transposed ? Derivation::Transpose : Derivation::Encoding);
  if (auto kept = slot.find<Encoded>()) return kept;
  const c10::Device device = fixed.col_indices.device();
  if (!Launcher(device).can_wait() && !slot_of(fixed, Derivation::CheckedPattern).find<Derived>())
    return nullptr;
  fixed.check_once();
  const auto made = std::make_shared<Encoded>();
  outside_graphs(device, [&] { encode(fixed, transposed, *made); });
  slot.keep(made);
  return made;
}

Tensor find_reordered(const std::shared_ptr<const Encoded>& encoded, const Tensor& values) {
  const Slot slot(values, Derivation::TransposedValues, Trust::Fixed,
                  {reinterpret_cast<intptr_t>(encoded.get())});
  auto kept = slot.find<Reordered>();
  if (!Launcher(values.device()).can_wait())
    return kept ? kept->memory[0] : encoded->transpose.reorder(values);

  const c10::Stream stream = current_stream(values.device());
  if (kept) {
    if (auto& ready = kept->ready) ready->block(stream);
    return kept->memory[0];
  }
  kept = std::make_shared<Reordered>();
  kept->encoded = encoded;
  outside_graphs(values.device(), [&] { kept->memory = {encoded->transpose.reorder(values)}; });
  if (!values.is_cpu()) kept->ready.emplace(values.device().type()).record(stream);
  slot.keep(kept);
  return kept->memory[0];
}

}  // namespace torch_ops::csr_spmv
