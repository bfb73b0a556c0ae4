// The one owner of all that is kept from call to call. It hangs on the tensor that it was derived
// from, as its BackendMeta, and dies with it. So it is never saved, and a copy starts without it.
//
// torch lets a tensor change without a trace: through .data, in inference mode, or in a graph's
// replay. So nothing is used unless it is known to match its source, in one of two ways.
//
//   Verified  It holds a fingerprint of the source's contents. Each use checks that on the device,
//             and works it out again there if need be: see fingerprint.h. It serves one stream and
//             one thread at a time.
//   Fixed     The source is a private copy that nothing writes to, such as a CsrMatrix's. It is
//             shared by all.
#pragma once

#include <functional>
#include <memory>

#include "common/host.h"

namespace torch_ops {

enum class Derivation {
  Inverse,
  ColumnInverse,
  RowOrder,
  ColumnOrder,
  RowsByCells,
  ColumnsByCells,
  CheckedPattern,
  Encoding,
  Transpose,
  TransposedValues
};

enum class Trust { Verified, Fixed };

struct Derived {
  std::vector<Tensor> memory;  // all that kernels read of it

  virtual ~Derived() = default;
};

// The place of one derivation of a tensor. What is there counts as absent once the tensor's
// address, size or version or one of the other facts differs, which saves verifying it in vain.
class Slot {
 public:
  Slot(const Tensor& source, Derivation what, Trust trust, std::initializer_list<int64_t> facts);

  // Both let a graph that is being captured keep the memory, and the source's, for as long as it
  // lives.
  template <class T>
  std::shared_ptr<T> find() const {
    return std::static_pointer_cast<T>(find_any());
  }
  void keep(const std::shared_ptr<Derived>& item) const;

  using Facts = c10::SmallVector<int64_t, 10>;

 private:
  std::shared_ptr<Derived> find_any() const;
  void lend_to_graph(const Derived& item) const;

  const Tensor& source_;
  Trust trust_;
  bool is_capturing_ = false;
  std::pair<Derivation, int64_t> place_;
  Facts facts_;
};

// A tensor's address and version, as facts.
int64_t address_of(const Tensor& tensor);
int64_t version_of(const Tensor& tensor);

// Runs what makes a Derived, so that its memory is in no graph's pool: torch.compile hands that out
// again. During capture it also runs at once, on another stream, and is waited for.
void outside_graphs(c10::Device device, const std::function<void()>& make);

}  // namespace torch_ops
