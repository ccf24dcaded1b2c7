// A router's scores, its choice of experts and their weights, for one token after another.
#include <algorithm>
#include <numeric>
#include <vector>

#include "entry.h"
#include "rowwise/rows.h"

namespace mk {

struct Router {
  int64_t B, T, E, top_k, scoring, normalises, last_wins, groups, kept_groups, threads;
  double scale;
  Tensor x, bias, indices, weights;
};

namespace {

enum Scoring { kSoftmax, kSigmoid, kLogits };

using Floats = std::vector<float>;

void take_softmax(Floats& x) {
  const float top = *std::max_element(x.begin(), x.end());
  for (float& value : x) value = std::exp(value - top);
  const float share = 1 / std::accumulate(x.begin(), x.end(), 0.0);
  for (float& value : x) value *= share;
}

// They are rounded to the dtype of the weights.
Floats scores_of(const Router& a, int64_t b, int64_t t) {
  Floats scores(a.E);
  a.x.along(2).read(b, t, 0, a.E, scores.data());
  if (a.scoring == kSoftmax) take_softmax(scores);
  for (float& score : scores) {
    if (a.scoring == kSigmoid) score = 1 / (1 + std::exp(-score));
    if (a.weights.dtype == Dtype::kBfloat16) score = float(Bfloat16(score));
    if (a.weights.dtype == Dtype::kFloat16) score = float(Float16(score));
  }
  return scores;
}

// Every place among the keys, with the `count` best in front and in their order.
std::vector<uint32_t> best_first(const Floats& keys, int64_t count, bool last_wins) {
  std::vector<uint32_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](uint32_t i, uint32_t j) {
    return keys[i] != keys[j] ? keys[i] > keys[j] : last_wins ? i > j : i < j;
  });
  return order;
}

// A NaN counts as the largest.
float key_of(float score) { return std::isnan(score) ? INFINITY : score; }

void keep_groups(const Router& a, Floats& keys) {
  const int64_t size = a.E / a.groups;
  Floats merits(a.groups);
  for (int64_t group = 0; group < a.groups; ++group) {
    const auto members = keys.begin() + group * size;
    float best[2];
    std::partial_sort_copy(members, members + size, best, best + 2, std::greater<float>());
    merits[group] = key_of(best[0] + best[1]);
  }
  const auto order = best_first(merits, a.kept_groups, true);
  for (int64_t rank = a.kept_groups; rank < a.groups; ++rank) {
    std::fill_n(keys.begin() + order[rank] * size, size, 0.0f);
  }
}

void route(const Router& a, int64_t b, int64_t t) {
  const Floats scores = scores_of(a, b, t);
  Floats keys(a.E), weights(a.top_k);
  if (a.bias.data != nullptr) a.bias.along(0).read(0, 0, 0, a.E, keys.data());
  for (int64_t i = 0; i < a.E; ++i) keys[i] = key_of(scores[i] + keys[i]);
  if (a.kept_groups < a.groups) keep_groups(a, keys);

  const auto order = best_first(keys, a.top_k, a.last_wins);
  for (int64_t k = 0; k < a.top_k; ++k) {
    *reinterpret_cast<uint32_t*>(a.indices.row(b, t, k)) = order[k];
    weights[k] = scores[order[k]];
  }
  if (a.scoring == kLogits) take_softmax(weights);
  const double total = a.normalises ? std::accumulate(weights.begin(), weights.end(), 1e-20) : 1;
  for (float& weight : weights) weight *= a.scale / total;
  a.weights.along(2).write(b, t, 0, a.top_k, weights.data());
}

bool run_kernel(const Router& a) {
  return in_runs_of_rows(a.B * a.T, a.E, a.threads, [&](int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) route(a, token / a.T, token % a.T);
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Router, mk::run_kernel)
