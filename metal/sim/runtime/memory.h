// Device and threadgroup memory, and the check that every load and store of a kernel goes through.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "machine.h"

namespace sim {

class Memory {
 public:
  // Each buffer and each threadgroup variable sits alone in the middle of a wide slot, so a stray
  // address tells which one it strayed from.
  Memory()
      : slot_bits_(slot_bits()), space_(size_t(launch->buffer_count + kVariables) << slot_bits_) {
    for (int i = 0; i < launch->buffer_count; ++i) {
      const Buffer& buffer = launch->buffers[i];
      std::memcpy(start(i), buffer.data, buffer.bytes);
    }
  }

  char* start(size_t slot) const { return space_.data() + ((2 * slot + 1) << (slot_bits_ - 1)); }

  void copy_outputs() const {
    for (int i = 0; i < launch->buffer_count; ++i) {
      const Buffer& buffer = launch->buffers[i];
      if (buffer.output) std::memcpy(buffer.data, start(i), buffer.bytes);
    }
  }

  void begin_threadgroup() {
    for (auto& history : histories_) history.clear();
  }

  void* variable(int index, size_t bytes) {
    if (index >= kVariables) fault("more than %d threadgroup variables", kVariables);
    char* data = start(launch->buffer_count + index);
    if (histories_[index].empty()) {
      size_t total = bytes;
      for (const auto& history : histories_) total += history.size();
      if (total > 32768) fault("%zu bytes of threadgroup memory, over the limit of 32768", total);
      histories_[index].resize(bytes);
      std::memset(data, 0xff, bytes);  // NaN in every float type
    }
    return data;
  }

  void access(const void* address, int64_t bytes, bool write) {
    const char* verb = write ? "write" : "read";
    if (!space_.holds(address)) {
      Dl_info image;  // program-scope constants live in the library's own image
      if (!write && dladdr(address, &image) != 0) return;
      fault("out-of-bounds %s, far from any buffer", verb);
    }
    const char* at = static_cast<const char*>(address);
    const int64_t slot = (at - space_.data()) >> slot_bits_, offset = at - start(slot);
    if (slot >= launch->buffer_count)
      return access_variable(slot - launch->buffer_count, offset, bytes, write);

    const Buffer& buffer = launch->buffers[slot];
    if (offset < 0 || offset + bytes > buffer.bytes) {
      fault("out-of-bounds %s at byte %lld of `%s`, which has %lld", verb, (long long)offset,
            buffer.name, (long long)buffer.bytes);
    }
    if (write && !buffer.output) fault("write to the input `%s`", buffer.name);
    if (buffer.counted) launch->counts.device_bytes += bytes;
  }

 private:
  static constexpr int kVariables = 16;

  struct Access {
    int thread = -1;
    uint32_t collectives, simd_barriers, group_barriers;
  };

  // Of one byte: its last write, its last read, and the last read by another simdgroup than that.
  struct History {
    Access write, read, other_read;
  };

  static int slot_bits() {
    int bits = 24;
    for (int i = 0; i < launch->buffer_count; ++i) {
      while ((int64_t{1} << bits) < 4 * launch->buffers[i].bytes) ++bits;
    }
    return bits;
  }

  // Whether `earlier` is certain to precede what the current thread does now. Within a simdgroup a
  // write needs a barrier to become visible, while any collective finishes a read.
  static bool ordered(const Access& earlier, bool was_write) {
    const Thread& now = *current;
    if (earlier.thread < 0 || earlier.thread == now.index) return true;
    if (earlier.group_barriers != now.group_barriers) return true;
    if (earlier.thread / kLanes != now.index / kLanes) return false;
    if (was_write && !launch->lockstep) return earlier.simd_barriers != now.simd_barriers;
    return earlier.collectives != now.collectives;
  }

  void access_variable(int index, int64_t offset, int64_t bytes, bool write) {
    auto& histories = histories_[index];
    if (offset < 0 || offset + bytes > int64_t(histories.size())) {
      fault("out-of-bounds %s at byte %lld of a threadgroup variable of %zu",
            write ? "write" : "read", (long long)offset, histories.size());
    }
    const Access now{current->index, current->collectives, current->simd_barriers,
                     current->group_barriers};
    for (int64_t i = offset; i < offset + bytes; ++i) {
      History& history = histories[i];
      const auto require = [&](const Access& earlier, bool was_write) {
        if (ordered(earlier, was_write)) return;
        fault("missing barrier: %s of threadgroup memory that thread %d %s",
              write ? "write" : "read", earlier.thread, was_write ? "wrote" : "read");
      };
      require(history.write, true);
      if (write) {
        require(history.read, false);
        require(history.other_read, false);
        history.write = now;
      } else {
        if (history.read.thread / kLanes != now.thread / kLanes) history.other_read = history.read;
        history.read = now;
      }
    }
  }

  const int slot_bits_;
  const Mapping space_;
  std::vector<History> histories_[kVariables];
};

inline Memory* memory;

}  // namespace sim
