#include "csr_spmv/plan.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "segments/kernels.h"
#include "segments/ops.h"

namespace torch_ops::csr_spmv {
namespace {

// A graph that was captured with a cache reads its memory at each replay, so the cache that takes
// its place keeps it alive.
struct Cache : c10::BackendMeta {
  std::mutex mutex;
  bool captured = false;
  c10::intrusive_ptr<c10::BackendMeta> predecessor;
};

struct StructureCache : Cache {
  using Key = std::tuple<Stamp, Stamp, int64_t>;
  explicit StructureCache(Key key) : key(std::move(key)) {}

  Key key;
  c10::Storage offsets;  // held once they are checked, so that their address is not used again
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<const TransposePlan> transpose_plan;
};

struct ValuesCache : Cache {
  using Key = std::tuple<Stamp, std::shared_ptr<const TransposePlan>>;
  explicit ValuesCache(Key key) : key(std::move(key)) {}

  Key key;
  Tensor reordered;
  std::optional<c10::Event> ready;
};

template <class Kind>
c10::intrusive_ptr<Kind> cache_of(const Tensor& owner, const typename Kind::Key& key) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::TensorImpl* impl = owner.unsafeGetTensorImpl();
  auto old = c10::dynamic_intrusive_pointer_cast<Kind>(impl->get_backend_meta_intrusive_ptr());
  if (old && old->key == key) return old;
  auto cache = c10::make_intrusive<Kind>(key);
  if (old) {
    const std::scoped_lock old_lock(old->mutex);
    cache->predecessor = old->predecessor;
    if (old->captured) cache->predecessor = old;
  }
  impl->set_backend_meta(cache);
  return cache;
}

// What is kept may be used on another stream than it was made on, and the allocator must not hand
// it out again while that still reads it. On its own stream this does nothing.
void note_use(const Tensor& kept) {
  if (kept.is_cuda())
    c10::impl::VirtualGuardImpl(c10::kCUDA)
        .recordDataPtrOnStream(kept.storage().data_ptr(), current_stream(kept.device()));
}
void note_use(const Plan& plan) {
  for (const Tensor& part : plan.memory) note_use(part);
}
void note_use(const TransposePlan& both) {
  note_use(both.transpose.structure.crow_indices);
  note_use(both.transpose.structure.col_indices);
  note_use(both.transpose.order);
  note_use(both.plan);
}

template <class Result>
std::shared_ptr<const Result> find(const Structure& s,
                                   std::shared_ptr<const Result> StructureCache::* member) {
  const auto cache = cache_of<StructureCache>(
      s.col_indices, {Stamp(s.crow_indices), Stamp(s.col_indices), s.columns});
  const std::scoped_lock lock(cache->mutex);
  std::shared_ptr<const Result>& result = (*cache).*member;
  if (!Launcher(s.col_indices.device()).can_wait()) {
    cache->captured = true;
  } else if (!result) {
    if (!cache->offsets) s.check();
    cache->offsets = s.crow_indices.storage();
    result = std::make_shared<const Result>(s);
  } else {
    note_use(*result);
  }
  return result;
}

Tensor narrowed(const Tensor& positions, int64_t entries) {
  return entries <= std::numeric_limits<int32_t>::max() ? positions.to(at::kInt) : positions;
}

}  // namespace

void Structure::check() const {
  segments::check_lists_data(col_indices, crow_indices, columns,
                             {"crow_indices", "col_indices", "columns"});
}

Transpose::Transpose(const Structure& original) {
  const segments::InvertedLists inverse =
      segments::invert_lists(original.col_indices, original.crow_indices, original.columns);
  const int64_t entries = inverse.edges.numel();
  structure = {narrowed(inverse.row_splits, entries), inverse.index,
               original.crow_indices.numel() - 1};
  order = narrowed(inverse.edges, entries);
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

Plan::Plan(const Structure& checked) {
  const Context lasting{[&](int64_t bytes) {
    return memory.emplace_back(at::empty({bytes}, checked.col_indices.options().dtype(at::kByte)))
        .data_ptr();
  }};
  Launcher(checked.col_indices.device())(
      [&](const auto& context) { layout = plan_layout(context, lasting, checked.lists()); });
}

std::shared_ptr<const Plan> find_plan(const Structure& structure) {
  return find(structure, &StructureCache::plan);
}

std::shared_ptr<const TransposePlan> find_transpose_plan(const Structure& structure) {
  return find(structure, &StructureCache::transpose_plan);
}

Tensor find_reordered(const std::shared_ptr<const TransposePlan>& plan, const Tensor& values) {
  const auto cache = cache_of<ValuesCache>(values, {Stamp(values), plan});
  const std::scoped_lock lock(cache->mutex);
  if (!Launcher(values.device()).can_wait()) {
    cache->captured = true;
    return cache->reordered.defined() ? cache->reordered : plan->transpose.reorder(values);
  }
  const c10::Stream stream = current_stream(values.device());
  if (!cache->reordered.defined()) {
    cache->reordered = plan->transpose.reorder(values);
    if (!values.is_cpu()) cache->ready.emplace(values.device().type()).record(stream);
  } else if (auto& ready = cache->ready) {
    ready->block(stream);
    note_use(cache->reordered);
  }
  return cache->reordered;
}

}  // namespace torch_ops::csr_spmv
