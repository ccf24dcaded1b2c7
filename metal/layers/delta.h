// Where a gated delta layer's projections hold their parts, and the formula of its decay.
#include "window.h"

namespace mk {

// The values of `Form`. `ops/layers/delta_inputs.py` describes them.
constant constexpr int kJoined = 0;
constant constexpr int kApart = 1;
constant constexpr int kInterleaved = 2;

struct DeltaLayout {
  Stream q, k, v;
  Columns z, b, a;
};

template <int Form, uint Hk, uint Hv, uint Dk, uint Dv, bool PerKey>
MK_INLINE DeltaLayout delta_layout() {
  constexpr uint keys = Hk * Dk, values = Hv * Dv, all = 2 * keys + values;
  const Columns z = in_one_block(values, 0), b = in_one_block(Hv, 0);
  const Columns a = in_one_block(PerKey ? Hv * Dk : Hv, 0);
  if (Form == kApart) {
    const Stream key = {in_one_block(keys, 0), 0, keys};
    return DeltaLayout{key, key, Stream{z, 0, values}, z, b, a};
  }
  if (Form == kJoined) {
    const Stream q = {in_one_block(all, 0), 0, all}, k = {in_one_block(all, keys), keys, all};
    return DeltaLayout{q, k, Stream{in_one_block(all, 2 * keys), 2 * keys, all}, z, b, a};
  }
  constexpr uint G = Hv / Hk, head = 2 * Dk + 2 * G * Dv, width = Hk * head;
  return DeltaLayout{Stream{Columns{width, 0, Dk, head}, 0, all},
                     Stream{Columns{width, Dk, Dk, head}, keys, all},
                     Stream{Columns{width, 2 * Dk, G * Dv, head}, 2 * keys, all},
                     Columns{width, 2 * Dk + G * Dv, G * Dv, head},
                     Columns{2 * Hv, 0, G, 2 * G},
                     Columns{2 * Hv, G, G, 2 * G}};
}

// `step` includes its bias, and `rate` is negative.
template <bool Bounded>
MK_INLINE float log_decay_of(float step, float rate, float lower_bound) {
  return Bounded ? lower_bound * sigmoid(-rate * step) : rate * softplus(step);
}

}  // namespace mk
