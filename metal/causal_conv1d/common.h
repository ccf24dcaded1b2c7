// What the convolution's kernels share.
//
// Grid: x lane, y simdgroup, z span. A lane owns one channel for kSpan tokens, and keeps its window
// in registers. It warms that up on the K - 1 unmasked tokens next to the span, wherever they lie.
#include "../sequence.h"

namespace mk {

constant constexpr int kHasBias = kFirstOwnFlag;
constant constexpr int kSilu = 2 * kFirstOwnFlag;

constant constexpr int kSpan = 32;

// The token at which to start so that `count` unmasked ones come before `edge`, or the sequence's
// first. With Reverse, likewise from the other side.
template <bool Reverse, typename Mask>
inline int warm_up_from(Place place, Mask mask, int edge, int count) {
  while (count > 0 && (Reverse ? edge + 1 < place.tokens : edge > 0)) {
    edge += Reverse ? 1 : -1;
    count -= int(is_live(place, mask, edge));
  }
  return edge;
}

// The last K - 1 inputs, oldest first, and the taps.
template <int K>
struct Window {
  float inputs[K - 1], taps[K], bias;
};

template <int K, typename Weight, typename Bias, typename State>
inline Window<K> first_window(Place place, Weight weight, Bias bias, State state, size_t C,
                              uint c) {
  Window<K> window;
  window.bias = read_if(has(place, kHasBias), bias, c);
  MK_UNROLL
  for (int k = 0; k < K; ++k) window.taps[k] = static_cast<float>(weight[size_t(c) * K + k]);
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) {
    window.inputs[k] =
        read_if(has(place, kHasState), state, (size_t(place.sequence) * (K - 1) + k) * C + c);
  }
  return window;
}

// The output for the next input, before the activation.
template <int K>
inline float convolve(const thread Window<K>& window, float x) {
  float y = window.bias + window.taps[K - 1] * x;
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) y += window.taps[k] * window.inputs[k];
  return y;
}

template <int K>
inline void shift(thread Window<K>& window, float x) {
  MK_UNROLL
  for (int k = 0; k < K - 2; ++k) window.inputs[k] = window.inputs[k + 1];
  window.inputs[K - 2] = x;
}

// A span without a live token needs no window, unless it hands one on. Skipping its search keeps a
// long masked stretch from being walked once for each of its spans.
template <typename Mask>
inline bool needs_window(Slot slot, Mask mask, bool hands_on) {
  return hands_on || live_bits<kSpan>(slot.place, mask, slot.first) != 0;
}

template <int K, typename Mask, typename Pointer>
inline void warm_up(thread Window<K>& window, Slot slot, Mask mask, Pointer x, size_t C, uint c) {
  for (int t = warm_up_from<false>(slot.place, mask, slot.first, K - 1); t < slot.first; ++t) {
    if (!is_live(slot.place, mask, t)) continue;
    shift(window, static_cast<float>(x[(slot.place.token + t) * C + c]));
  }
}

}  // namespace mk
