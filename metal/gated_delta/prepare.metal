// The state-free part of the chunked form, in full float32. See chunked.h for the algebra.
//
// Grid: x lane, y chunk and head. A simdgroup owns one chunk of C tokens, as N x N tiles of which
// only those on or below the diagonal are kept. Decays are only ever multiplied, so zero and tiny
// gates need no clamp.
#include "../tiles.h"
#include "chunked.h"

namespace mk {

// The product of gates[r] for s < r <= t.
template <int C>
inline float decay_between(const thread float* gates, int s, int t) {
  float product = 1.0f;
  MK_UNROLL
  for (int r = 0; r < C; ++r) product *= s < r && r <= t ? gates[r] : 1.0f;
  return product;
}

// The entries below the diagonal whose row and column first differ in bit `level`, negated.
inline Tile negated_level(Tile a, int level, Cell cell) {
  float kept[2];
  MK_UNROLL
  for (int e = 0; e < 2; ++e) {
    const int column = cell.column + e;
    kept[e] = cell.row > column && ((cell.row ^ column) >> level) == 1 ? -element(a, e) : 0.0f;
  }
  return tile_of(kept[0], kept[1]);
}

// (I + strictly lower part of a)^-1 by block substitution, doubling the block each round.
// Repeated squaring would lose digits on repeated keys.
inline Tile unit_lower_inverse(Tile a, Cell cell) {
  const Tile pairs = negated_level(a, 0, cell);
  Tile inverse = tile_of(cell.row == cell.column ? 1.0f : element(pairs, 0),
                         cell.row == cell.column + 1 ? 1.0f : element(pairs, 1));
  MK_UNROLL
  for (int level = 1; level < 3; ++level) {
    inverse = multiply_add(multiply(inverse, negated_level(a, level, cell)), inverse, inverse);
  }
  return inverse;
}

inline float sum_of_squares(Tile x) {
  return element(x, 0) * element(x, 0) + element(x, 1) * element(x, 1);
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int N = C / 8;
constexpr int Width = PerKey ? Dk : 1;
typedef mk::Record<C, Width, Backward> Record;
static_assert(!Backward || (C == 8 && !L2Norm), "the backward pass takes unit keys in chunks of 8");
const uint index = thread_position_in_grid.y;
const mk::Span span = mk::locate_span<C>(k_shape, v_shape, offsets, flags, sequences, index);
const mk::Head head = span.head;
const int first = span.first;
if (first >= head.tokens) return;
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const uint live = mk::live_bits<C>(head, mask, first);
device float* record = records + size_t(index) * Record::kSize;
const mk::Tile zero = mk::tile_of(0.0f, 0.0f);

// Tile (i, j) with j <= i is entry i + j, as N is at most 2.
mk::Tile key_key[2 * N - 1], query_key[2 * N - 1];
float key_squares[N] = {}, query_squares[N] = {};
MK_UNROLL
for (int n = 0; n < 2 * N - 1; ++n) key_key[n] = query_key[n] = zero;

for (int d = 0; d < Dk; d += 8) {
  mk::Tile keys[N], queries[N], earlier[N];
  MK_UNROLL
  for (int i = 0; i < N; ++i) {
    const size_t at = head.key + (first + 8 * i) * head.key_step + d;
    keys[i] = mk::load_rows(k + at, head.key_step, live >> (8 * i), cell);
    queries[i] = mk::load_rows(q + at, head.key_step, live >> (8 * i), cell);
    earlier[i] = mk::load_columns(k + at, head.key_step, live >> (8 * i), cell);
    key_squares[i] += mk::sum_of_squares(keys[i]);
    query_squares[i] += mk::sum_of_squares(queries[i]);
  }

  if (!PerKey) {
    MK_UNROLL
    for (int n = 0; n < 2 * N - 1; ++n) {
      key_key[n] = mk::multiply_add(keys[(n + 1) / 2], earlier[n / 2], key_key[n]);
      query_key[n] = mk::multiply_add(queries[(n + 1) / 2], earlier[n / 2], query_key[n]);
    }
    continue;
  }

  // Per-key decay sits inside the dot product, so the rows are built one at a time.
  // after[j] holds D(s,t) in the layout of earlier[j], where a lane's row is a channel.
  const int channel = d + cell.row;
  float before = 1.0f;
  mk::Tile after[N];
  MK_UNROLL
  for (int j = 0; j < N; ++j) after[j] = mk::tile_of(1.0f, 1.0f);
  MK_UNROLL
  for (int t = 0; t < C; ++t) {
    const float gate =
        mk::has_bit(live, t) ? mk::decay_at<Width>(head, gamma, first + t, channel) : 1.0f;
    before *= gate;
    if (cell.column == 0) record[Record::kBefore + t * Width + channel] = before;
    const float chosen = cell.row == t % 8 ? 1.0f : 0.0f;
    MK_UNROLL
    for (int j = 0; j <= t / 8; ++j) {
      const int s = 8 * j + cell.column, n = t / 8 + j;
      after[j] = mk::scaled(after[j], s < t ? gate : 1.0f, s + 1 < t ? gate : 1.0f);
      const mk::Tile decayed = mk::times(earlier[j], after[j]);
      key_key[n] = mk::multiply_add(mk::scaled(keys[t / 8], chosen), decayed, key_key[n]);
      query_key[n] = mk::multiply_add(mk::scaled(queries[t / 8], chosen), decayed, query_key[n]);
    }
  }
  MK_UNROLL
  for (int j = 0; j < N; ++j) {
    mk::store_columns(after[j], record + Record::kAfter + 8 * j * Width + d, Width, cell);
  }
}

float gates[C];
MK_UNROLL
for (int t = 0; t < C; ++t) {
  gates[t] = !PerKey && mk::has_bit(live, t) ? mk::decay_at<1>(head, gamma, first + t, 0) : 1.0f;
}

mk::Tile diagonal[N];
MK_UNROLL
for (int i = 0; i < N; ++i) {
  const int t = 8 * i + cell.row;
  const float key_norm = L2Norm ? mk::inverse_norm(mk::row_sum(key_squares[i])) : 1.0f;
  const float readout = scale * (L2Norm ? mk::inverse_norm(mk::row_sum(query_squares[i])) : 1.0f);
  const float rate =
      key_norm * mk::read_if(mk::has_bit(live, t), beta, head.gate + (first + t) * head.gate_step);
  if (cell.column == 0) {
    const float before = mk::decay_between<C>(gates, -1, t);
    record[Record::kWeights + 3 * t] = rate;
    record[Record::kWeights + 3 * t + 1] = rate * key_norm * before;
    record[Record::kWeights + 3 * t + 2] = readout * before;
    if (!PerKey) {
      record[Record::kBefore + t] = before;
      record[Record::kAfter + t] = mk::decay_between<C>(gates, t, C - 1);
    }
  }
  MK_UNROLL
  for (int j = 0; j <= i; ++j) {
    const int s = 8 * j + cell.column;
    const float left = s <= t ? mk::decay_between<C>(gates, s, t) : 0.0f;
    const float right = s + 1 <= t ? mk::decay_between<C>(gates, s + 1, t) : 0.0f;
    if (Backward) {
      const size_t at = head.gate + (first + s) * head.gate_step;
      const float beta_left = mk::read_if(mk::has_bit(live, s), beta, at);
      const float beta_right = mk::read_if(mk::has_bit(live, s + 1), beta, at + head.gate_step);
      const mk::Tile by_columns = mk::scaled(key_key[0], left * beta_left, right * beta_right);
      mk::store_rows(mk::unit_lower_inverse(by_columns, cell), record + Record::kErrors, C, cell);
    }
    key_key[i + j] = mk::scaled(key_key[i + j], rate * key_norm * left, rate * key_norm * right);
    mk::store_rows(mk::scaled(query_key[i + j], readout * left, readout * right),
                   record + Record::kAttend + 8 * (i * C + j), C, cell);
  }
  diagonal[i] = mk::unit_lower_inverse(key_key[2 * i], cell);
  mk::store_rows(diagonal[i], record + Record::kInverse + 8 * (i * C + i), C, cell);
}

if (N == 2) {
  const mk::Tile corner = mk::multiply(mk::multiply(diagonal[N - 1], key_key[N - 1]), diagonal[0]);
  mk::store_rows(mk::scaled(corner, -1.0f), record + Record::kInverse + 8 * C, C, cell);
  mk::store_rows(zero, record + Record::kInverse + 8, C, cell);
  mk::store_rows(zero, record + Record::kAttend + 8, C, cell);
}
