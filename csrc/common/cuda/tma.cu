#include <cudaTypedefs.h>

#include "common/cuda/tma.cuh"

namespace torch_ops {

CUtensorMap tensor_map(const void* data, int64_t rows, int64_t bytes, int64_t stride, int tile_rows,
                       int tile_bytes) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(bytes), static_cast<cuuint64_t>(rows)};
  const auto pitch = static_cast<cuuint64_t>(stride);
  const cuuint32_t box[] = {static_cast<cuuint32_t>(tile_bytes),
                            static_cast<cuuint32_t>(tile_rows)};
  const cuuint32_t ones[] = {1, 1};
  const CUtensorMapSwizzle swizzle = tile_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : tile_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), sizes, &pitch, box,
             ones, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_cuda(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue);
  return map;
}

}  // namespace torch_ops
