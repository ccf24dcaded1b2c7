// A small thread pool for jobs that last from tens of microseconds to seconds.
//
// XLA's own pool exists only inside a compiled program, and the kernels are also called directly.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "simd.h"
#include "stop.h"

namespace mk {

class Pool {
 public:
  using Task = std::function<void(int64_t index, int64_t seat)>;

  // Runs tasks 0 to count - 1 on at most `threads` threads, each in its own seat, the caller in 0.
  // Returns false if a task threw, which means that memory ran out or the call was stopped.
  static bool run(int64_t count, int64_t threads, const Task& task) {
    const auto job = std::make_shared<Job>(task, count, std::min(threads, count));
    if (job->seats > 1) instance().offer(job);
    job->work(0);
    job->wait();
    return !job->failed;
  }

  // Each kernel is a library of its own. The loader points them all at one place, so that they
  // share their threads.
  static inline std::atomic<Pool*> own_place{nullptr};
  static inline std::atomic<Pool*>* place = &own_place;

 private:
  // Waking a sleeping thread costs about as much as a decode step, so a thread polls first.
  template <typename Ready>
  static bool poll(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (!ready()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };

  // A helper that arrives after the caller has left finds no index, and never touches `task`.
  struct Job {
    Job(const Task& task, int64_t count, int64_t seats)
        : task(task), count(count), seats(seats), taken(new Counter[seats]) {}

    // A thread starts on the same share in every job, so a decoding loop finds each head's state in
    // the cache where it left it. Then it helps with the other shares.
    void work(int64_t seat) {
      [[maybe_unused]] const FlushSubnormals flush;
      current_stop = stop;
      int64_t mine = 0;
      for (int64_t turn = 0; turn < seats; ++turn) {
        const int64_t share = (seat + turn) % seats;
        const int64_t first = count * share / seats, end = count * (share + 1) / seats;
        for (int64_t index; (index = first + taken[share].value++) < end; ++mine) {
          try {
            stop_if_asked();
            if (!failed) task(index, seat);
          } catch (...) {
            failed = true;
          }
        }
      }
      if (mine > 0 && (done += mine) == count) {
        std::lock_guard<std::mutex> lock(mutex);
        finished.notify_all();
      }
    }

    void wait() {
      const auto complete = [this] { return done == count; };
      if (poll(complete)) return;
      std::unique_lock<std::mutex> lock(mutex);
      finished.wait(lock, complete);
    }

    // A helper calls `work` through this, which is the code of the library that made the job.
    void (Job::* const own_work)(int64_t) = &Job::work;
    const Task& task;
    const StopFlag* const stop = current_stop;  // the caller's
    const int64_t count, seats;
    const std::unique_ptr<Counter[]> taken;
    std::atomic<int64_t> done{0};
    std::atomic<bool> failed{false};
    std::mutex mutex;
    std::condition_variable finished;
  };

  // Never destroyed, since its threads outlive static destructors. A forked child has none of
  // those threads and perhaps a held mutex, so it starts a pool of its own.
  static Pool& instance() {
    std::atomic<Pool*>& current = *place;
    Pool* pool = current;
    if (pool != nullptr) return *pool;
    pthread_atfork(nullptr, nullptr, [] { *place = nullptr; });
    auto fresh = std::make_unique<Pool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void offer(const std::shared_ptr<Job>& job) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      try {
        for (; seats_ < job->seats; ++seats_) std::thread(&Pool::help, this, seats_).detach();
      } catch (const std::system_error&) {
        // The threads that exist, or the caller alone, still finish the job.
      }
      job_ = job;
      ++generation_;
    }
    offered_.notify_all();
  }

  void help(int64_t seat) {
    for (uint64_t seen = 0;;) {
      const auto fresh = [&] { return generation_ != seen; };
      poll(fresh);
      std::unique_lock<std::mutex> lock(mutex_);
      offered_.wait(lock, fresh);
      seen = generation_;
      const auto job = job_;
      lock.unlock();
      if (seat < job->seats) (*job.*job->own_work)(seat);
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::shared_ptr<Job> job_;
  std::atomic<uint64_t> generation_{0};
  int64_t seats_ = 1;
};

}  // namespace mk
