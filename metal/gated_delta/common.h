// Where one value head of one sequence finds its data.
#include "../sequence.h"

namespace mk {

constant constexpr int kLogDecay = kFirstOwnFlag;

constant constexpr float kNormEpsilon = 1e-6f;

// A `Place`, with its tracks.
struct Head {
  int tokens;
  int rows;  // Dv
  int flags;
  uint sequence, h, heads;  // heads is Hv
  size_t token;
  Track key;    // q and k
  Track value;  // v and y
  Track gate;   // beta, and scalar gamma
};

template <typename Offsets>
inline Head locate(const constant int* k_shape, const constant int* v_shape, Offsets offsets,
                   int flags, uint sequence, uint h) {
  const uint Hk = k_shape[2], Dk = k_shape[3], Hv = v_shape[2];
  Head head = place_at<Head>(k_shape[1], offsets, flags, Hv, sequence, h);
  head.rows = v_shape[3];
  head.key = Track{(head.token * Hk + h / (Hv / Hk)) * Dk, int(Hk * Dk)};
  head.value = by_head(head, head.rows);
  head.gate = by_head(head, 1);
  return head;
}

struct Span {
  Head head;
  int first;  // at or past head.tokens in an unused slot
};

// The inverse of span_index.
template <int Length, typename Offsets>
inline Span locate_span(const constant int* k_shape, const constant int* v_shape, Offsets offsets,
                        int flags, int sequences, uint slot, uint h) {
  const Slot found = slot_of<Length>(k_shape[1], offsets, flags, sequences, 1, slot);
  return Span{locate(k_shape, v_shape, offsets, flags, found.place.sequence, h), found.first};
}

// Turns values of gamma into linear decays.
template <int Count>
MK_INLINE void make_linear(Head head, thread float* gates) {
  if (!has(head, kLogDecay)) return;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) gates[i] = metal::precise::exp(gates[i]);
}

// The linear decays of a chunk in one channel, and 1 for tokens that are not live. `Width` is Dk
// for per-key gamma, and else 1.
template <int Length, int Width, typename Gamma>
MK_INLINE Run<Length> load_gates(Head head, Gamma gamma, int first, Chunk chunk, int channel) {
  const Track track = by_head(head, Width);
  const auto from = gamma + offset_of(track, first) + (Width == 1 ? 0 : channel);
  const float no_decay = has(head, kLogDecay) ? 0.0f : 1.0f;
  Run<Length> gates;
  MK_UNROLL
  for (int t = 0; t < Length; ++t) gates.at[t] = read_live(from, track.step, chunk, t, no_decay);
  make_linear<Length>(head, gates.at);
  return gates;
}

// The backward pass keeps a state, and a state's gradient, once in this many tokens.
constant constexpr int kSegment = 64;

inline float inverse_norm(float squares) { return metal::precise::rsqrt(squares + kNormEpsilon); }

}  // namespace mk
