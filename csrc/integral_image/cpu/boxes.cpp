#include "integral_image/boxes.h"

#include "common/cpu.h"

namespace torch_ops {

void sum_boxes(const CpuContext& context, const BoxSumParams& p) {
  sum_boxes_on(context, p);
}

void box_terms(const CpuContext& context, const BoxTermParams& p) {
  box_terms_on(context, p);
}

}  // namespace torch_ops
