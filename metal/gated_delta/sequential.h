// What the kernels that go token by token share. `Lanes` lanes hold one value row of the state.
#include "../shares.h"
#include "common.h"

namespace mk {

// The linear decay of token t in each of a lane's channels.
template <int Dk, int Lanes, bool PerKey, typename Gamma>
MK_INLINE Share<Dk, Lanes> load_decays(Head head, Gamma gamma, int t, int part) {
  typedef Share<Dk, Lanes> Result;
  Result decays;
  if (PerKey) {
    decays = load_share<Dk, Lanes>(gamma + offset_of(by_head(head, Dk), t), part);
    make_linear<Result::kCount>(head, decays.at);
    return decays;
  }
  float shared = static_cast<float>(gamma[offset_of(head.gate, t)]);
  make_linear<1>(head, &shared);
  MK_UNROLL
  for (int i = 0; i < Result::kCount; ++i) decays.at[i] = shared;
  return decays;
}

template <int Dk, int Lanes>
MK_INLINE void apply_decays(thread Share<Dk, Lanes>& S, Share<Dk, Lanes> decays) {
  MK_UNROLL
  for (int i = 0; i < Share<Dk, Lanes>::kCount; ++i) S.at[i] *= decays.at[i];
}

template <int Dk, int Lanes>
MK_INLINE float inverse_norm_of(Share<Dk, Lanes> x) {
  return inverse_norm(group_sum<Lanes>(partial_dot(x, x)));
}

}  // namespace mk
