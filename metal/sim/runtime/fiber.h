// Cooperative threads. ucontext makes the stack; _longjmp switches, as it needs no system call.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <new>

namespace sim {

// Zeroed address space, backed by memory only where it is touched.
class Mapping {
 public:
  explicit Mapping(size_t bytes) : bytes_(bytes) {
    void* at =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (at == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<char*>(at);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data_, bytes_); }

  char* data() const { return data_; }
  bool holds(const void* address) const {
    return size_t(static_cast<const char*>(address) - data_) < bytes_;
  }

 private:
  char* data_;
  size_t bytes_;
};

class Fiber {
 public:
  // Runs `entry`, which must never return, until its first `yield`.
  void start(void (*entry)()) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_.data();
    context.uc_stack.ss_size = kStackBytes;
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
    if (_setjmp(scheduler_) == 0) setcontext(&context);
  }

  [[gnu::noinline]] void resume() {
    if (_setjmp(scheduler_) == 0) _longjmp(own_, 1);
  }

  [[gnu::noinline]] void yield() {
    if (_setjmp(own_) == 0) _longjmp(scheduler_, 1);
  }

  bool owns(const void* address) const { return stack_.holds(address); }

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  static inline jmp_buf scheduler_;
  Mapping stack_{kStackBytes};
  jmp_buf own_;
};

}  // namespace sim
