// A value for each edge, in float64, on either device.
#pragma once

#include "continuous_conv/motion.h"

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
    } else if (g.motions == 0 || edge.column < 0) {
      store_slopes<0>(k, edge);
    } else {
      store_slopes<1>(k, edge);
    }
  }

  template <int kMotions>
  TORCH_OPS_HD void store_slopes(int64_t k, const Edge<double>& edge) const {
    using J = Jet<double, kMotions>;
    const MovedEdge<double, kMotions> moved(p.geometry, edge, k);
    const Dual<J> window = window_at(p.geometry.window, variables(moved.q));
    for (int a = 0; a < 3; ++a) {
      const J factor = p.value == EdgeValueParams::Value::WindowByExtents
                           ? -0.5 * moved.q[a]
                           : J(p.geometry.transposed ? -1 : 1);
      static_cast<double*>(p.out)[3 * k + a] =
          edge.column < 0 ? poison<double>()
                          : derivative_of(factor * window.slope[a] * moved.scale[a]);
    }
  }
};

}  // namespace torch_ops::continuous_conv
