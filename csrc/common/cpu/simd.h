// Vectors of any width, which the compiler maps onto the instruction set that it compiles for.
#pragma once

#include <cmath>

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

// a b + c, in one rounding where the instruction set of such vectors has that.
template <class Vector>
Vector multiply_add(Vector a, Vector b, Vector c) {
  if constexpr (sizeof(Vector) == 16) return a * b + c;
  constexpr int kLanes = sizeof(a) / sizeof(a[0]);
  Vector out;
#pragma omp simd
  for (int l = 0; l < kLanes; ++l) out[l] = std::fma(a[l], b[l], c[l]);
  return out;
}

}  // namespace torch_ops
