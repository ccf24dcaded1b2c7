// Where one value head of one sequence finds its data.
//
// A sequence is a batch row, or a packed part of the only row. Tokens are counted across them all.
#include "../basics.h"

namespace mk {

// Bits of the `flags` input. They are read at run time, so they cost no further compile.
constant constexpr int kLogDecay = 1;
constant constexpr int kHasState = 2;
constant constexpr int kHasMask = 4;
constant constexpr int kPacked = 8;

constant constexpr float kNormEpsilon = 1e-6f;

// Offsets, in elements, of the head's first token, and steps from one token to the next.
struct Head {
  int tokens;
  int rows;  // Dv
  int flags;
  uint sequence, hv, heads;  // heads is Hv
  size_t token;
  size_t key, key_step;      // q and k
  size_t value, value_step;  // v and y
  size_t gate, gate_step;    // beta; times Dk for per-key gamma
  size_t state;
};

template <typename Offsets>
inline size_t first_token(const constant int* k_shape, Offsets offsets, int flags, uint sequence) {
  return (flags & kPacked) != 0 ? size_t(offsets[sequence]) : size_t(sequence) * k_shape[1];
}

// `index` counts the heads of all sequences.
template <typename Offsets>
inline Head locate(const constant int* k_shape, const constant int* v_shape, Offsets offsets,
                   int flags, uint index) {
  const size_t Dk = k_shape[3], Dv = v_shape[3];
  const uint Hk = k_shape[2], Hv = v_shape[2];
  Head head;
  head.sequence = index / Hv;
  head.hv = index % Hv;
  head.heads = Hv;
  head.token = first_token(k_shape, offsets, flags, head.sequence);
  head.tokens = int(first_token(k_shape, offsets, flags, head.sequence + 1) - head.token);
  head.rows = v_shape[3];
  head.flags = flags;
  head.key = (head.token * Hk + head.hv / (Hv / Hk)) * Dk;
  head.key_step = Hk * Dk;
  head.value = (head.token * Hv + head.hv) * Dv;
  head.value_step = Hv * Dv;
  head.gate = head.token * Hv + head.hv;
  head.gate_step = Hv;
  head.state = index * Dv * Dk;
  return head;
}

// Scratch for spans of `Length` tokens is laid out as [slot][head]. A sequence's spans start at
// slot token / Length + sequence, which needs no running sum and leaves at most one slot unused.
template <int Length>
inline size_t span_index(Head head, int t) {
  return (head.token / Length + head.sequence + t / Length) * head.heads + head.hv;
}

struct Span {
  Head head;
  int first;  // at or past head.tokens in an unused slot
};

// The inverse of span_index.
template <int Length, typename Offsets>
inline Span locate_span(const constant int* k_shape, const constant int* v_shape, Offsets offsets,
                        int flags, int sequences, uint index) {
  const uint Hv = v_shape[2], slot = index / Hv;
  uint low = 0, high = sequences;
  while (high - low > 1) {
    const uint middle = (low + high) / 2;
    const bool reached = first_token(k_shape, offsets, flags, middle) / Length + middle <= slot;
    low = reached ? middle : low;
    high = reached ? high : middle;
  }
  const Head head = locate(k_shape, v_shape, offsets, flags, low * Hv + index % Hv);
  return Span{head, int(slot - (head.token / Length + low)) * Length};
}

template <typename Mask>
inline bool is_live(Head head, Mask mask, int t) {
  return t < head.tokens && ((head.flags & kHasMask) == 0 || mask[head.token + t]);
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
  const float stored =
      static_cast<float>(gamma[(head.gate + t * head.gate_step) * Width + channel]);
  return (head.flags & kLogDecay) != 0 ? metal::precise::exp(stored) : stored;
}

// The backward pass keeps a state, and a state's gradient, once in this many tokens.
constant constexpr int kSegment = 64;

inline float inverse_norm(float squares) { return metal::precise::rsqrt(squares + kNormEpsilon); }

}  // namespace mk
