// How a kernel is called, and how its caller stops it.
#pragma once

#include <atomic>

namespace mk {

using StopFlag = std::atomic<bool>;

// A kernel's `mk_run`. It returns false if memory ran out or it was stopped. `stop` may be null.
using Entry = bool (*)(const void* arguments, const StopFlag* stop);

// The flag of the call that this thread is working on.
inline thread_local const StopFlag* current_stop = nullptr;

struct Stopped {};

// Every loop that can run for long calls this now and then.
inline void stop_if_asked() {
  if (current_stop != nullptr && current_stop->load(std::memory_order_relaxed)) throw Stopped();
}

}  // namespace mk
