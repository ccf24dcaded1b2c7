// The log-sum-exp of each row of logits, less the logit of any target, and its gradient.
#include "entry.h"
#include "rowwise/rows.h"

namespace mk {

// With `dy` the result is dx, and without it y.
struct Logsumexp {
  int64_t B, T, V, threads;
  Tensor x, targets, dy, y, dx;
};

namespace {

constexpr int64_t kNoTarget = -1, kBadTarget = -2;

// The index of the row's target. A negative one counts from the end.
int64_t target_of(const Logsumexp& a, const Logits& row) {
  if (a.targets.data == nullptr) return kNoTarget;
  const int64_t given = *reinterpret_cast<const int32_t*>(a.targets.row(row.b, row.t));
  if (given < -a.V || given >= a.V) return kBadTarget;
  return given < 0 ? given + a.V : given;
}

void forward(const Logsumexp& a, const Logits& row) {
  const Softmax softmax(row);
  const int64_t target = target_of(a, row);
  const float chosen = target == kNoTarget ? 0 : target == kBadTarget ? NAN : row.at(target);
  const float y = std::log(softmax.total) + (double(softmax.top) - chosen);
  a.y.write(row.b, row.t, 0, 1, &y);
}

void backward(const Logsumexp& a, const Logits& row) {
  const Softmax softmax(row);
  const int64_t target = target_of(a, row);
  float dy;
  a.dy.read(row.b, row.t, 0, 1, &dy);
  const float factor = target == kBadTarget && dy != 0 ? NAN : dy / softmax.total;
  row.in_pieces([&](int64_t first, int64_t count, float* values) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(values + i, exp(load(values + i) - softmax.top) * factor);
    }
    if (first <= target && target < first + count) values[target - first] -= dy;
    a.dx.along(2).write(row.b, row.t, first, count, values);
  });
}

bool run_kernel(const Logsumexp& a) {
  a.dx.prefer_huge_pages(a.B);
  return in_runs_of_rows(a.B * a.T, a.V, a.threads, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      (a.dy.data ? backward : forward)(a, Logits(a.x, a.T, a.V, index));
    }
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Logsumexp, mk::run_kernel)
