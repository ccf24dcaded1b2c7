// The online softmax of one row, which a few neighbouring lanes share.
#include "ranges.h"

namespace mk {

// Stands for the greatest of no scores, where -inf would make NaN.
constant constexpr float kLowest = -3.402823466e38f;

struct Softmax {
  float top;    // the row's greatest score so far
  float total;  // of this lane's weights, each of which is exp(score - top)
};

template <int Lanes>
MK_INLINE float greatest_among(float x) {
  MK_UNROLL
  for (ushort distance = 1; distance < Lanes; distance *= 2)
    x = metal::max(x, simd_shuffle_xor(x, distance));
  return x;
}

// Turns this lane's `Count` products, of the keys from `first` on, into weights. Gives the factor
// by which the row's earlier weights shrink.
template <int Lanes, int Count>
MK_INLINE float weigh(thread Softmax& state, threadgroup float* products, int first, Range seen,
                      float scale, float softcap, float shift) {
  float scores[Count], top = state.top;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) scores[i] = products[i] * scale;
  if (softcap > 0.0f) {
    MK_UNROLL
    for (int i = 0; i < Count; ++i)
      scores[i] = softcap * metal::precise::tanh((scores[i] + shift) / softcap);
  }
  MK_UNROLL
  for (int i = 0; i < Count; ++i) {
    scores[i] = first + i >= seen.start && first + i < seen.stop ? scores[i] : -INFINITY;
    top = metal::max(top, scores[i]);
  }
  top = greatest_among<Lanes>(top);
  const float kept = metal::precise::exp(state.top - top);
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) {
    products[i] = metal::precise::exp(scores[i] - top);
    total += products[i];
  }
  state = Softmax{top, state.total * kept + total};
  return kept;
}

}  // namespace mk
