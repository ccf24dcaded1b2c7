// Where one value head finds its data. The grid's z counts the heads of all batch rows.
#include "../basics.h"

namespace mk {

// Bits of the `flags` input. They are read at run time, so they cost no further compile.
constant constexpr int kLogDecay = 1;
constant constexpr int kHasState = 2;
constant constexpr int kHasMask = 4;

constant constexpr float kNormEpsilon = 1e-6f;

// Offsets, in elements, of the head's first token, and steps from one token to the next.
struct Head {
  int tokens;
  int rows;  // Dv
  int flags;
  size_t mask;
  size_t key, key_step;      // q and k
  size_t value, value_step;  // v and y
  size_t gate, gate_step;    // beta; times Dk for per-key gamma
  size_t state;
};

inline Head locate(const constant int* k_shape, const constant int* v_shape, uint index, int flags) {
  const size_t T = k_shape[1], Dk = k_shape[3], Dv = v_shape[3];
  const uint Hk = k_shape[2], Hv = v_shape[2];
  const uint hv = index % Hv, hk = hv / (Hv / Hk);
  const size_t first = (index / Hv) * T;
  Head head;
  head.tokens = k_shape[1];
  head.rows = v_shape[3];
  head.flags = flags;
  head.mask = first;
  head.key = (first * Hk + hk) * Dk;
  head.key_step = Hk * Dk;
  head.value = (first * Hv + hv) * Dv;
  head.value_step = Hv * Dv;
  head.gate = first * Hv + hv;
  head.gate_step = Hv;
  head.state = index * Dv * Dk;
  return head;
}

template <typename Mask>
inline bool is_live(Head head, Mask mask, int t) {
  return t < head.tokens && ((head.flags & kHasMask) == 0 || mask[head.mask + t]);
}

// Bit i is set if token `first + i` exists and is not masked.
template <int Count, typename Mask>
inline uint live_bits(Head head, Mask mask, int first) {
  uint bits = 0;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) bits |= uint(is_live(head, mask, first + i)) << i;
  return bits;
}

// The linear decay of token t. `Width` is Dk for per-key gamma, and else 1.
template <int Width, typename Gamma>
inline float decay_at(Head head, Gamma gamma, int t, int channel) {
  const float stored = static_cast<float>(gamma[(head.gate + t * head.gate_step) * Width + channel]);
  return (head.flags & kLogDecay) != 0 ? metal::precise::exp(stored) : stored;
}

inline float inverse_norm(float squares) { return metal::precise::rsqrt(squares + kNormEpsilon); }

}  // namespace mk
