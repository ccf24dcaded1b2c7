// Attention on a CPU, with an online softmax. This file divides the work into tasks.
//
// A task owns a set of rows of one key head (rowset.h), and one split of their keys. decode.h
// computes it for a few rows, and prefill.h for many. The task that is the last of its set to
// finish merges the splits, in their order. Splits depend on the shapes alone, so that the number
// of threads changes no result.
#include <atomic>
#include <optional>
#include <vector>

#include "attention/decode.h"
#include "attention/prefill.h"
#include "entry.h"
#include "pool.h"

namespace mk {
namespace {

constexpr int64_t kTasks = 64;  // the aim of splitting keys: two tasks each for 32 threads

struct Schedule {
  int64_t rows;  // in a set, at most
  int64_t sets, splits, threads;
  int64_t unit;  // a split is a multiple of this many keys
};

// A recorded step runs the same call on ever more keys, so only the ranges tell how many there are.
int64_t most_keys(const Attention& a) {
  int64_t most = 0;
  for (int64_t token = 0; token < a.B * a.Tq; ++token) {
    const Range range = range_of(a, token / a.Tq, token % a.Tq);
    most = std::max<int64_t>(most, range.stop - range.first);
  }
  return most;
}

Schedule schedule_of(const Attention& a) {
  const int64_t heads = a.B * a.Hk, rows = a.Tq * a.H / a.Hk, keys = most_keys(a);
  const double work = double(heads) * rows * keys * (a.D + a.Dv);
  const int64_t threads = std::clamp<double>(work / 16384, 1, a.threads);
  const auto sets = [&](int64_t size) { return heads * ceil_div(rows, size); };
  const auto splits = [&](int64_t size, int64_t least_keys) {
    if (a.splits) return a.splits;
    const int64_t runs = std::max<int64_t>(ceil_div(keys, least_keys), 1);
    return ceil_div(runs, ceil_div(runs, ceil_div(kTasks, sets(size))));
  };
  if (rows <= Decode::kMostRows) {
    const int64_t block = Decode::block_size(a);
    return {rows, heads, splits(rows, block), threads, block};
  }
  // Larger sets copy the keys less often. Without splits, their size changes no result.
  int64_t size = std::min(round_up(rows, kPanel), Rowset::kMostRows);
  const int64_t parts = a.splits || sets(32) < kTasks ? splits(size, 2 * Prefill::kBlock) : 1;
  while (parts == 1 && size > kPanel && sets(size) < 4 * threads) size = round_up(size / 2, kPanel);
  return {size, sets(size), parts, threads, Prefill::kBlock};
}

// What a thread keeps from one task to the next, as long as they belong to one set.
template <typename Method>
struct alignas(64) Seat {
  Seat() {}  // leaves the arrays uninitialised

  int64_t set = -1;
  Rowset rows;
  std::optional<Method> method;
};

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

template <typename Method>
bool run_tasks(const Attention& a, const Schedule& plan) {
  const int64_t tasks = plan.sets * a.splits, threads = std::min(plan.threads, tasks);
  const int64_t stride = Share::size(a), step = plan.rows * stride;
  const bool is_split = a.splits > 1;
  const Buffer<float> memory((is_split ? tasks : threads) * step);
  std::vector<Counter> finished(is_split ? plan.sets : 0);
  std::vector<Seat<Method>> seats(threads);
  return Pool::run(tasks, threads, [&](int64_t task, int64_t thread) {
    const int64_t set = task / a.splits, split = task % a.splits;
    Seat<Method>& seat = seats[thread];
    const Rowset& rows = seat.rows;
    if (std::exchange(seat.set, set) != set) {
      seat.rows.locate(a, set, plan.rows);
      seat.method.emplace(a, rows);
    }
    const Range keys = rows.hull.part(split, a.splits, plan.unit);
    const Matrix shares{memory + (is_split ? task : thread) * step, stride};
    seat.method->attend(keys, shares, false);
    if (!all_finite(shares, rows.count, a.Dv)) seat.method->attend(keys, shares, true);
    if (is_split && ++finished[set].value < a.splits) return;
    for (int64_t r = 0; r < rows.count; ++r) {
      float* const first = shares[r] - split * step;
      if (is_split) merge(a, first, step);
      write_row(a, rows, r, Share(a, first));
    }
  });
}

bool run_kernel(Attention a) {
  const Schedule plan = schedule_of(a);
  a.splits = plan.splits;
  a.y.prefer_huge_pages(a.B);
  const bool is_few = a.Tq * a.H / a.Hk <= Decode::kMostRows;
  return is_few ? run_tasks<Decode>(a, plan) : run_tasks<Prefill>(a, plan);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Attention, mk::run_kernel)
