// A small thread pool for jobs that last from tens of microseconds to seconds.
//
// XLA's own pool exists only inside a compiled program, and the kernels are also called directly.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace mk {

class Pool {
 public:
  using Task = std::function<void(int64_t)>;

  // Runs task(0) to task(count - 1) on at most `threads` threads, the caller among them.
  // Returns false if a task threw, which here means that memory ran out.
  static bool run(int64_t count, int64_t threads, const Task& task) {
    const auto job = std::make_shared<Job>(task, count, threads - 1);
    if (threads > 1 && count > 1) instance().offer(job);
    job->work();
    job->wait();
    return !job->failed;
  }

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

  // A helper that arrives after the caller has left finds no index, and never touches `task`.
  struct Job {
    Job(const Task& task, int64_t count, int64_t seats) : task(task), count(count), seats(seats) {}

    void work() {
      for (int64_t index; (index = next++) < count;) {
        try {
          task(index);
        } catch (...) {
          failed = true;
        }
        if (++done == count) {
          std::lock_guard<std::mutex> lock(mutex);
          finished.notify_all();
        }
      }
    }

    void wait() {
      const auto complete = [this] { return done == count; };
      if (poll(complete)) return;
      std::unique_lock<std::mutex> lock(mutex);
      finished.wait(lock, complete);
    }

    const Task& task;
    const int64_t count;
    std::atomic<int64_t> seats, next{0}, done{0};
    std::atomic<bool> failed{false};
    std::mutex mutex;
    std::condition_variable finished;
  };

  // Never destroyed, since its threads outlive static destructors. A forked child has none of
  // those threads and perhaps a held mutex, so it starts a pool of its own.
  static Pool& instance() {
    static std::atomic<Pool*> current{nullptr};
    Pool* pool = current;
    if (pool != nullptr && pool->process_ == getpid()) return *pool;
    auto fresh = std::make_unique<Pool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void offer(const std::shared_ptr<Job>& job) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      try {
        for (; helpers_ < job->seats; ++helpers_) std::thread([this] { help(); }).detach();
      } catch (const std::system_error&) {
        // The threads that exist, or the caller alone, still finish the job.
      }
      job_ = job;
      ++generation_;
    }
    offered_.notify_all();
  }

  void help() {
    for (uint64_t seen = 0;;) {
      const auto fresh = [&] { return generation_ != seen; };
      poll(fresh);
      std::unique_lock<std::mutex> lock(mutex_);
      offered_.wait(lock, fresh);
      seen = generation_;
      const auto job = job_;
      lock.unlock();
      if (job->seats-- > 0) job->work();
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable offered_;
  std::shared_ptr<Job> job_;
  std::atomic<uint64_t> generation_{0};
  int64_t helpers_ = 0;
};

}  // namespace mk
