// The Autograd kernel of every operator. It makes its own graph node and sets its results'
// tangents, as torch's own operators do, and so also runs under torch.func.
//
// An operator brings a backward and a forward rule. Both are made of dispatcher calls, so they
// trace, batch and differentiate in their turn.
#pragma once

#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "common/call.h"

namespace torch_ops {

// What a backward rule sees. A tensor argument that was not saved is None.
struct Backward : Call {
  // Of every tensor argument, saved or not.
  struct Shape {
    c10::SymDimVector sizes;
    at::TensorOptions options;
  };

  const std::vector<Shape>& shapes;
  Tensors grads;            // by result. At least one is defined
  Tensors results;          // undefined unless saved
  std::vector<bool> needs;  // by argument
  Tensors totals;           // by argument

  const Shape& shape(std::string_view name) const { return shapes[position(name)]; }
  bool wants(std::string_view name) const { return needs[position(name)]; }

  // Adds to an argument's gradient, which is cast to that argument's type and device.
  void add(std::string_view name, const Tensor& part);
};

// What a forward rule sees. The arguments are the primal values.
struct Forward : Call {
  Tensors results;
  Tensors tangents;  // by argument. At least one is defined
  Tensors totals;    // by result

  const Tensor& tangent(std::string_view name) const { return tangents[position(name)]; }
  Tensor tangent_or_zeros(std::string_view name) const;

  // Adds to a result's tangent, which is broadcast and cast to that result's type.
  void add(const Tensor& part, size_t result = 0);
};

struct Rules {
  // Whether the backward rule needs a tensor argument or a result, by its name in the schema; a
  // nameless result is "". By default it gets all arguments and no result. What is not saved may be
  // freed, or changed in place.
  bool (*saves)(const Call&, std::string_view name) = nullptr;
  void (*backward)(Backward&) = nullptr;
  void (*forward)(Forward&) = nullptr;
};

// An operator whose results are integers needs no rules.
void impl_autograd(torch::Library& library, const char* name, Rules rules);

// The forward rule of an operator that is linear in each of its real arguments.
void linear_forward(Forward& f);

}  // namespace torch_ops
