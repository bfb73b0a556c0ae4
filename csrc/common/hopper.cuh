// The instructions of sm_90a: barriers in shared memory, tiles that the copy engine (TMA) loads,
// and the ordering of a warpgroup's products (wgmma).
#pragma once

#include <cuda.h>

#include "common/cuda.cuh"

namespace torch_ops {

// A tile's rows are this many bytes, swizzled in groups of eight rows.
constexpr int kTileBytes = 128;

// Whether the current device runs code that was compiled for sm_90a.
bool has_wgmma();

// For load_tile: a matrix of `rows` rows of `bytes` bytes, cut into tiles of `tile_rows` rows.
CUtensorMap tile_map(const void* data, int64_t rows, int64_t bytes, int64_t stride, int tile_rows);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lets the copy engine and wgmma see this thread's stores to shared memory, after a barrier.
__device__ inline void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  uint64_t state;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
    publish_stores();
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  __device__ void wait(uint32_t parity) {
    for (uint32_t done = 0; done == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, "
          "0, p; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    }
  }
};

// What lies outside the matrix arrives as zeros.
__device__ inline void load_tile(const CUtensorMap& map, int byte, int row, uint32_t to,
                                 Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&arrived))
      : "memory");
}

// A multiple of 16 aligned bytes.
__device__ inline void load_bytes(const void* from, int bytes, uint32_t to, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&arrived))
      : "memory");
}

// The address, 1024 bytes from one group of rows to the next, and the 128-byte swizzle.
__device__ inline uint64_t tile_descriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 |
         uint64_t{1} << 62;
}

// Eight sums, as operands of an asm statement.
#define FLOATS_8(at)                                                                        \
  "+f"((at)[0]), "+f"((at)[1]), "+f"((at)[2]), "+f"((at)[3]), "+f"((at)[4]), "+f"((at)[5]), \
      "+f"((at)[6]), "+f"((at)[7])

__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until at most kPending batches of products still run.
template <int kPending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Until all products are done. The empty statements keep the compiler from reading sums earlier.
template <int kCount>
__device__ void wait_for_sums(int32_t (&sums)[kCount]) {
  wait_for_products<0>();
#pragma unroll
  for (int32_t& sum : sums) asm volatile("" : "+r"(sum)::"memory");
}
template <int kCount>
__device__ void wait_for_sums(float (&sums)[kCount]) {
  wait_for_products<0>();
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#endif

}  // namespace torch_ops
