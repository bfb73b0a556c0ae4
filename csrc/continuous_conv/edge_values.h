// A value for each edge, in float64, on either device.
#pragma once

#include "continuous_conv/edges.h"

namespace torch_ops::continuous_conv {

// Takes `run` adjacent edges, which share the search for their row.
struct EdgeValues {
  EdgeValueParams p;
  int64_t run;

  int64_t runs() const { return ceil_div(p.geometry.lists.entries, run); }

  TORCH_OPS_HD void operator()(int64_t n) const {
    const Lists& lists = p.geometry.lists;
    lists.walk(n * run, lesser((n + 1) * run, lists.used()), [&](int64_t i, int64_t k) {
      store(k, i < 0 ? Edge<double>{{}, {}, 0, -1} : read_edge<double>(p.geometry, i, k));
    });
  }

  TORCH_OPS_HD void store(int64_t k, const Edge<double>& edge) const {
    using Value = EdgeValueParams::Value;
    const Geometry& g = p.geometry;
    const auto checked = [&](double x) { return edge.column < 0 ? poison<double>() : x; };
    if (p.value == Value::Window) {
      static_cast<double*>(p.out)[k] = checked(window_at(g.window, edge.q));
    } else if (p.value == Value::Displacement) {
      for (int a = 0; a < 3; ++a)
        static_cast<float*>(p.out)[3 * k + a] = static_cast<float>(checked(edge.q[a]));
    } else {
      const Dual<double> window = window_at(g.window, variables(edge.q));
      for (int a = 0; a < 3; ++a) {
        const double factor = p.value == Value::WindowByExtents ? -edge.q[a] / 2
                              : g.transposed                    ? -1
                                                                : 1;
        static_cast<double*>(p.out)[3 * k + a] = checked(factor * window.slope[a] * edge.scale[a]);
      }
    }
  }
};

}  // namespace torch_ops::continuous_conv
