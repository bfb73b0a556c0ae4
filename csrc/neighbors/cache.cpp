#include "neighbors/cache.h"

#include <array>
#include <mutex>

namespace torch_ops::neighbors {
namespace {

struct ListCache : c10::BackendMeta {
  ListCache(const Tensor& index, const Tensor& row_splits)
      : index(index),
        row_splits(row_splits),
        held(row_splits.storage()),
        stream(current_stream(index.device())) {}

  Stamp index;
  Stamp row_splits;
  c10::Storage held;  // so that the address of the row splits is not used again
  c10::Stream stream;

  std::mutex mutex;
  segments::InvertedLists inverse;
  std::array<Tensor, 2> orders;
};

// Null unless the lists are as they were made. Another stream would have to wait for what is kept,
// and a graph would go on reading it after its lists were refilled.
ListCache* cache_of(const Tensor& index, const Tensor& row_splits) {
  auto* cache = dynamic_cast<ListCache*>(index.unsafeGetTensorImpl()->get_backend_meta());
  const bool usable =
      cache != nullptr && cache->index == Stamp(index) && cache->row_splits == Stamp(row_splits) &&
      cache->stream == current_stream(index.device()) && Launcher(index.device()).can_wait();
  return usable ? cache : nullptr;
}

}  // namespace

void own_lists(const Tensor& index, const Tensor& row_splits) {
  // Each replay of a graph writes new lists.
  if (!Launcher(index.device()).can_wait()) return;
  index.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<ListCache>(index, row_splits));
}

segments::InvertedLists remembered_inverse(const Tensor& index, const Tensor& row_splits,
                                           int64_t columns) {
  // Inference tensors do not count their changes.
  ListCache* cache = index.is_inference() ? nullptr : cache_of(index, row_splits);
  if (cache == nullptr) return segments::invert_lists(index, row_splits, columns);
  const std::scoped_lock lock(cache->mutex);
  if (!cache->inverse.index.defined() || cache->inverse.row_splits.numel() != columns + 1)
    cache->inverse = segments::invert_lists(index, row_splits, columns);
  return cache->inverse;
}

Tensor remembered_order(const Tensor& index, const Tensor& row_splits, bool of_inverse,
                        int64_t rows, const std::function<Tensor()>& make) {
  ListCache* cache = cache_of(index, row_splits);
  if (cache == nullptr) return make();
  const std::scoped_lock lock(cache->mutex);
  Tensor& order = cache->orders[of_inverse ? 1 : 0];
  if (!order.defined() || order.numel() != rows) order = make();
  return order;
}

}  // namespace torch_ops::neighbors
