// What an empty job for two threads costs in a pool of 2, and once the pool has grown to 128.
//
//   c++ -O2 -pthread -Iportable/cpu/include mlxkernels/bench/empty_job.cpp -o empty_job
#include <cstdio>
#include <ctime>
#include <vector>

#include "pool.h"

namespace {

constexpr int kRounds = 9, kJobs = 50000;

void run_empty_job(int64_t threads) {
  mk::Pool::run(threads, threads, [](int64_t, int64_t) {});
}

double seconds_on(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

struct Costs {
  int64_t threads;
  std::atomic<mk::Pool*> pool{nullptr};
  std::vector<double> elapsed, of_all_threads;

  void measure() {
    mk::Pool::place = &pool;
    run_empty_job(threads);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));  // until every helper sleeps
    const double start = seconds_on(CLOCK_MONOTONIC), used = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    for (int job = 0; job < kJobs; ++job) run_empty_job(2);
    elapsed.push_back(seconds_on(CLOCK_MONOTONIC) - start);
    of_all_threads.push_back(seconds_on(CLOCK_PROCESS_CPUTIME_ID) - used);
  }
};

double median_nanoseconds(std::vector<double> seconds) {
  std::sort(seconds.begin(), seconds.end());
  return 1e9 * seconds[kRounds / 2] / kJobs;
}

}  // namespace

int main() {
  Costs pools[] = {{2}, {128}};
  for (int round = 0; round < kRounds; ++round) {
    for (Costs& costs : pools) costs.measure();
  }
  for (const Costs& costs : pools) {
    std::printf("In a pool of %3d: %5.0f ns, and %5.0f ns of CPU time\n", int(costs.threads),
                median_nanoseconds(costs.elapsed), median_nanoseconds(costs.of_all_threads));
  }
}
