// Choosing a kernel. Each family does so in a pure function of the shapes, the Chip and these
// overrides, which torch_ops.kernel_choices sets for the whole process.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "common/chip.h"

namespace torch_ops {

struct Overrides {
  bool is_watched = false;  // whether choices are to be reported
  std::string kernels;      // names, each with a space on both sides
  int64_t chunk = 0;        // if positive, the most rows that are worked on at a time

  bool forces(std::string_view name) const {
    return is_watched && kernels.find(" " + std::string(name) + " ") != std::string::npos;
  }
  int64_t capped(int64_t rows) const { return chunk > 0 && chunk < rows ? chunk : rows; }
};

Overrides current_overrides();
void report_choice(const std::string& line);

template <class Kernel>
struct Choice {
  Kernel kernel;
  const char* name;
  bool is_able = true;  // to give the right result
  bool suits = true;    // as the fastest of those from here on
};

// The first that is forced and able, or else the first that is able and suits, or else the last.
template <class Kernel>
Choice<Kernel> choose(const Overrides& overrides, std::initializer_list<Choice<Kernel>> choices) {
  for (const auto& choice : choices) {
    if (choice.is_able && overrides.forces(choice.name)) return choice;
  }
  for (const auto& choice : choices) {
    if (choice.is_able && choice.suits) return choice;
  }
  return *std::rbegin(choices);
}

// A family's plan: make(overrides), whose describe() is reported if that is wanted.
template <class Make>
auto planned(const Make& make) {
  const Overrides overrides = current_overrides();
  const auto plan = make(overrides);
  if (overrides.is_watched) report_choice(plan.describe());
  return plan;
}

}  // namespace torch_ops
