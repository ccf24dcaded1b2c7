// The first phase of a fused step: each thread convolves one channel into threadgroup memory.
#include "window.h"

namespace mk {

// The tokens of a step. Their outputs lie `stride` apart in threadgroup memory.
struct Step {
  Row row;
  uint live;
  uint stride;
};

// Token t, or the last one if there are fewer, so that loads need no guard.
MK_INLINE int existing(Step step, int t) { return metal::min(t, step.row.tokens - 1); }

// Several threadgroups may convolve a channel, and only one `keeps` its new window.
template <int Tokens, int K, bool Biased, typename Pointer, typename Weight, typename Bias,
          typename Window, typename Element>
MK_INLINE void convolve_step(Step step, Stream stream, uint c, Pointer x, Weight weight, Bias bias,
                             Window window, threadgroup float* to, bool keeps,
                             device Element* new_window) {
  Filter<K, 1> filter = first_filter<K, 1, Biased>(step.row, stream, c, weight, bias, window);
  MK_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    float output;
    const size_t at = element_at(step.row, existing(step, t), stream.columns, c);
    advance(filter, x + at, has_bit(step.live, t), &output);
    to[t * step.stride] = output;
  }
  if (keeps) store_window(filter, stream, new_window + window_at<K>(step.row.index, stream, c));
}

}  // namespace mk
