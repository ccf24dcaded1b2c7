// A router's scores, its choice of experts and their weights.
//
// A simdgroup takes one token, and lane l holds the experts l, l + 32 and so on. Each round takes
// the best expert that is left, and lane r keeps the winner of round r.

#include "../basics.h"

namespace mk {

constant constexpr int kSoftmax = 0;
constant constexpr int kSigmoid = 1;
constant constexpr int kLogits = 2;

// Every expert's key lies within this size, so a lower number can mark one that is gone.
constant constexpr float kLargestKey = 3.4e38f;
constant constexpr float kGone = -3.402e38f;

// A NaN counts as the largest.
inline float key_of(float score) {
  return score < kLargestKey ? metal::max(score, -kLargestKey) : kLargestKey;
}

template <int Slots>
MK_INLINE float largest_of_all(Run<Slots> values) {
  float most = values.at[0];
  MK_UNROLL
  for (int i = 1; i < Slots; ++i) most = metal::max(most, values.at[i]);
  return simd_max(most);
}

struct Winner {
  int expert;
  float key;
};

// Finds the largest key of all lanes, and marks it as gone.
template <int Slots>
MK_INLINE Winner take_best(thread Run<Slots>& keys, int lane, bool last_wins) {
  const float key = largest_of_all(keys), direction = last_wins ? 1.0f : -1.0f;
  Run<Slots> places;
  MK_UNROLL
  for (int i = 0; i < Slots; ++i) {
    places.at[i] = keys.at[i] == key ? direction * static_cast<float>(32 * i + lane) : kGone;
  }
  const int expert = static_cast<int>(direction * largest_of_all(places));
  MK_UNROLL
  for (int i = 0; i < Slots; ++i) keys.at[i] = 32 * i + lane == expert ? kGone : keys.at[i];
  return Winner{expert, key};
}

// Sets the keys outside the best groups to zero. Lane g ranks group g.
template <int Slots>
MK_INLINE void keep_groups(thread Run<Slots>& keys, int lane, int size, int groups, int kept) {
  float merit = 0.0f;
  MK_NO_UNROLL
  for (int group = 0; group < groups; ++group) {
    Run<Slots> members;
    MK_UNROLL
    for (int i = 0; i < Slots; ++i) {
      const uint place = static_cast<uint>(32 * i + lane - group * size);
      members.at[i] = place < static_cast<uint>(size) ? keys.at[i] : kGone;
    }
    const float best = take_best(members, lane, false).key;
    const float pair = best + largest_of_all(members);
    merit = lane == group ? pair : merit;
  }
  float ahead = 0.0f;
  MK_NO_UNROLL
  for (int group = 0; group < groups; ++group) {
    const float other = simd_shuffle(merit, static_cast<ushort>(group));
    ahead += (group > lane ? other >= merit : other > merit) ? 1.0f : 0.0f;
  }
  MK_UNROLL
  for (int i = 0; i < Slots; ++i) {
    const int group = (32 * i + lane) / size;
    const float rank = simd_shuffle(ahead, static_cast<ushort>(group % 32));
    const bool is_dropped = (group < groups) & (rank >= static_cast<float>(kept));
    keys.at[i] = is_dropped ? 0.0f : keys.at[i];
  }
}

// Slots past the last expert hold copies of it, which must not count in the sum.
template <int Slots>
MK_INLINE Run<Slots> softmax(Run<Slots> logits, int lane, int experts) {
  const float top = largest_of_all(logits);
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < Slots; ++i) {
    logits.at[i] = metal::precise::exp(logits.at[i] - top);
    total += 32 * i + lane < experts ? logits.at[i] : 0.0f;
  }
  const float share = 1.0f / simd_sum(total);
  MK_UNROLL
  for (int i = 0; i < Slots; ++i) logits.at[i] *= share;
  return logits;
}

}  // namespace mk

// ---- Kernel body. The template has Slots, Scoring, HasBias and Score.

const int lane = static_cast<int>(thread_index_in_simdgroup);
const size_t token = thread_position_in_grid.y;

mk::Run<Slots> scores, keys;
MK_UNROLL
for (int i = 0; i < Slots; ++i) {
  const int expert = metal::min(32 * i + lane, experts - 1);
  scores.at[i] = static_cast<float>(x[token * experts + expert]);
  keys.at[i] = HasBias ? static_cast<float>(bias[expert]) : 0.0f;
}
if (Scoring == mk::kSoftmax) scores = mk::softmax(scores, lane, experts);
MK_UNROLL
for (int i = 0; i < Slots; ++i) {
  const float score = Scoring == mk::kSigmoid ? mk::sigmoid(scores.at[i]) : scores.at[i];
  scores.at[i] = static_cast<float>(static_cast<Score>(score));
  const float key = mk::key_of(scores.at[i] + keys.at[i]);
  keys.at[i] = 32 * i + lane < experts ? key : mk::kGone;
}
if (kept_groups < groups) mk::keep_groups(keys, lane, experts / groups, groups, kept_groups);

int chosen = 0;
float weight = 0.0f;
MK_NO_UNROLL
for (int turn = 0; turn < top_k; ++turn) {
  const int expert = mk::take_best(keys, lane, last_wins).expert;
  float own = 0.0f;
  MK_UNROLL
  for (int i = 0; i < Slots; ++i) own = 32 * i + lane == expert ? scores.at[i] : own;
  const float score = simd_shuffle(own, static_cast<ushort>(expert % 32));
  chosen = lane == turn ? expert : chosen;
  weight = lane == turn ? score : weight;
}

const bool has_choice = lane < top_k;
if (Scoring == mk::kLogits) {
  const float first = simd_shuffle(weight, ushort(0));
  const float odds = metal::precise::exp(weight - simd_max(has_choice ? weight : first));
  weight = has_choice ? odds : 0.0f;
}
if (normalises || Scoring == mk::kLogits) weight /= simd_sum(weight) + 1e-20f;
if (has_choice) {
  indices[token * top_k + lane] = static_cast<uint>(chosen);
  weights[token * top_k + lane] = static_cast<Score>(weight * scale);
}
