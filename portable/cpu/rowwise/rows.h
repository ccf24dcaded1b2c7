// Shares rows among threads, and reads a long row in pieces that stay in the cache.
#pragma once

#include <cmath>

#include "functions.h"
#include "pool.h"
#include "tensor.h"

namespace mk {

// Calls visit(first, end) with runs of the rows below `count`. Each has `width` numbers.
template <typename Visit>
bool in_runs_of_rows(int64_t count, int64_t width, int64_t threads, Visit visit) {
  constexpr int64_t kNumbersInTask = 16384;
  const int64_t run = ceil_div(kNumbersInTask, width);
  return Pool::run(ceil_div(count, run), threads, [&](int64_t task, int64_t) {
    visit(task * run, std::min(count, (task + 1) * run));
  });
}

// One token's row of an array of [B, T, V].
class Logits {
 public:
  static constexpr int64_t kPiece = 1024;

  Logits(const Tensor& x, int64_t T, int64_t V, int64_t row)
      : b(row / T), t(row % T), x_(x.along(2)), V_(V) {}

  // Calls visit(first, count, values) for each piece. Minus infinity pads it to whole vectors.
  template <typename Visit>
  void in_pieces(Visit visit) const {
    alignas(64) float values[kPiece];
    for (int64_t first = 0; first < V_; first += kPiece) {
      const int64_t count = std::min(kPiece, V_ - first);
      x_.read(b, t, first, count, values);
      std::fill(values + count, values + round_up(count, kLanes), -INFINITY);
      visit(first, count, values);
    }
  }

  float at(int64_t index) const {
    float value;
    x_.read(b, t, index, 1, &value);
    return value;
  }

  const int64_t b, t;

 private:
  const Tensor x_;
  const int64_t V_;
};

// The largest of a piece's numbers. It passes over NaN.
inline float largest(const float* values, int64_t count) {
  Vec most = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes) {
    most = load(values + i) > most ? load(values + i) : most;
  }
  float top = most[0];
  for (int i = 1; i < kLanes; ++i) top = std::max(top, most[i]);
  return top;
}

// The sum of exp(x - top) over a row, where `top` is its largest finite number.
struct Softmax {
  explicit Softmax(const Logits& row) {
    row.in_pieces([&](int64_t, int64_t count, const float* values) {
      const float next = std::clamp(largest(values, count), top, 3e38f);
      Vec added{};
      for (int64_t i = 0; i < count; i += kLanes) added += exp(load(values + i) - next);
      total = total * std::exp(double(top) - next) + sum(added);
      top = next;
    });
  }

  float top = -3e38f;
  double total = 0;
};

}  // namespace mk
