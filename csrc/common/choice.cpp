#include "common/choice.h"

#include <atomic>
#include <mutex>

namespace torch_ops {
namespace {

// Not for one thread alone, since a backward pass runs on others.
std::atomic<bool> is_watched = false;
std::mutex mutex;
Overrides overrides;
std::string reported;

}  // namespace

Overrides current_overrides() {
  if (!is_watched) return {};
  const std::scoped_lock lock(mutex);
  return overrides;
}

void report_choice(const std::string& line) {
  const std::scoped_lock lock(mutex);
  reported += line + "\n";
}

// For torch_ops.kernel_choices. Null for `kernels` ends the watch. Returns the lines that were
// reported since the last call, which stay valid until the thread's next.
extern "C" [[gnu::visibility("default")]] const char* torch_ops_watch_choices(const char* kernels,
                                                                              int64_t chunk) {
  thread_local std::string lines;
  const std::scoped_lock lock(mutex);
  overrides = kernels != nullptr ? Overrides{true, kernels, chunk} : Overrides{};
  is_watched = overrides.is_watched;
  lines = std::move(reported);
  reported.clear();
  return lines.c_str();
}

}  // namespace torch_ops
