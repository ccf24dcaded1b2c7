// Attention on simdgroup_matrix, straight from the pages: y = softmax(scale * q @ k.T) @ v.
//
// Grid: x lane; y simdgroup, split and block of rows; z batch row and key head. A row is a query
// token and one of the key head's G query heads. A threadgroup of four or eight simdgroups owns
// 8 * R rows and one split of their keys. It takes those in blocks, of eight for each simdgroup,
// and decodes each key and each value once for all its rows:
//
// 1. Each simdgroup multiplies eight of the keys by all the queries, which they share.
// 2. Each row's few lanes turn its products into the weights of an online softmax.
// 3. Each simdgroup adds weights @ values to its sums. It has one of the channels' `Parts`, and
//    the keys of its team. The teams' sums are added at the end.
//
// In a block that some row sees only in part, step 3 leaves out the values that are not finite. For
// codes that check is so cheap that it does so in every block. A simdgroup that left any out adds
// them afterwards, key by key, to the rows that see them.
//
// With several splits, y is [B, Tq, H, splits, Dv] and not yet normalised, and lse holds each
// split's greatest score and sum of weights. That score is -inf only for a row that sees no key.
#include "products.h"
#include "results.h"
#include "softmax.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int kSimdgroups = Parts > 4 ? Parts : 4, kTeams = kSimdgroups / Parts;
constexpr int kBlock = 8 * kSimdgroups, kPitch = kBlock + 8;  // the padding spreads rows over banks
constexpr int kRows = 8 * R, kLanes = 32 * kSimdgroups / kRows, kKeysOfLane = kBlock / kLanes;
constexpr int kKeyShare = mk::share_of(D, 1), kKeyRun = mk::run_for(kKeyShare, LongestRun);
constexpr int kShare = mk::share_of(Dv, Parts), kRun = mk::run_for(kShare, LongestRun);
constexpr int kSums = R * kShare / 8, kMail = kTeams > 1 ? kRows *Parts *kShare : 1;
typedef mk::StoredRun<Key, D, kKeyRun, Bits, Fp8, Group> KeyRun;
typedef mk::StoredRun<Value, Dv, kRun, Bits, Fp8, Group> ValueRun;

threadgroup Query queries[kRows * kKeyShare];
threadgroup float weights[kRows * kPitch];
threadgroup float factors[kRows];    // by which each row's sums are scaled next
threadgroup uint places[kBlock][4];  // the page and the slot of each key of the block, and padding
threadgroup float mail[kMail];       // carries a team's sums to the first team

const int lane = thread_index_in_simdgroup, simdgroup = simdgroup_index_in_threadgroup;
const int part = simdgroup % Parts, team = simdgroup / Parts;
const int own_row = (32 * simdgroup + lane) / kLanes, lane_in_row = lane % kLanes;
const mk::Cell cell = mk::tile_cell(lane);
const int own_key = 8 * simdgroup + cell.row;  // within a block
const uint3 task = threadgroup_position_in_grid;
const int b = task.z / kv_heads, h = task.z % kv_heads;
const int split = task.y % splits, first_row = task.y / splits * kRows, rows = Tq * G;

const int page_size = k_shape[heads_first ? 2 : 1];
const mk::Head head = {b, h, paged ? k_shape[0] : 0, page_size, heads_first};
const auto keys =
    mk::store_of(mk::rows_of(k, k_strides, head), mk::rows_of(k_scales, k_scales_strides, head),
                 mk::rows_of(k_biases, k_biases_strides, head), head);
const auto values =
    mk::store_of(mk::rows_of(v, v_strides, head), mk::rows_of(v_scales, v_scales_strides, head),
                 mk::rows_of(v_biases, v_biases_strides, head), head);

// Lane n finds the range of row n. Rows past the last one repeat it, and are never written.
const int token = metal::min(first_row + lane % kRows, rows - 1) / G;
mk::Range range =
    mk::window_range(page_size * (paged ? table_shape[1] : 1), Tq - 1 - token, left, right);
if (has_ranges) {
  const auto given = ranges + b * ranges_strides[0] + token * ranges_strides[1];
  range = mk::Range{given[0], given[ranges_strides[2]]};
}
const mk::Range hull = mk::hull_of(range), taken = mk::split_of(hull, split, splits, kBlock);
const mk::Range seen = mk::range_of_lane(range, own_row), common = mk::common_of(range);

