// The arguments of the gated delta rule's CPU kernel. `gated_delta.py` packs the same words.
#pragma once

#include "tensor.h"

namespace mk {

struct GatedDelta {
  Tensor q, k, v, gamma, beta, state, mask;
  Tensor y, new_state;  // new_state is float32, and may be the same memory as state
  int64_t B, T, Hk, Hv, Dk, Dv;
  int64_t per_key, log_decay, qk_l2norm, threads;
  double scale;
};

}  // namespace mk

// Returns false if memory ran out.
extern "C" __attribute__((visibility("default"))) bool mk_gated_delta(const mk::GatedDelta* args);
