// A whole gated delta layer for up to `Tokens` tokens, from its projections to its gated output.
//
// Grid: x lane, y simdgroup, z row and value head. A threadgroup owns one head, in three phases:
//
// 1. Each thread convolves one channel of q, k or v, or works out one decay.
// 2. `Lanes` lanes share a value row, and keep it in registers through all the tokens:
//    S *= gamma; S += outer(beta (v - S k), k); y = S q. The output takes the place of v.
// 3. A simdgroup norms and gates the output of one token.
#include "delta.h"
#include "step.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Owned = Dk / Lanes, Rows = Groups * 32 / Lanes, Passes = Dv / Rows;
// What threadgroup memory holds for each token, after its queries.
constexpr int kKeys = Dk, kValues = 2 * Dk, kDecays = kValues + Dv;
constexpr int kTasks = kDecays + (PerKey ? Dk : 1), kStride = (kTasks + 3) / 4 * 4;
threadgroup float shared[Tokens * kStride];

const mk::DeltaLayout layout = mk::delta_layout<Form, Hk, Hv, Dk, Dv, PerKey>();
const uint h = thread_position_in_grid.z % Hv, lane = thread_index_in_simdgroup;
const uint index = simdgroup_index_in_threadgroup * 32 + lane;
const mk::Row row = {thread_position_in_grid.z / Hv, Tokens == 1 ? 1 : T, flags};
const mk::Step step = {row, mk::unmasked_bits<Tokens>(row, mask, 0), kStride};

// The state is most of the traffic, so its loads start first.
const uint own_row = index / Lanes, own_run = index % Lanes * 4;
const size_t state_at = size_t(thread_position_in_grid.z) * (Dv * Dk) + (own_row * Dk + own_run);
float S[Passes][Owned] = {};
if ((flags & mk::kStateGiven) != 0) {
  MK_UNROLL
  for (int p = 0; p < Passes; ++p) {
    mk::load_fours<Owned, Lanes>(S[p], state + state_at + p * Rows * Dk);
  }
}

const uint first_key = h / (Hv / Hk) * Dk;
const bool leads = h % (Hv / Hk) == 0;  // the first value head of its key head
MK_UNROLL
for (int round = 0; round < kTasks; round += Groups * 32) {
  const int task = round + index;
  threadgroup float* to = shared + task;
  if (task < kKeys) {
    mk::convolve_step<Tokens, K, false>(step, layout.q, first_key + task, q, q_weight, q_weight,
                                        q_window, to, leads, new_q_window);
  } else if (task < kValues) {
    mk::convolve_step<Tokens, K, false>(step, layout.k, first_key + task - kKeys, k, k_weight,
                                        k_weight, k_window, to, leads, new_k_window);
  } else if (task < kDecays) {
    mk::convolve_step<Tokens, K, false>(step, layout.v, h * Dv + task - kValues, v, v_weight,
                                        v_weight, v_window, to, true, new_v_window);
  } else if (task < kTasks) {
    const uint c = PerKey ? h * Dk + task - kDecays : h;
    const float rate = mk::decay_rate(A_log, h), bias = static_cast<float>(dt_bias[c]);
    MK_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const size_t at = mk::element_at(row, mk::existing(step, t), layout.a, c);
      const float raw = static_cast<float>(a[at]) + bias;
      to[t * kStride] = metal::precise::exp(mk::log_decay_of<Bounded>(raw, rate, lower_bound));
    }
  }
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);

for (int t = 0; t < row.tokens; ++t) {
  if (!mk::has_bit(step.live, t)) continue;
  threadgroup float* token = shared + t * kStride;
  const float beta =
      beta_scale * mk::sigmoid(static_cast<float>(b[mk::element_at(row, t, layout.b, h)]));
  float factors[Owned];  // the decays, then the keys, and then the queries
  if (PerKey) mk::load_fours<Owned, Lanes>(factors, token + kDecays + own_run);
  MK_UNROLL
  for (int i = 0; i < Passes * Owned; ++i) {
    S[i / Owned][i % Owned] *= PerKey ? factors[i % Owned] : token[kDecays];
  }

  mk::load_fours<Owned, Lanes>(factors, token + kKeys + own_run);
  const float key_norm =
      metal::precise::rsqrt(mk::shared_dot<Owned, Lanes>(factors, factors) + 1e-6f);
  MK_UNROLL
  for (int p = 0; p < Passes; ++p) {
    const float recalled = key_norm * mk::shared_dot<Owned, Lanes>(S[p], factors);
    const float update = beta * key_norm * (token[kValues + p * Rows + own_row] - recalled);
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) S[p][i] += update * factors[i];
  }

  mk::load_fours<Owned, Lanes>(factors, token + own_run);
  const float query_norm =
      metal::precise::rsqrt(Dk * (mk::shared_dot<Owned, Lanes>(factors, factors) + 1e-6f));
  float outputs[Passes];
  MK_UNROLL
  for (int p = 0; p < Passes; ++p) {
    outputs[p] = query_norm * mk::shared_dot<Owned, Lanes>(S[p], factors);
  }
  if (own_run == 0) {
    MK_UNROLL
    for (int p = 0; p < Passes; ++p) token[kValues + p * Rows + own_row] = outputs[p];
  }
}
MK_UNROLL
for (int p = 0; p < Passes; ++p) {
  mk::store_fours<Owned, Lanes>(S[p], new_state + state_at + p * Rows * Dk);
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);

MK_UNROLL
for (int round = 0; round < Tokens; round += Groups) {
  const int t = round + simdgroup_index_in_threadgroup;
  if (t >= row.tokens) return;
  const threadgroup float* outputs = shared + t * kStride + kValues;
  float squares = 0.0f;
  MK_UNROLL
  for (uint first = 0; first < Dv; first += 32) {
    const float output = outputs[metal::min(first + lane, uint(Dv - 1))];
    squares += first + lane < Dv ? output * output : 0.0f;
  }
  const float norm = metal::precise::rsqrt(simd_sum(squares) / Dv + eps);
  MK_UNROLL
  for (uint first = 0; first < Dv; first += 128) {
    const uint c = first + 4 * lane;
    if (c >= Dv) continue;
    float gates[4], weights[4], gated[4];
    mk::load_floats<4>(gates, z + mk::element_at(row, t, layout.z, h * Dv + c));
    mk::load_floats<4>(weights, norm_weight + c);
    MK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float gate = SiluGate ? mk::silu(gates[i]) : mk::sigmoid(gates[i]);
      const float output = outputs[c + i] * norm * weights[i] * gate;
      gated[i] = mk::has_bit(step.live, t) ? output : 0.0f;
    }
    mk::store_floats<4>(gated, y + mk::token_at(row, t, Hv * Dv) + (h * Dv + c));
  }
}
