// The arguments of the gated delta rule's CPU kernels. `gated_delta.py` packs the same words.
#pragma once

#include "tensor.h"

namespace mk {

struct GatedDeltaInputs {
  int64_t B, T, Hk, Hv, Dk, Dv;
  int64_t N;  // sequences in each batch row: 1 unless there are offsets
  int64_t per_key, log_decay, qk_l2norm, threads;
  double scale;
  Tensor q, k, v, gamma, beta, state, mask, offsets;
};

struct GatedDelta : GatedDeltaInputs {
  Tensor y, new_state;  // new_state is float32, and may be the same memory as state
};

// d_decay is the gradient of the linear decay. All but dv are float32. qk_l2norm is not applied.
struct GatedDeltaBackward : GatedDeltaInputs {
  Tensor dy, d_new_state;
  Tensor dq, dk, dv, d_decay, d_beta, d_state;
};

}  // namespace mk

// Each returns false if memory ran out.
MK_EXPORT bool mk_gated_delta(const mk::GatedDelta* args);
MK_EXPORT bool mk_gated_delta_backward(const mk::GatedDeltaBackward* args);
