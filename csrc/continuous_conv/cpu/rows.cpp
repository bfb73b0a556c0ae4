#include "continuous_conv/rows.h"
#include "continuous_conv/influences.h"

#include "common/cpu/parallel.h"

namespace torch_ops::continuous_conv {
namespace {

constexpr auto kEachElement = [](int64_t rows, int64_t channels, const auto& body) {
  parallel_for(rows, ceil_div(1 << 14, channels), [&](int64_t begin, int64_t end) {
    const auto local = body;  // no store can alias a local copy, so the row's part is hoisted
    for (int64_t n = begin; n < end; ++n) {
      for (int64_t c = 0; c < channels; ++c) local(n, c);
    }
  });
};

}  // namespace

void load_rows(const CpuContext& /*context*/, const LoadParams& p) {
  load_rows_with(p, kEachElement);
}
void store_rows(const CpuContext& /*context*/, const StoreParams& p) {
  store_rows_with(p, kEachElement);
}

void influences(const CpuContext& context, const InfluenceParams& p) {
  find_influences(context, p);
}

}  // namespace torch_ops::continuous_conv
