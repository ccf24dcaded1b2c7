// A small thread pool for jobs that last from a few microseconds to seconds.
//
// XLA's own pool exists only inside a compiled program, and the kernels are also called directly.
// Each helper thread has a mailbox. A job goes to the mailboxes of the helpers that it can use, so
// the others sleep on, and no lock is taken unless one of those has to be woken.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "simd.h"
#include "stop.h"

namespace mk {

class Pool {
 public:
  // Calls task(index, seat) for each index below `count`, on at most `threads` threads. Each thread
  // has a seat of its own, and the caller's is 0.
  // Returns false if a task threw, which means that memory ran out or the call was stopped.
  template <typename Task>
  static bool run(int64_t count, int64_t threads, const Task& task) {
    const auto call = [](const void* task, int64_t index, int64_t seat) {
      (*static_cast<const Task*>(task))(index, seat);
    };
    Job job(call, &task, count, std::clamp<int64_t>(std::min(threads, count), 1, kMostSeats));
    job.seats == 1 ? job.work(0) : instance().share(job);
    return !job.failed;
  }

  // Each kernel is a library of its own. The loader points them all at one place, so that they
  // share their threads.
  static inline std::atomic<Pool*> own_place{nullptr};
  static inline std::atomic<Pool*>* place = &own_place;

 private:
  static constexpr int64_t kMostSeats = 1024;

  // Waking a sleeping thread costs as much as several kernels of a decoding step, so a thread polls
  // first. It yields now and then, in case another thread waits for its core.
  template <typename Ready>
  static bool poll(Ready ready) {
    if (ready()) return true;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    do {
      for (int turn = 0; turn < 128; ++turn) {
        if (ready()) return true;
#if defined(__SSE__)
        _mm_pause();
#endif
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };

  // It lies on the caller's stack, and the caller waits for every helper that has taken it.
  struct alignas(64) Job {
    using Call = void (*)(const void* task, int64_t index, int64_t seat);
    static constexpr int64_t kFewSeats = 8;

    Job(Call call, const void* task, int64_t count, int64_t seats)
        : call(call), task(task), count(count), seats(seats) {}

    // A thread starts on the same share in every job, so a decoding loop finds each head's state in
    // the cache where it left it. Then it helps with the other shares.
    [[gnu::noinline]] void work(int64_t seat) {
      [[maybe_unused]] const FlushSubnormals flush;
      current_stop = stop;
      Counter* const taken = many ? many.get() : few;
      for (int64_t turn = 0; turn < seats; ++turn) {
        const int64_t share = (seat + turn) % seats;
        const int64_t first = count * share / seats, end = count * (share + 1) / seats;
        for (int64_t index; (index = first + taken[share].value++) < end;) {
          try {
            stop_if_asked();
            if (!failed) call(task, index, seat);
          } catch (...) {
            failed = true;
          }
        }
      }
    }

    // A helper calls `work` through this, which is the code of the library that made the job.
    void (Job::* const own_work)(int64_t) = &Job::work;
    const Call call;
    const void* const task;
    const StopFlag* const stop = current_stop;  // the caller's
    const int64_t count, seats;
    std::atomic<bool> failed{false};
    const std::unique_ptr<Counter[]> many{seats > kFewSeats ? new Counter[seats] : nullptr};
    Counter few[kFewSeats];  // how many tasks of each share have been taken
    Counter finished;        // helpers
  };

  class alignas(64) Helper {
   public:
    // False if it works for another caller.
    bool offer(Job* job) {
      void* empty = nullptr;
      if (!mailbox_.compare_exchange_strong(empty, job)) return false;
      if (is_asleep_) {
        const std::lock_guard<std::mutex> lock(mutex_);
        offered_.notify_one();
      }
      return true;
    }

    // False if the job is not in the mailbox.
    bool take_back(void* job) { return mailbox_.compare_exchange_strong(job, nullptr); }

    [[noreturn]] void help(int64_t seat) {
      for (;;) {
        void* job = nullptr;
        const auto has_job = [&] { return (job = mailbox_) != nullptr; };
        if (!poll(has_job)) {
          std::unique_lock<std::mutex> lock(mutex_);
          is_asleep_ = true;
          // Even a job that has been taken back says that more will soon come.
          if (!has_job()) offered_.wait(lock);
          is_asleep_ = false;
          continue;
        }
        if (!mailbox_.compare_exchange_strong(job, this)) continue;
        Job& taken = *static_cast<Job*>(job);
        (taken.*taken.own_work)(seat);
        mailbox_.store(nullptr, std::memory_order_release);
        ++taken.finished.value;
      }
    }

   private:
    std::atomic<void*> mailbox_{nullptr};  // nothing, a job, or this helper while it works
    std::atomic<bool> is_asleep_{false};
    std::mutex mutex_;
    std::condition_variable offered_;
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

  // A helper that is slow to come holds nobody up, since the job is taken back from it.
  [[gnu::noinline]] void share(Job& job) {
    if (seats_ < job.seats) grow(job.seats);
    const int64_t seats = std::min<int64_t>(job.seats, seats_);
    int64_t helping = 0;
    for (int64_t seat = 1; seat < seats; ++seat) helping += helpers_[seat]->offer(&job);
    job.work(0);
    for (int64_t seat = 1; seat < seats; ++seat) helping -= helpers_[seat]->take_back(&job);
    const auto is_finished = [&] { return job.finished.value == helping; };
    if (poll(is_finished)) return;
    while (!is_finished()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }

  void grow(int64_t seats) {
    const std::lock_guard<std::mutex> lock(growing_);
    try {
      for (; seats_ < seats; ++seats_) {
        helpers_[seats_] = std::make_unique<Helper>();
        std::thread(&Helper::help, helpers_[seats_].get(), seats_.load()).detach();
      }
    } catch (const std::system_error&) {
      // The threads that exist, or the caller alone, still finish the job.
    }
  }

  std::atomic<int64_t> seats_{1};
  std::unique_ptr<Helper> helpers_[kMostSeats];  // by seat
  std::mutex growing_;
};

}  // namespace mk
