// Calls one kernel on arguments that lie in a file, and leaves its results there.
//
// Usage: runner LIBRARY FILE [OFFSET...]
// The file begins with the kernel's struct. Each OFFSET is the place of a tensor in that struct,
// whose address is counted from the start of the file.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "stop.h"

#if !defined(__aarch64__) || !defined(__ARM_NEON)
#error "This compiler does not build for NEON."
#endif

static int fail(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  return 1;
}

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  if (library == nullptr) return fail(dlerror());
  const auto run = reinterpret_cast<mk::Entry>(dlsym(library, "mk_run"));
  if (run == nullptr) return fail(dlerror());

  const int file = open(words[2], O_RDWR);
  void* start =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) return fail("The file of arguments cannot be mapped.");

  for (int i = 3; i < count; ++i) {
    char* tensor = static_cast<char*>(start) + std::atol(words[i]);
    *reinterpret_cast<uintptr_t*>(tensor) += reinterpret_cast<uintptr_t>(start);
  }
  return run(start, nullptr) ? 0 : fail("The kernel reported a failure.");
}
