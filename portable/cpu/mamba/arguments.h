// The arguments of the selective scan's and SSD's CPU kernels. `arguments.py` has their schemas.
#pragma once

#include "functions.h"
#include "sequence.h"

namespace mk {

struct MambaInputs : Batch {
  int64_t H, P, N;             // the scan's channels count as H heads of size 1
  int64_t B_groups, C_groups;  // 0 for a constant one
  int64_t unit;                // consecutive heads that read the same B and C
  int64_t slab;                // the most of them in one task
  int64_t dt_softplus;
  double dt_min, dt_max;
  Tensor x, dt, A, B, C, D, z, dt_bias, state;

  int64_t slabs() const { return H / unit * ceil_div(unit, slab); }

  // `raw` includes the bias.
  Vec time_step(Vec raw) const {
    return at_most(at_least(dt_softplus ? softplus(raw) : raw, dt_min), dt_max);
  }

  Vec time_step_slope(Vec raw) const {
    const Vec dt = dt_softplus ? softplus(raw) : raw, slope = dt_softplus ? sigmoid(raw) : splat(1);
    return (dt < float(dt_min)) | (dt > float(dt_max)) ? Vec{} : slope;
  }
};

struct Mamba : MambaInputs {
  Tensor y, new_state;  // new_state is float32, and may be the same memory as state
};

// Sums are left to the caller, so that they have a fixed order. dA, dD, d_bias and a constant B's
// or C's gradient have a row for each sequence, and a variable one's is [rows, T, slabs, N].
struct MambaBackward : MambaInputs {
  Tensor dy, d_new_state;
  Tensor dx, d_dt, dA, dB, dC, dD, dz, d_bias, d_state;
};

// One task: heads [first, first + count) of one sequence.
struct Slab : Sequence {
  Slab(const MambaInputs& a, int64_t task)
      : Sequence(a, task / a.slabs()), index(task % a.slabs()) {
    const int64_t per_unit = ceil_div(a.unit, a.slab), within = index % per_unit * a.slab;
    first = index / per_unit * a.unit + within;
    count = std::min(a.slab, a.unit - within);
    B_group = first * a.B_groups / a.H;
    C_group = first * a.C_groups / a.H;
  }

  int64_t index, first, count, B_group, C_group;
};

}  // namespace mk
