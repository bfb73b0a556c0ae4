// How a kept sort notices that its keys have changed, with no help from the host.
#pragma once

#include "common/scalar.h"

namespace torch_ops {

// The fingerprint of an array is the sum of these. Any one changed word changes it, and several
// leave it alone once in 2^63.
TORCH_OPS_HD inline uint64_t fingerprint_term(uint64_t word, uint64_t position) {
  uint64_t mixed = (word ^ (position + 1) * 0x9e3779b97f4a7c15) * 0xd6e8feb86659fd93;
  mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
  return mixed ^ mixed >> 32;
}

struct Fingerprints {
  static constexpr int kParts = 256;

  enum class Action {
    Sort,    // there is no sort yet
    Record,  // the sort was just made from these keys
    Verify   // sort again unless the keys are as recorded
  };

  // [2, kParts]: a fingerprint for each part of the keys, and whether it has just changed. No
  // fingerprint is 0.
  uint64_t* parts;
  Action action;

  // Returns whether a part calls for sorting.
  TORCH_OPS_HD bool update(int part, uint64_t sum) const {
    const bool differs =
        action == Action::Sort || (action == Action::Verify && parts[part] != (sum | 1));
    parts[part] = sum | 1;
    parts[kParts + part] = differs ? 1 : 0;
    return differs;
  }
};

}  // namespace torch_ops
