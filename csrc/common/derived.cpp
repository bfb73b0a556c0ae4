#include "common/derived.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>
#include <map>
#include <mutex>

#ifdef TORCH_OPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torch_ops {
namespace {

// Places, beside the numbers of streams.
constexpr int64_t kAnyStream = -1;
constexpr int64_t kInGraph = -2;

struct Owner : c10::BackendMeta {
  std::map<std::pair<Derivation, int64_t>, std::pair<Slot::Facts, std::shared_ptr<Derived>>> items;
};

// For all owners. No tensor is freed under it, since that may wait for Python's lock.
std::mutex mutex;

Owner* owner_of(const Tensor& source) {
  return dynamic_cast<Owner*>(source.unsafeGetTensorImpl()->get_backend_meta());
}

#ifdef TORCH_OPS_WITH_CUDA
struct Capture {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;

  explicit Capture(cudaStream_t stream) {
    C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &id, &graph));
  }
  bool is_active() const { return status != cudaStreamCaptureStatusNone; }
};

using Loan = std::vector<c10::Storage>;

// CUDA says that a graph has ended on a thread that may not free memory, so a later call does.
struct EndedLoans {
  std::mutex mutex;
  std::vector<std::unique_ptr<Loan>> loans;

  static EndedLoans& all() {
    static auto* const ended = new EndedLoans;  // never destroyed: a graph may outlive the statics
    return *ended;
  }
  static void add(void* loan) {
    const std::scoped_lock lock(all().mutex);
    all().loans.emplace_back(static_cast<Loan*>(loan));
  }
  static void free() {
    std::vector<std::unique_ptr<Loan>> loans;
    const std::scoped_lock lock(all().mutex);
    loans.swap(all().loans);
  }
};
#endif

}  // namespace

Slot::Slot(const Tensor& source, Derivation what, Trust trust, std::initializer_list<int64_t> facts)
    : source_(source), trust_(trust), place_(what, kAnyStream), facts_(facts) {
  facts_.append({address_of(source), source.numel(), version_of(source)});
#ifdef TORCH_OPS_WITH_CUDA
  if (!source.is_cuda()) return;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(source.device().index());
  const Capture capture(stream);
  is_capturing_ = capture.is_active();
  if (!is_capturing_) EndedLoans::free();
  if (trust == Trust::Fixed) return;
  // A graph may be replayed on any stream, so it shares with nothing outside it.
  place_.second = is_capturing_ ? kInGraph : stream.id();
  facts_.append({stream.id(), static_cast<int64_t>(capture.id * is_capturing_)});
#endif
}

std::shared_ptr<Derived> Slot::find_any() const {
  std::shared_ptr<Derived> item;
  {
    const std::scoped_lock lock(mutex);
    const Owner* owner = owner_of(source_);
    if (owner == nullptr || !owner->items.contains(place_)) return nullptr;
    const auto& [facts, kept] = owner->items.at(place_);
    if (facts != facts_ || (trust_ == Trust::Verified && kept.use_count() > 1)) return nullptr;
    item = kept;
  }
  if (is_capturing_) {
    lend_to_graph(*item);
  } else if (trust_ == Trust::Fixed && source_.is_cuda()) {
    // The allocator must not hand it out again while another stream than its own still reads it.
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    for (const Tensor& part : item->memory)
      cuda.recordDataPtrOnStream(part.storage().data_ptr(), current_stream(source_.device()));
  }
  return item;
}

void Slot::keep(const std::shared_ptr<Derived>& item) const {
  if (is_capturing_) lend_to_graph(*item);
  // What is replaced is freed after the lock is released.
  std::shared_ptr<Derived> replaced;
  const std::scoped_lock lock(mutex);
  if (owner_of(source_) == nullptr)
    source_.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Owner>());
  auto& [facts, kept] = owner_of(source_)->items[place_];
  facts = facts_;
  replaced = std::exchange(kept, item);
}

void Slot::lend_to_graph([[maybe_unused]] const Derived& item) const {
#ifdef TORCH_OPS_WITH_CUDA
  // With a fixed source alive, no other tensor can take its address and pass for it. A verified one
  // may be a temporary in the graph's pool, which torch.compile expects back.
  auto loan = std::make_unique<Loan>(trust_ == Trust::Fixed ? 1 : 0, source_.storage());
  for (const Tensor& part : item.memory) loan->push_back(part.storage());
  const Capture capture(c10::cuda::getCurrentCUDAStream(source_.device().index()));
  cudaUserObject_t object = nullptr;
  C10_CUDA_CHECK(cudaUserObjectCreate(&object, loan.release(), EndedLoans::add, 1,
                                      cudaUserObjectNoDestructorSync));
  C10_CUDA_CHECK(cudaGraphRetainUserObject(capture.graph, object, 1, cudaGraphUserObjectMove));
#endif
}

int64_t address_of(const Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.const_data_ptr());
}

int64_t version_of(const Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

void outside_graphs([[maybe_unused]] c10::Device device, const std::function<void()>& make) {
#ifdef TORCH_OPS_WITH_CUDA
  namespace cuda = c10::cuda;
  // Pools take what one thread or one capturing stream allocates, and never on the default stream.
  if (device.is_cuda() &&
      cuda::getCurrentCUDAStream(device.index()) != cuda::getDefaultCUDAStream(device.index())) {
    cuda::CUDAStream stream = cuda::getCurrentCUDAStream(device.index());
    const bool is_capturing = Capture(stream).is_active();
    while (Capture(stream).is_active()) stream = cuda::getStreamFromPool(true, device.index());
    return std::async(
               std::launch::async,
               [&] {
                 const cuda::CUDAStreamGuard on_stream(stream);
                 const cuda::CUDAStreamCaptureModeGuard may_wait(cudaStreamCaptureModeRelaxed);
                 make();
                 if (is_capturing) stream.synchronize();
               })
        .get();
  }
#endif
  make();
}

}  // namespace torch_ops
