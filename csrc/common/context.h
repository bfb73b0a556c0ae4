// What a kernel's launcher gets from the host layer. Each launcher has an overload for either
// context, so the host code of an operator is written once for both devices.
#pragma once

#include <cstdint>
#include <functional>

#include "common/chip.h"

struct CUstream_st;

namespace torch_ops {

struct Context {
  // Uninitialised memory on the context's device, which lives until the context ends.
  std::function<void*(int64_t bytes)> allocate;

  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }
};

struct CpuContext : Context {};

struct CudaContext : Context {
  CUstream_st* stream;
  Chip chip;
};

// Copies from the device once its earlier work is done. Defined in host.cpp.
void copy_to_host(const CudaContext&, void* to, const void* from, size_t bytes);

template <class T>
T fetch(const CpuContext& /*context*/, const T* value) {
  return *value;
}

template <class T>
T fetch(const CudaContext& context, const T* value) {
  T copy;
  copy_to_host(context, &copy, value, sizeof(T));
  return copy;
}

}  // namespace torch_ops