const int row = metal::min(first_row + own_row, rows - 1);
const auto query = q + b * q_strides[0] + row / G * q_strides[1] + (h * G + row % G) * q_strides[2];
mk::share_query<D, R, kKeyRun, kLanes>(queries, query, q_strides[3], own_row, lane_in_row);
threadgroup_barrier(mem_flags::mem_threadgroup);

float shift = 0.0f;
if (Shifted) {
  const auto of_token = shifts + b * shifts_strides[0] + row / G * shifts_strides[1];
  shift = of_token[(h * G + row % G) * shifts_strides[2]];
}

mk::Softmax softmax = {mk::kLowest, 0.0f};
mk::Tile sums[kSums];
MK_UNROLL
for (int n = 0; n < kSums; ++n) sums[n] = mk::tile_of(0.0f, 0.0f);
bool left_out = false;

for (int first = taken.start; first < taken.stop; first += kBlock) {
  // A slot that no row sees may hold a stale NaN, so the last key is read for it, with no weight.
  const uint wanted = mk::seen_by_any<kRows>(range, first + 8 * simdgroup);
  const uint position = mk::has_bit(wanted, cell.row) ? first + own_key : hull.stop - 1;
  const mk::Place place = mk::place_of(position, head, table, table_strides);

  // Step 1.
  mk::Tile products[R];
  mk::multiply_keys<R, kKeyShare, kKeyRun, KeyRun>(products, queries, keys, place, cell);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the last block's weights have been used
  mk::share_products<R, kPitch>(weights + 8 * simdgroup, products, cell);
  // Each of a key's four lanes has a word of its own to write, which saves a branch.
  places[own_key][cell.column / 2] = cell.column == 0 ? place.page : place.slot;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Step 2.
  const int key = lane_in_row * kKeysOfLane;
  const float kept = mk::weigh<kLanes, kKeysOfLane>(softmax, weights + own_row * kPitch + key,
                                                    first + key, seen, scale, softcap, shift);
  if (lane_in_row == 0) factors[own_row] = kept;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Step 3. Unrolled, this loop would keep several tiles of values in registers at once.
  mk::scale_rows<R, kSums>(sums, factors, cell);
  const int stop = metal::min(first + kBlock, hull.stop);
  const bool guarded = Bits > 0 || first < common.start || stop > common.stop;
  MK_NO_UNROLL
  for (int i = 0; i < Parts; ++i) {
    const int tile = team * Parts + i;
    const mk::Place at = {places[8 * tile + cell.row][0], places[8 * tile + cell.row][1]};
    left_out |= mk::add_values<R, kShare, kRun, kPitch, ValueRun>(sums, weights + 8 * tile, values,
                                                                  at, part * kShare, cell, guarded);
  }
}

if (simd_max(left_out ? 1 : 0) != 0) {
  MK_NO_UNROLL
  for (int key = taken.start; key < taken.stop; ++key) {
    const mk::Place at = mk::place_of(uint(key), head, table, table_strides);
    mk::add_non_finite<R, kShare, kRun, ValueRun>(sums, values, at, part * kShare, cell,
                                                  mk::tiles_that_see<R>(range, cell.row, key));
  }
}

// The teams add up their sums, and the first one writes them.
const mk::Results results = {(size_t(b) * Tq * kv_heads + h) * G, kv_heads, G, split, splits};
const float total = mk::group_sum<kLanes>(softmax.total);
threadgroup_barrier(mem_flags::mem_threadgroup);
if (lane_in_row == 0) {
  // If a row sees keys, all with a score of -inf, its sums and its total are zero, which gives NaN.
  const bool sees_any = seen.start < seen.stop;
  const float top = sees_any ? softmax.top : -INFINITY;
  factors[own_row] = splits > 1 || !sees_any ? 1.0f : 1.0f / total;
  if (first_row + own_row < rows) mk::write_lse(lse, results, row, top, total);
}
threadgroup_barrier(mem_flags::mem_threadgroup);
mk::gather_sums<kTeams, kSums>(sums, mail + (kTeams > 1 ? part * kSums * 64 + lane : 0), team);
mk::scale_rows<R, kSums>(sums, factors, cell);
MK_UNROLL
for (int r = 0; r < R; ++r) {
  const int written = first_row + 8 * r + cell.row;
  if (team > 0 || written >= rows) continue;
  mk::write_row<R, kShare, kRun, Dv, Parts * kShare != Dv>(y + mk::index_of(results, written) * Dv,
                                                           sums + r, part * kShare, cell);
}
