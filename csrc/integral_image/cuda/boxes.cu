#include "integral_image/boxes.h"

#include "common/cuda/launch.cuh"

namespace torch_ops::integral_image {

void sum_boxes(const CudaContext& context, const BoxSumParams& p) {
  sum_boxes_on(context, p);
}

void box_terms(const CudaContext& context, const BoxTermParams& p) {
  box_terms_on(context, p);
}

}  // namespace torch_ops::integral_image
