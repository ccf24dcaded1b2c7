// Keeps a row's likeliest logits, and makes the others minus infinity, without a sort.
//
// Grid: x lane, y simdgroup, z row. A threadgroup owns a row. It looks for the highest threshold at
// which the logits that reach it weigh enough, one bit of the float at a time. For top-k a logit
// weighs one, and for top-p its odds.
//
// A thread divides its logits into blocks, and remembers the largest of each. So a guess at the
// threshold reads only the blocks that reach it, and none if their peaks alone weigh enough.
#include "reduce.h"

namespace mk {

constant constexpr int kBlocks = 16;  // of a thread
constant constexpr int kBatch = 8;    // runs that are loaded before any is needed

MK_INLINE float lowest() { return as_type<float>(0xff800000u); }  // minus infinity

// The threads take a row's runs in turn, and a thread deals its runs to its blocks in turn. The
// likely tokens, which lie together in a vocabulary, are so spread over all threads.
template <int Width, int Groups, typename Pointer>
struct Logits {
  enum { kWidth = Width, kGroups = Groups, kStep = 32 * Groups * Width };
  Pointer row;
  int size, first;  // `first` is where this thread's first run begins
  Member member;
};

template <int Width, int Groups, typename Pointer>
MK_INLINE Logits<Width, Groups, Pointer> logits_of(Pointer row, int size, Member member) {
  const int first = (member.group * 32 + member.lane) * Width;
  return Logits<Width, Groups, Pointer>{row, size, first, member};
}

template <int Width>
struct Batch {
  Run<Width> runs[kBatch];
};

// The runs that lie `step` apart from `first` on. One past the end repeats the row's last.
template <typename Row>
MK_INLINE Batch<Row::kWidth> load_batch(Row logits, int first, int step) {
  Batch<Row::kWidth> batch;
  MK_UNROLL
  for (int r = 0; r < kBatch; ++r) {
    const int index = metal::min(first + r * step, logits.size - int(Row::kWidth));
    batch.runs[r] = load_run<Row::kWidth>(logits.row + index);
  }
  return batch;
}

// The weight that must stay, and that of the whole row.
struct Goal {
  float needed, whole;
};

struct Peaks {
  float of_block[kBlocks];
  float top;  // of the whole row
  bool has_nan;
};

// What stays: the logits above `least`, and those that equal it and come before `end`.
struct Cut {
  float least;
  int end;
};

// Unlike || and &&, these operators give the compiler no reason to branch.
MK_INLINE bool stays(float x, int index, Cut cut) {
  return (x > cut.least) | ((x == cut.least) & (index < cut.end));
}

// The top logit weighs one even if it is infinite.
template <bool ByNumber>
MK_INLINE float weight_of(float x, float top) {
  return ByNumber ? 1.0f : metal::precise::exp(x == top ? 0.0f : x - top);
}

// The float that has this rank among all floats, if only their first `Bits` bits are set. The
// ranks at both ends give NaN, which no logit reaches.
template <int Bits>
MK_INLINE float float_of_rank(uint rank) {
  constexpr uint kSign = 1u << (Bits - 1);
  return as_type<float>((rank >= kSign ? rank - kSign : ~rank) << (32 - Bits));
}

template <typename Row>
MK_INLINE float total_of(float x, Row logits, threadgroup float* partial) {
  const float total = threadgroup_sum<Row::kGroups>(x, partial, logits.member);
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  return total;
}

template <typename Row>
MK_INLINE Peaks find_peaks(Row logits, threadgroup float* partial) {
  Peaks peaks;
  MK_UNROLL
  for (int block = 0; block < kBlocks; ++block) peaks.of_block[block] = lowest();
  bool has_nan = false;
  for (int start = 0; start < logits.size; start += kBlocks * Row::kStep) {
    MK_UNROLL
    for (int block = 0; block < kBlocks; block += kBatch) {
      const int first = start + block * Row::kStep + logits.first;
      const auto batch = load_batch(logits, first, Row::kStep);
      MK_UNROLL
      for (int r = 0; r < kBatch; ++r) {
        const float before = peaks.of_block[block + r];
        float peak = before;
        MK_UNROLL
        for (int i = 0; i < Row::kWidth; ++i) {
          peak = metal::max(peak, batch.runs[r].at[i]);
          has_nan |= batch.runs[r].at[i] != batch.runs[r].at[i];
        }
        peaks.of_block[block + r] = first + r * Row::kStep < logits.size ? peak : before;
      }
    }
  }
  float top = lowest();
  MK_UNROLL
  for (int block = 0; block < kBlocks; ++block) top = metal::max(top, peaks.of_block[block]);
  peaks.has_nan = total_of(float(has_nan), logits, partial) > 0.0f;
  peaks.top = threadgroup_max<Row::kGroups>(top, partial, logits.member);
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  return peaks;
}

// The weight of all that a cut keeps.
template <bool ByNumber, typename Row>
MK_INLINE float weight_kept(Row logits, Peaks peaks, Cut cut, threadgroup float* partial) {
  uint reaching = 0;
  MK_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    reaching |= uint(peaks.of_block[block] >= cut.least) << block;
  }
  float weight = 0.0f;
  constexpr int kStride = kBlocks * Row::kStep;  // between the runs of a block
  for (; reaching != 0; reaching &= reaching - 1) {
    int first = int(metal::ctz(reaching)) * Row::kStep + logits.first;
    for (; first < logits.size; first += kBatch * kStride) {
      const auto batch = load_batch(logits, first, kStride);
      MK_UNROLL
      for (int i = 0; i < kBatch * Row::kWidth; ++i) {
        const int r = i / Row::kWidth, index = first + r * kStride + i % Row::kWidth;
        const float x = batch.runs[r].at[i % Row::kWidth], own = weight_of<ByNumber>(x, peaks.top);
        weight += own * float((index < logits.size) & stays(x, index, cut));
      }
    }
  }
  return total_of(weight, logits, partial);
}

