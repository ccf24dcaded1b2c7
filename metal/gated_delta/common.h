// Where one value head of one sequence finds its data.
#include "../sequence.h"

namespace mk {

constant constexpr int kLogDecay = kFirstOwnFlag;

constant constexpr float kNormEpsilon = 1e-6f;

// Offsets, in elements, of the head's first token, and steps from one token to the next.
struct Head {
  int tokens;
  int rows;  // Dv
  int flags;
  uint sequence, h, heads;  // heads is Hv
  size_t token;
  size_t key, key_step;      // q and k
  size_t value, value_step;  // v and y
  size_t gate, gate_step;    // beta; times Dk for per-key gamma
  size_t state;
};

// `index` counts the heads of all sequences.
template <typename Offsets>
inline Head locate(const constant int* k_shape, const constant int* v_shape, Offsets offsets,
                   int flags, uint index) {
  const size_t Dk = k_shape[3], Dv = v_shape[3];
  const uint Hk = k_shape[2], Hv = v_shape[2];
  Head head = place_of<Head>(k_shape[1], offsets, flags, Hv, index);
  head.rows = v_shape[3];
  head.key = (head.token * Hk + head.h / (Hv / Hk)) * Dk;
  head.key_step = Hk * Dk;
  head.value = (head.token * Hv + head.h) * Dv;
  head.value_step = Hv * Dv;
  head.gate = head.token * Hv + head.h;
  head.gate_step = Hv;
  head.state = index * Dv * Dk;
  return head;
}

struct Span {
  Head head;
  int first;  // at or past head.tokens in an unused slot
};

// The inverse of span_index.
template <int Length, typename Offsets>
inline Span locate_span(const constant int* k_shape, const constant int* v_shape, Offsets offsets,
                        int flags, int sequences, uint index) {
  const Slot slot = slot_of<Length>(k_shape[1], offsets, flags, sequences, v_shape[2], index);
  const uint head = slot.place.sequence * slot.place.heads + slot.place.h;
  return Span{locate(k_shape, v_shape, offsets, flags, head), slot.first};
}

// The linear decay of token t. `Width` is Dk for per-key gamma, and else 1.
template <int Width, typename Gamma>
inline float decay_at(Head head, Gamma gamma, int t, int channel) {
  const float stored =
      static_cast<float>(gamma[(head.gate + t * head.gate_step) * Width + channel]);
  return (head.flags & kLogDecay) != 0 ? metal::precise::exp(stored) : stored;
}

// The backward pass keeps a state, and a state's gradient, once in this many tokens.
constant constexpr int kSegment = 64;

inline float inverse_norm(float squares) { return metal::precise::rsqrt(squares + kNormEpsilon); }

}  // namespace mk
