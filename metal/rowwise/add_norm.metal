// total = x + residual, rounded to their type, and normed = rms_norm(total) * weight.
//
// Grid: x lane, y simdgroup, z token. A threadgroup owns a token, and its threads take the runs of
// `Width` channels in turn.
#include "reduce.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Threads = Groups * 32, Runs = (D / Width + Threads - 1) / Threads;
threadgroup float partial[Groups];
const mk::Member member = {simdgroup_index_in_threadgroup, thread_index_in_simdgroup};
const uint index = member.group * 32 + member.lane;
const size_t row = size_t(thread_position_in_grid.z) * D;

// A thread past the last run repeats it, and adds and stores nothing.
mk::Run<Width> sums[Runs], weights[Runs];
float squares = 0.0f;
MK_UNROLL
for (int r = 0; r < Runs; ++r) {
  const uint wanted = Width * (r * Threads + index), c = metal::min(wanted, uint(D - Width));
  const mk::Run<Width> left = mk::load_run<Width>(x + row + c);
  const mk::Run<Width> right = mk::load_run<Width>(residual + row + c);
  if (Weighted) weights[r] = mk::load_run<Width>(weight + c);
  MK_UNROLL
  for (int i = 0; i < Width; ++i) {
    const float sum = static_cast<float>(static_cast<Element>(left.at[i] + right.at[i]));
    sums[r].at[i] = sum;
    squares += wanted < D ? sum * sum : 0.0f;
  }
}

squares = mk::threadgroup_sum<Groups>(squares, partial, member);
const float factor = metal::precise::rsqrt(squares / D + eps);

MK_UNROLL
for (int r = 0; r < Runs; ++r) {
  const uint c = Width * (r * Threads + index);
  mk::Run<Width> scaled;
  MK_UNROLL
  for (int i = 0; i < Width; ++i) {
    scaled.at[i] = sums[r].at[i] * factor * (Weighted ? weights[r].at[i] : 1.0f);
  }
  if (c < D) {
    mk::store_run(sums[r], total + row + c);
    mk::store_run(scaled, normed + row + c);
  }
}
