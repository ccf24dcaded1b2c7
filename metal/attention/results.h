// Collecting a threadgroup's sums, and writing them.
#include "../tiles.h"
#include "log_sum_exp.h"

namespace mk {

// Where a threadgroup's results go.
struct Results {
  size_t first;  // the first query head of its key head, at the first token of its batch row
  int kv_heads;
  int G;
  int split;
  int splits;
};

inline size_t index_of(Results to, int row) {
  return (to.first + row / to.G * to.kv_heads * to.G + row % to.G) * to.splits + to.split;
}

inline void write_lse(device float* lse, Results to, int row, float top, float total) {
  const size_t at = index_of(to, row);
  if (to.splits == 1) {
    lse[at] = log_sum_exp(top, total);
  } else {
    lse[2 * at] = top;
    lse[2 * at + 1] = total;
  }
}

// Adds the sums of `Teams` simdgroups, in order, to those of team 0. `mail` is this lane's own.
template <int Teams, int Count>
MK_INLINE void gather_sums(thread Tile* sums, threadgroup float* mail, int team) {
  for (int sender = 1; sender < Teams; ++sender) {
    if (team == sender) {
      MK_UNROLL
      for (int i = 0; i < 2 * Count; ++i) mail[32 * i] = element(sums[i / 2], i % 2);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (team == 0) {
      MK_UNROLL
      for (int n = 0; n < Count; ++n)
        sums[n] = plus(sums[n], tile_of(mail[64 * n], mail[64 * n + 32]));
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// Writes a lane's channels of one row. `sums` points to that row's first tile.
template <int R, int Share, int Length, int Width, bool IsPadded, typename Element>
MK_INLINE void write_row(device Element* row, const thread Tile* sums, int start, Cell cell) {
  MK_UNROLL
  for (int i = 0; i < Share / 4; ++i) {
    const int channel = start + (i / Length * 4 + cell.column / 2) * Length + i % Length;
    const float value = element(sums[i / 2 * R], i % 2);
    if (!IsPadded || channel < Width) row[channel] = static_cast<Element>(value);
  }
}

}  // namespace mk
