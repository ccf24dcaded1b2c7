// What the convolution's kernels share.
//
// Grid: x lane, y simdgroup, z span. A lane owns `Width` neighbouring channels for kSpan tokens,
// and keeps their window in registers. It warms that up on the K - 1 unmasked tokens next to the
// span, wherever they lie.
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

// a * b + c in each channel.
template <int Width>
MK_INLINE Run<Width> multiply_add(Run<Width> a, Run<Width> b, Run<Width> c) {
  MK_UNROLL
  for (int i = 0; i < Width; ++i) c.at[i] += a.at[i] * b.at[i];
  return c;
}

// A lane's channels at the four tokens of a chunk, which lie `step` apart.
template <int Width, typename Pointer>
MK_INLINE void load_four(thread Run<Width>* to, Pointer from, int step, Chunk chunk) {
  MK_UNROLL
  for (int j = 0; j < 4; ++j) to[j] = load_run<Width>(from + token_to_read(chunk, j) * step);
}

// The taps of the channels from c on. `weight` is [C][K], so they are one run.
template <int K, int Width, typename Weight>
MK_INLINE void load_taps(thread Run<Width>* taps, Weight weight, int c) {
  const auto run = load_run<Width * K>(weight + c * K);
  MK_UNROLL
  for (int i = 0; i < Width * K; ++i) taps[i % K].at[i / K] = run.at[i];
}

// Where a sequence's state, of [K - 1][C], has channel c of its oldest input.
template <int K>
inline size_t state_of(Place place, int C, int c) {
  return size_t(place.sequence) * ((K - 1) * C) + c;
}

// The last K - 1 inputs, oldest first, and the taps.
template <int K, int Width>
struct Window {
  Run<Width> inputs[K - 1], taps[K], bias;
};

template <int K, int Width, typename Weight, typename Bias, typename State>
MK_INLINE Window<K, Width> first_window(Place place, Weight weight, Bias bias, State state, int C,
                                        int c) {
  Window<K, Width> window = {};
  load_taps<K>(window.taps, weight, c);
  if (has(place, kHasBias)) window.bias = load_run<Width>(bias + c);
  if (!has(place, kHasState)) return window;
  const auto oldest = state + state_of<K>(place, C, c);
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) window.inputs[k] = load_run<Width>(oldest + k * C);
  return window;
}

// The output for the next input, before the activation.
template <int K, int Width>
MK_INLINE Run<Width> convolve(const thread Window<K, Width>& window, Run<Width> x) {
  Run<Width> y = multiply_add(window.taps[K - 1], x, window.bias);
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) y = multiply_add(window.taps[k], window.inputs[k], y);
  return y;
}

template <int K, int Width>
MK_INLINE void shift(thread Window<K, Width>& window, Run<Width> x) {
  MK_UNROLL
  for (int k = 0; k < K - 2; ++k) window.inputs[k] = window.inputs[k + 1];
  window.inputs[K - 2] = x;
}

// A span without a live token needs no window, unless it hands one on. Skipping its search keeps a
// long masked stretch from being walked once for each of its spans.
template <typename Mask>
inline bool needs_window(Slot slot, Mask mask, bool hands_on) {
  return hands_on || chunk_at<kSpan>(slot.place, mask, slot.first).live != 0;
}

// `x` points at the lane's first channel.
template <int K, int Width, typename Mask, typename Pointer>
MK_INLINE void warm_up(thread Window<K, Width>& window, Slot slot, Mask mask, Pointer x,
                       Track track) {
  for (int t = warm_up_from<false>(slot.place, mask, slot.first, K - 1); t < slot.first; ++t) {
    if (is_live(slot.place, mask, t)) shift(window, load_run<Width>(x + offset_of(track, t)));
  }
}

}  // namespace mk
