// Hopper's products of a whole warpgroup (wgmma), which exist only in code for sm_90a.
//
// Each multiplies 64 rows by 2 kCount columns into sums[kCount]. In warp w of the warpgroup,
// sums[4 j + 2 i + c] is row 16 w + 8 i + lane / 4 and column 8 j + 2 (lane % 4) + c. Without
// `adds` the sums start from 0. cuda::ptx has none of these instructions.
#pragma once

#include "common/cuda/mma.cuh"
#include "common/cuda/tma.cuh"

namespace torch_ops {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// An operand in shared memory: its address, 1024 bytes from one group of rows to the next, and the
// 128-byte swizzle.
__device__ inline uint64_t wgmma_descriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 |
         uint64_t{1} << 62;
}

// A batch of products stands between these two.
__device__ inline void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until at most kPending batches still run.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Until all are done. The empty statements keep the compiler from reading sums earlier.
template <class T, int kCount>
__device__ void wgmma_wait_all(T (&sums)[kCount]) {
  wgmma_wait<0>();
#pragma unroll
  for (T& sum : sums) {
    if constexpr (std::is_integral_v<T>) {
      asm volatile("" : "+r"(sum)::"memory");
    } else {
      asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16 FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 \
  FIRST_16       \
  ","            \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64                                                    \
  FIRST_32                                                          \
  ","                                                               \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ","                                                               \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FIRST_128                                                               \
  FIRST_64                                                                      \
  ","                                                                           \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"             \
  ","                                                                           \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"             \
  ","                                                                           \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ","                                                                           \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(type, i) type(sums[i]), type(sums[i + 1]), type(sums[i + 2]), type(sums[i + 3])
#define SUMS_16(type, i) \
  SUMS_4(type, i), SUMS_4(type, i + 4), SUMS_4(type, i + 8), SUMS_4(type, i + 12)
#define SUMS_32(type, i) SUMS_16(type, i), SUMS_16(type, i + 16)
#define SUMS_64(type, i) SUMS_32(type, i), SUMS_32(type, i + 32)
#define WGMMA_ADDING(adds, instruction)                                                         \
  "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async.sync.aligned." instruction \
  "; }"

#define FLOAT_WGMMA(shape, list, adds_at, operands, layout, ...)                           \
  asm volatile(WGMMA_ADDING(adds_at, shape " {" list "}, " operands ", adds, 1, 1" layout) \
               : __VA_ARGS__                                                               \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), "r"(int{adds}))
#define WIDTH_WGMMA(columns, list, adds_at, operands, ...)                                         \
  if constexpr (2 * kCount == columns && std::is_same_v<T, float>)                                 \
    FLOAT_WGMMA("m64n" #columns "k8.f32.tf32.tf32", list, adds_at, operands, "", __VA_ARGS__);     \
  if constexpr (2 * kCount == columns && std::is_same_v<T, BFloat16>)                              \
    FLOAT_WGMMA("m64n" #columns "k16.f32.bf16.bf16", list, adds_at, operands, ", 0", __VA_ARGS__); \
  if constexpr (2 * kCount == columns && std::is_same_v<T, Half>)                                  \
  FLOAT_WGMMA("m64n" #columns "k16.f32.f16.f16", list, adds_at, operands, ", 0", __VA_ARGS__)

// TF32 or 16-bit floats, 8 words deep, with the rows from registers as mma.sync takes them.
template <class T, int kCount>
__device__ void wgmma(float (&sums)[kCount], const Fragment& a, uint64_t b, bool adds) {
  static_assert(kCount == 24 || (kCount >= 8 && 128 % kCount == 0));
  WIDTH_WGMMA(16, FIRST_8, "%13", "{%8,%9,%10,%11}, %12", SUMS_4("+f", 0), SUMS_4("+f", 4));
  WIDTH_WGMMA(32, FIRST_16, "%21", "{%16,%17,%18,%19}, %20", SUMS_16("+f", 0));
  WIDTH_WGMMA(48, FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23", "%29", "{%24,%25,%26,%27}, %28",
              SUMS_16("+f", 0), SUMS_4("+f", 16), SUMS_4("+f", 20));
  WIDTH_WGMMA(64, FIRST_32, "%37", "{%32,%33,%34,%35}, %36", SUMS_32("+f", 0));
  WIDTH_WGMMA(128, FIRST_64, "%69", "{%64,%65,%66,%67}, %68", SUMS_64("+f", 0));
  WIDTH_WGMMA(256, FIRST_128, "%133", "{%128,%129,%130,%131}, %132", SUMS_64("+f", 0),
              SUMS_64("+f", 64));
}

#define INTEGER_WGMMA(kind, types)                                                          \
  if constexpr (kKind == MmaKind::kind && kCount == 64) {                                   \
    asm volatile(WGMMA_ADDING("%66", "m64n128" types " {" FIRST_64 "}, %64, %65, adds")     \
                 : SUMS_64("+r", 0)                                                         \
                 : "l"(a), "l"(b), "r"(int{adds}));                                         \
  } else if constexpr (kKind == MmaKind::kind) {                                            \
    asm volatile(WGMMA_ADDING("%130", "m64n256" types " {" FIRST_128 "}, %128, %129, adds") \
                 : SUMS_64("+r", 0), SUMS_64("+r", 64)                                      \
                 : "l"(a), "l"(b), "r"(int{adds}));                                         \
  }

// Integers, 32 bytes deep, with both sides in shared memory.
template <MmaKind kKind, int kCount>
__device__ void wgmma(int32_t (&sums)[kCount], uint64_t a, uint64_t b, bool adds) {
  static_assert(kCount == 64 || kCount == 128);
  INTEGER_WGMMA(SignedSigned, "k32.s32.s8.s8");
  INTEGER_WGMMA(SignedUnsigned, "k32.s32.s8.u8");
  INTEGER_WGMMA(UnsignedSigned, "k32.s32.u8.s8");
  INTEGER_WGMMA(UnsignedUnsigned, "k32.s32.u8.u8");
  INTEGER_WGMMA(Bits, "k256.s32.b1.b1.and.popc");
}

#undef INTEGER_WGMMA
#undef WIDTH_WGMMA
#undef FLOAT_WGMMA
#undef WGMMA_ADDING
#undef SUMS_64
#undef SUMS_32
#undef SUMS_16
#undef SUMS_4
#undef FIRST_128
#undef FIRST_64
#undef FIRST_32
#undef FIRST_16
#undef FIRST_8

#endif

}  // namespace torch_ops
