#include "integral_image/boxes.h"

#include "common/cpu/parallel.h"

namespace torch_ops::integral_image {

void sum_boxes(const CpuContext& context, const BoxSumParams& p) {
  sum_boxes_on(context, p);
}

void box_terms(const CpuContext& context, const BoxTermParams& p) {
  box_terms_on(context, p);
}

}  // namespace torch_ops::integral_image
