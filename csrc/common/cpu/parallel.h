// Threads and instruction sets for CPU kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "common/context.h"

namespace torch_ops {

// These are defined in host.cpp, which can ask torch.
int thread_count();
bool use_avx2();
bool use_avx512();
void parallel_ranges(int64_t count, int64_t grain,
                     const std::function<void(int64_t, int64_t)>& body);

// `flatten` inlines the body and all that it calls, so each wrapper holds a private copy for its
// instruction set. No AVX2 code gets a symbol that the linker could hand to a baseline caller.
template <class Body>
[[gnu::flatten]] void run_baseline(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}

#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::target("avx2,fma,bmi,popcnt")]] void run_avx2(const Body& body, int64_t begin,
                                                                   int64_t end) {
  body(begin, end);
}

template <class Body>
[[gnu::flatten,
  gnu::target(
      "avx2,fma,bmi,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vpopcntdq")]] void
run_avx512(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}
#endif

// Calls body(begin, end) on pieces of [0, count), on torch's threads and with the best instruction
// set. Pieces of `grain` items are handed out on demand, so uneven work evens out.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  parallel_ranges(count, grain, [&](int64_t begin, int64_t end) {
#ifdef __x86_64__
    if (use_avx2()) return run_avx2(body, begin, end);
#endif
    run_baseline(body, begin, end);
  });
}

// The same, and also for AVX-512 where it has integer dot products and population counts.
template <class Body>
void parallel_for_wide(int64_t count, int64_t grain, const Body& body) {
#ifdef __x86_64__
  if (use_avx512())
    return parallel_ranges(count, grain,
                           [&](int64_t begin, int64_t end) { run_avx512(body, begin, end); });
#endif
  parallel_for(count, grain, body);
}

inline int vector_bytes() {
#ifdef __x86_64__
  if (use_avx2()) return use_avx512() ? 64 : 32;
#endif
  return 16;
}

// For code that depends on the width of the vectors: calls body(vector_bytes() as a constant, i)
// for each i in [0, count).
template <class Body>
void parallel_for_vectors(int64_t count, const Body& body) {
  const auto with = [&]<int kBytes>(std::integral_constant<int, kBytes> bytes) {
    return [&body, bytes](int64_t i, int64_t /*end*/) { body(bytes, i); };
  };
  parallel_ranges(count, 1, [&](int64_t i, int64_t end) {
#ifdef __x86_64__
    if (use_avx512()) return run_avx512(with(std::integral_constant<int, 64>{}), i, end);
    if (use_avx2()) return run_avx2(with(std::integral_constant<int, 32>{}), i, end);
#endif
    run_baseline(with(std::integral_constant<int, 16>{}), i, end);
  });
}

// The rows that a parallel loop passes over, since they are too long for one thread. All threads
// share each of them afterwards.
struct LongRows {
  std::mutex mutex;
  std::vector<int64_t> rows;

  void add(int64_t row) {
    const std::scoped_lock lock(mutex);
    rows.push_back(row);
  }
};

// Calls body(i) for each i in [0, count). cuda/launch.cuh has the twin.
template <class Body>
void for_each(const CpuContext& /*context*/, int64_t count, const Body& body) {
  parallel_for(count, 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

}  // namespace torch_ops
