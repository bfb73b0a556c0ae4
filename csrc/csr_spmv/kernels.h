// Products of a CSR matrix with dense ones. Every kernel reads the values in CSR order: a Layout
// re-encodes only the structure, so new values need no new one.
#pragma once

#include "common/context.h"
#include "common/lists.h"
#include "csr_spmv/plan.h"

namespace torch_ops::csr_spmv {

// y = alpha A x + beta y. With beta = 0, y is not read. There is at least one row, and k > 0.
struct Product {
  DType dtype;
  Lists matrix;
  const void* values;  // [entries]
  const void* x;       // [columns, k]
  void* y;             // [rows, k]
  int64_t k;
  double alpha;
  double beta;
  const void* addend;  // what beta multiplies: y, or another vector if k is 1

  template <class T>
  TORCH_OPS_HD T result(Acc<T> sum, const T& old) const {
    sum *= static_cast<Acc<T>>(alpha);
    return T(beta == 0 ? sum : sum + static_cast<Acc<T>>(beta) * widen(old));
  }

  template <class T>
  TORCH_OPS_HD void store(int64_t at, Acc<T> sum) const {
    static_cast<T*>(y)[at] = result(sum, static_cast<const T*>(addend)[at]);
  }
};

// The sampled dense-dense product (SDDMM): out[entry] = the dot product of by_row[its row] and
// by_column[its column]. There are entries.
struct Sampling {
  DType dtype;
  Lists matrix;
  const void* by_row;     // [rows, k]
  const void* by_column;  // [columns, k]
  void* out;              // [entries]
  int64_t k;
};

// Kernels check the structure as they go. A bad column makes its own result NaN, and broken offsets
// all of them.
struct Faults {
  int32_t offsets;
  int32_t columns;
};

// For a matrix with even rows and nearby columns: see cuda/slices.cu.
struct Slices {
  struct alignas(16) Slice {
    int32_t first_entry;
    int32_t first_column;
    int32_t pattern;  // its first chunk
    int32_t chunks;
  };

  const Slice* slices = nullptr;  // [count + 1]
  const void* patterns;           // [chunks, 32 lanes, 8 words]
  bool wide;                      // whether words have 32 bits or 16
  int count;
  int lanes;    // to a row
  int largest;  // the most entries in a slice
};

// For a matrix with long rows: see cuda/panels.cu.
struct Panels {
  const int32_t* starts = nullptr;  // [count + 1, rows]: where each row enters each panel
  const uint16_t* columns;          // [entries], from the panel's first
  int count;
  int width;
  int lanes;  // to a row's part in a panel
};

// Whether most entries read a line of x of their own, and whether those lines can stay in L1.
enum class Scatter { None, Near, Far };

// What a device works out once from a checked structure. The CPU needs nothing.
struct Layout {
  const int32_t* cuts = nullptr;  // see merge_path.h
  Faults* faults = nullptr;       // clear
  Scatter scatter = Scatter::None;
  Slices slices{};
  Panels panels{};
};

// Waits for the device. The result lives in the memory of `lasting`.
Layout plan_layout(const CpuContext&, const Context& lasting, const Lists&);
Layout plan_layout(const CudaContext&, const Context& lasting, const Lists&);

// Without encodings, pass an empty Layout. Returns the faults, which are on the device, or null
// for Kernel::Rows and Kernel::Columns. The last alone multiplies by the matrix's transpose.
const Faults* multiply(const CpuContext&, const Product&, const Layout&, const Plan&);
const Faults* multiply(const CudaContext&, const Product&, const Layout&, const Plan&);
void sddmm(const CpuContext&, const Sampling&, const Layout&);
void sddmm(const CudaContext&, const Sampling&, const Layout&);

}  // namespace torch_ops::csr_spmv
