// What happens to one element, on either device.
#pragma once

#include "segments/kernels.h"

namespace torch_ops::segments {

template <class Body>
void dispatch_numbers(DType dtype, Body&& body) {
  dispatch<Half, BFloat16, float, double, int32_t, int64_t>(dtype, body);
}

// Reduces elements of type T. In double, a row of any length keeps float32's accuracy, and a mean
// cannot overflow.
template <class T>
struct Reducer {
  using A = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

  ReduceParams p;

  TORCH_OPS_HD A identity() const {
    using Limits = std::numeric_limits<A>;
    if (p.reduction == Reduction::Min)
      return Limits::has_infinity ? Limits::infinity() : Limits::max();
    if (p.reduction == Reduction::Max)
      return Limits::has_infinity ? -Limits::infinity() : Limits::min();
    return 0;
  }

  // A NaN on either side wins, as in torch.amin.
  TORCH_OPS_HD A operator()(A a, A b) const {
    if (p.reduction == Reduction::Min) return b < a || is_nan(b) ? b : a;
    if (p.reduction == Reduction::Max) return b > a || is_nan(b) ? b : a;
    if constexpr (std::is_integral_v<A>)
      return static_cast<A>(Bits<A>(a) + Bits<A>(b));  // may wrap
    return a + b;
  }

  TORCH_OPS_HD A load(int64_t entry, int64_t channel) const {
    const int64_t source = p.order != nullptr ? p.order[entry] : entry;
    if (source < 0) return poison<A>();
    return static_cast<A>(widen(static_cast<const T*>(p.values)[source * p.channels + channel]));
  }

  TORCH_OPS_HD void store(int64_t i, Row row, int64_t channel, A total) const {
    const int64_t at = i * p.channels + channel;
    if (row.size() == 0) {
      total = 0;
    } else if (p.reduction == Reduction::Mean) {
      total /= static_cast<A>(row.size());
    }
    if (std::is_integral_v<T> && p.reduction == Reduction::Sum) {
      static_cast<A*>(p.out)[at] = row.valid ? total : poison<A>();
    } else {
      static_cast<T*>(p.out)[at] = row.valid ? T(static_cast<Acc<T>>(total)) : poison<T>();
    }
  }
};

// Lane n of `lanes` takes the elements n, n + lanes and so on of what there is to clear.
template <class T>
struct ClearSpareRoom {
  SpareParams p;
  int64_t lanes;

  TORCH_OPS_HD void operator()(int64_t n) const {
    const bool spoils = !std::is_integral_v<T> && !p.rows.is_complete();
    const T value = spoils ? poison<T>() : T(Acc<T>{0});
    const int64_t end = spoils ? p.size : p.rows.entries * p.channels;
    for (int64_t at = (spoils ? 0 : p.rows.used()) * p.channels + n; at < end; at += lanes)
      static_cast<T*>(p.values)[at] = value;
  }
};

// Checks position i of the row splits and of the index.
struct FindFaults {
  CheckParams p;

  int64_t positions() const {
    return greater(p.lists.rows + 1, p.lists.index.data != nullptr ? p.lists.entries : 0);
  }

  TORCH_OPS_HD void operator()(int64_t i) const {
    const Lists& lists = p.lists;
    if (i <= lists.rows) {
      const int64_t split = lists.splits[i];
      const bool starts = i == 0 ? split == 0 : split >= lists.splits[i - 1];
      const bool ends = i == lists.rows ? split == lists.entries : split <= lists.entries;
      if (!starts || !(ends || lists.has_spare_room())) report_fault(&p.faults[0], i);
    }
    if (lists.index.data != nullptr && i < lists.entries && lists.column(i) < 0 &&
        i < lists.used()) {
      report_fault(&p.faults[1], i);
    }
  }
};

}  // namespace torch_ops::segments
