// Hopper's integer products of a whole warpgroup.
#pragma once

#include "common/hopper.cuh"
#include "quantized/cuda/launchers.h"

namespace torch_ops {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define FIRST_64                                                                             \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"   \
  "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45," \
  "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NEXT_64                                                                              \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85," \
  "%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,"   \
  "%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,"    \
  "%123,%124,%125,%126,%127"
#define SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define WGMMA(kind, types)                                                                   \
  if constexpr (kKind == Kind::kind && kCount == 64) {                                       \
    asm volatile(                                                                            \
        "{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128" types  \
        " {" FIRST_64 "}, %64, %65, p; }"                                                    \
        : SUMS_64(0)                                                                         \
        : "l"(a), "l"(b), "r"(int{adds}));                                                   \
  } else if constexpr (kKind == Kind::kind) {                                                \
    asm volatile(                                                                            \
        "{ .reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256" types \
        " {" FIRST_64 "," NEXT_64 "}, %128, %129, p; }"                                      \
        : SUMS_64(0), SUMS_64(64)                                                            \
        : "l"(a), "l"(b), "r"(int{adds}));                                                   \
  }

// Starts the product of 64 rows of a with 2 kCount rows of b, 32 bytes deep. In warp w of the
// warpgroup, sums[4 j + 2 i + c] is row 16 w + 8 i + lane / 4 and column 8 j + 2 (lane % 4) + c.
template <Kind kKind, int kCount>
__device__ void wgmma(int32_t (&sums)[kCount], uint64_t a, uint64_t b, bool adds) {
  WGMMA(SignedSigned, "k32.s32.s8.s8")
  WGMMA(SignedUnsigned, "k32.s32.s8.u8")
  WGMMA(UnsignedSigned, "k32.s32.u8.s8")
  WGMMA(UnsignedUnsigned, "k32.s32.u8.u8") WGMMA(Bits, "k256.s32.b1.b1.and.popc")
}
#undef WGMMA
#undef SUMS_64
#undef SUMS_16
#undef SUMS_4
#undef NEXT_64
#undef FIRST_64

#endif

}  // namespace torch_ops
