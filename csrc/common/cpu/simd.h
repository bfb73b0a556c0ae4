// Vectors of any width, which the compiler maps onto the instruction set that it compiles for.
#pragma once

namespace torch_ops {

template <class T, int kLanes>
struct SimdTypes {
  using Value [[gnu::vector_size(kLanes * sizeof(T))]] = T;
  using InMemory [[gnu::vector_size(kLanes * sizeof(T)), gnu::aligned(sizeof(T)), gnu::may_alias]] =
      T;
};

template <class T, int kLanes>
using Simd = typename SimdTypes<T, kLanes>::Value;

// The same, laid over an array of T at any position.
template <class T, int kLanes>
using UnalignedSimd = typename SimdTypes<T, kLanes>::InMemory;

}  // namespace torch_ops
