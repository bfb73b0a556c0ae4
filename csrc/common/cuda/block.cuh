// Primitives that all threads of a block call together. They hold for blocks of one to three
// dimensions and any size, and never assume that a warp runs in lockstep.
//
// fill, iota, copy and transform deal the elements out by flattened thread id and have no barrier:
// synchronise before reading what another thread wrote. The reductions bring their own barriers,
// return the result to every thread, and may be called back to back. Their operator has to be
// associative and commutative; the order of its use depends on the block's size alone.
#pragma once

#include <cstdint>

namespace torch_ops::block {

// The block's position in its grid, x fastest.
__device__ inline int64_t id() {
  return (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

// The number of threads in the block.
__device__ inline int size() {
  return blockDim.x * blockDim.y * blockDim.z;
}

// The thread's position in its block, x fastest. Warps are runs of 32 in this order.
__device__ inline int thread_id() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

template <class T, class Size>
__device__ void fill(T* out, Size count, const T& value) {
  for (Size i = thread_id(); i < count; i += size()) out[i] = value;
}

// out[i] = first + i
template <class T, class Size>
__device__ void iota(T* out, Size count, T first) {
  for (Size i = thread_id(); i < count; i += size()) out[i] = first + static_cast<T>(i);
}

// out[i] = op(in[i]); out may be in.
template <class In, class Size, class Out, class Op>
__device__ void transform(const In* in, Size count, Out* out, Op op) {
  for (Size i = thread_id(); i < count; i += size()) out[i] = op(in[i]);
}

// out[i] = op(a[i], b[i]); out may be a or b.
template <class A, class B, class Size, class Out, class Op>
__device__ void transform(const A* a, const B* b, Size count, Out* out, Op op) {
  for (Size i = thread_id(); i < count; i += size()) out[i] = op(a[i], b[i]);
}

template <class T, class Size>
__device__ void copy(const T* in, Size count, T* out) {
  transform(in, count, out, [](const T& value) { return value; });
}

namespace detail {

// Reduces the values of the first `count` threads, 1 <= count <= size(). CUB's BlockReduce needs
// the block's shape at compile time, and its WarpReduce a full warp, so this shuffles by itself.
template <class T, class Op>
__device__ T reduce_first(T value, int count, Op op) {
  __shared__ T of_warp[32];
  const int lane = thread_id() % 32;
  const int warp = thread_id() / 32;
  const int lanes = min(32, size() - 32 * warp);  // the last warp may be short
  const unsigned members = 0xffffffffU >> (32 - lanes);
  for (int step = 1; step < 32; step *= 2) {
    const T other = __shfl_sync(members, value, min(lane + step, lanes - 1));
    if (lane + step < lanes && thread_id() + step < count) value = op(value, other);
  }
  if (lane == 0) of_warp[warp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int w = 1; 32 * w < count; ++w) value = op(value, of_warp[w]);
  __syncthreads();
  return value;
}

}  // namespace detail

// Reduces one value from each thread. T is an arithmetic type.
template <class T, class Op>
__device__ T reduce(T value, Op op) {
  return detail::reduce_first(value, size(), op);
}

// Reduces a shared buffer with one element for each thread, and leaves it unchanged.
template <class T, class Op>
__device__ T reduce(T* buffer, Op op) {
  __syncthreads();
  return reduce(buffer[thread_id()], op);
}

// Reduces in[0] to in[count - 1], or gives `empty` if there are none. `in` is a pointer to global
// or shared memory, or anything else with operator[].
template <class In, class T, class Op>
__device__ T reduce_n(In in, int64_t count, T empty, Op op) {
  __syncthreads();
  if (count <= 0) return empty;
  T value = empty;
  if (thread_id() < count) value = static_cast<T>(in[thread_id()]);
  for (int64_t i = thread_id() + size(); i < count; i += size()) {
    value = op(value, static_cast<T>(in[i]));
  }
  return detail::reduce_first(value, count < size() ? static_cast<int>(count) : size(), op);
}

}  // namespace torch_ops::block
