// A sampler's passes over each row of logits. Neither of them sorts the row.
#include <numeric>
#include <vector>

#include "entry.h"
#include "rowwise/rows.h"

namespace mk {

// The result is `kept`, by `number` or else by `mass`, or it is `token`.
struct Sampling {
  int64_t B, T, V, number, threads;
  double mass, temperature;
  Tensor x, uniform, kept, token;
};

namespace {

bool has_nan(const float* values, int64_t count) {
  Vec found{};
  for (int64_t i = 0; i < count; i += kLanes) {
    found = load(values + i) != load(values + i) ? splat(1) : found;
  }
  return sum(found) > 0;
}

// The first of the largest logits. As in MLX, a NaN counts as larger than any number.
int64_t likeliest(const Logits& row) {
  float top = -INFINITY;
  int64_t index = 0;
  row.in_pieces([&](int64_t first, int64_t count, const float* values) {
    if (std::isnan(top)) return;
    if (has_nan(values, count)) {
      top = NAN;
      index = first + (std::find_if(values, values + count, [](float x) { return x != x; }) - values);
    } else if (const float most = largest(values, count); most > top) {
      top = most;
      index = first + (std::find(values, values + count, most) - values);
    }
  });
  return index;
}

// One pass sums the odds of each piece. Then only the piece that holds the token is searched.
int64_t drawn(const Sampling& a, const Logits& row) {
  const int64_t best = likeliest(row);
  const float top = row.at(best), sharpness = 1 / a.temperature;
  if (!std::isfinite(top)) return best;
  std::vector<double> summed{0.0};
  row.in_pieces([&](int64_t, int64_t count, const float* values) {
    Vec odds{};
    for (int64_t i = 0; i < count; i += kLanes) odds += exp((load(values + i) - top) * sharpness);
    summed.push_back(summed.back() + sum(odds));
  });
  double goal = summed.back() * *reinterpret_cast<const float*>(a.uniform.row(row.b, row.t));
  const int64_t piece = std::upper_bound(summed.begin(), summed.end(), goal) - summed.begin() - 1;
  goal -= summed[piece];
  int64_t token = best;  // rounding may leave the goal unmet, but never gives an impossible token
  const int64_t first = piece * Logits::kPiece, end = std::min(first + Logits::kPiece, a.V);
  for (int64_t i = first; i < end && goal >= 0; ++i) {
    const float odds = std::exp((row.at(i) - top) * sharpness);
    if (odds > 0) token = i;
    goal -= odds;
  }
  return token;
}

// The smallest logit that stays, and how many of those that equal it do.
struct Cut {
  float least;
  int64_t equals;
};

// Logits are tallied in bins by their distance from the largest, and only one bin is sorted.
Cut cut_of(const Sampling& a, const Logits& row) {
  constexpr int kBins = 2048;
  const float top = row.at(likeliest(row));
  if (std::isnan(top)) return {-INFINITY, a.V};  // all stay, so the next step meets the NaN too
  const auto bin_of = [&](float x) {
    const float distance = (top - x) * 32;
    return distance < kBins - 1 ? int(distance) : kBins - 1;
  };
  std::vector<double> tally(kBins);
  row.in_pieces([&](int64_t, int64_t count, const float* values) {
    alignas(64) float weights[Logits::kPiece];
    for (int64_t i = 0; i < count; i += kLanes) {
      store(weights + i, a.number ? splat(1) : exp(load(values + i) - top));
    }
    for (int64_t i = 0; i < count; ++i) tally[bin_of(values[i])] += weights[i];
  });
  double left = a.number ? a.number : a.mass * std::accumulate(tally.begin(), tally.end(), 0.0);
  int bin = 0;
  for (; bin < kBins - 1 && tally[bin] < left; ++bin) left -= tally[bin];

  std::vector<float> members;
  row.in_pieces([&](int64_t, int64_t count, const float* values) {
    const auto is_member = [&](float x) { return bin_of(x) == bin && x > -INFINITY; };
    std::copy_if(values, values + count, std::back_inserter(members), is_member);
  });
  std::sort(members.begin(), members.end(), std::greater<float>());
  Cut cut{-INFINITY, 0};
  for (size_t i = 0; i < members.size() && left > 0; ++i) {
    cut = {members[i], members[i] == cut.least ? cut.equals + 1 : 1};
    left -= a.number ? 1 : std::exp(members[i] - top);
  }
  return a.number ? cut : Cut{cut.least, a.V};
}

void keep_top(const Sampling& a, const Logits& row) {
  Cut cut = cut_of(a, row);
  row.in_pieces([&](int64_t first, int64_t count, float* values) {
    for (int64_t i = 0; i < count; ++i) {
      const bool goes = values[i] == cut.least ? cut.equals-- <= 0 : values[i] < cut.least;
      values[i] = goes ? -INFINITY : values[i];
    }
    a.kept.along(2).write(row.b, row.t, first, count, values);
  });
}

bool run_kernel(const Sampling& a) {
  return in_runs_of_rows(a.B * a.T, a.V, a.threads, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      const Logits row(a.x, a.T, a.V, index);
      if (a.kept.data != nullptr) {
        keep_top(a, row);
      } else {
        *reinterpret_cast<uint32_t*>(a.token.row(row.b, row.t)) =
            a.uniform.data ? drawn(a, row) : likeliest(row);
      }
    }
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Sampling, mk::run_kernel)