// Whether the logits that reach `least` weigh enough.
template <bool ByNumber, typename Row>
MK_INLINE bool is_enough(Row logits, Peaks peaks, float least, Goal goal,
                         threadgroup float* partial) {
  if (!(least <= peaks.top)) return false;
  const float most_below = logits.size * weight_of<ByNumber>(least, peaks.top);
  if (most_below <= goal.whole - goal.needed) return true;
  float weight = 0.0f;
  MK_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    const float peak = peaks.of_block[block], own = weight_of<ByNumber>(peak, peaks.top);
    weight += own * float(peak >= least);
  }
  if (total_of(weight, logits, partial) >= goal.needed) return true;
  return weight_kept<ByNumber>(logits, peaks, Cut{least, logits.size}, partial) >= goal.needed;
}

// The highest threshold that keeps enough, or minus infinity if no finite one does.
template <bool ByNumber, int Bits, typename Row>
MK_INLINE float threshold_for(Row logits, Peaks peaks, Goal goal, threadgroup float* partial) {
  uint rank = 0;
  MK_NO_UNROLL
  for (uint bit = 1u << (Bits - 1); bit != 0; bit /= 2) {
    const float guess = float_of_rank<Bits>(rank | bit);
    rank |= is_enough<ByNumber>(logits, peaks, guess, goal, partial) ? bit : 0;
  }
  return rank == 0 ? lowest() : float_of_rank<Bits>(rank);
}

// The end before which the logits that equal `least` bring the count to `number`.
template <typename Row>
MK_INLINE int end_of_ties(Row logits, Peaks peaks, float least, float number,
                          threadgroup float* partial) {
  int too_few = 0, too_many = logits.size + 1, end = logits.size;
  while (too_many - too_few > 1) {
    const float count = weight_kept<true>(logits, peaks, Cut{least, end}, partial);
    if (count == number) break;
    too_few = count < number ? end : too_few;
    too_many = count < number ? too_many : end;
    end = (too_few + too_many) / 2;
  }
  return end;
}

// A row with a NaN stays whole, so that the next step meets the NaN too.
template <typename Row, typename Element>
MK_INLINE void store_kept(Row logits, bool has_nan, Cut cut, device Element* to) {
  for (int first = logits.first; first < logits.size; first += kBatch * Row::kStep) {
    auto batch = load_batch(logits, first, Row::kStep);
    MK_UNROLL
    for (int r = 0; r < kBatch; ++r) {
      const int index = metal::min(first + r * Row::kStep, logits.size - int(Row::kWidth));
      MK_UNROLL
      for (int i = 0; i < Row::kWidth; ++i) {
        const float x = batch.runs[r].at[i];
        batch.runs[r].at[i] = (has_nan | stays(x, index + i, cut)) ? x : lowest();
      }
      if (first + r * Row::kStep < logits.size) store_run(batch.runs[r], to + index);
    }
  }
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
threadgroup float partial[Groups];
const mk::Member member = {simdgroup_index_in_threadgroup, thread_index_in_simdgroup};
const size_t start = size_t(thread_position_in_grid.z) * V;
const auto logits = mk::logits_of<Width, Groups>(x + start, V, member);
const mk::Peaks peaks = mk::find_peaks(logits, partial);

mk::Cut cut = {mk::lowest(), V};
if (!peaks.has_nan) {
  const float whole = ByNumber ? float(V) : mk::weight_kept<false>(logits, peaks, cut, partial);
  const mk::Goal goal = {ByNumber ? amount : amount * whole, whole};
  cut.least = mk::threshold_for<ByNumber, Bits>(logits, peaks, goal, partial);
}
if (ByNumber && cut.least > mk::lowest()) {
  cut.end = mk::end_of_ties(logits, peaks, cut.least, amount, partial);
}
mk::store_kept(logits, peaks.has_nan, cut, kept + start);
