// The convolution and its SiLU, read straight from a layer's projection.
//
// A thread owns `Width` neighbouring channels, and keeps their taps and last inputs in registers.
#include "common.h"

namespace mk {

// One part of the convolution's input. It starts at channel `first` of the weight and the window,
// which have `channels` in all.
struct Stream {
  Columns columns;
  uint first, channels;
};

template <int K, int Width>
struct Filter {
  float taps[Width * K], bias[Width], inputs[K - 1][Width];
};

// The offset of channel c in the window that has this index.
template <int K>
MK_INLINE size_t window_at(size_t index, Stream stream, uint c) {
  return index * (K - 1) * stream.channels + (stream.first + c);
}

template <int K, int Width, bool Biased, typename Weight, typename Bias, typename Window>
MK_INLINE Filter<K, Width> first_filter(Row row, Stream stream, uint c, Weight weight, Bias bias,
                                        Window window) {
  Filter<K, Width> filter = {};
  load_floats<Width * K>(filter.taps, weight + (stream.first + c) * K);
  if (Biased) load_floats<Width>(filter.bias, bias + (stream.first + c));
  if ((row.flags & kWindowGiven) == 0) return filter;
  const auto from = window + window_at<K>(row.index, stream, c);
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) load_floats<Width>(filter.inputs[k], from + k * stream.channels);
  return filter;
}

template <int K, int Width, typename Element>
MK_INLINE void store_window(const thread Filter<K, Width>& filter, Stream stream,
                            device Element* to) {
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) store_floats<Width>(filter.inputs[k], to + k * stream.channels);
}

// Takes in the token at `x` and gives its outputs. A masked one gives zero and changes nothing.
template <bool Silu = true, int K, int Width, typename Pointer>
MK_INLINE void advance(thread Filter<K, Width>& filter, Pointer x, bool live,
                       thread float* outputs) {
  float given[Width];
  load_floats<Width>(given, x);
  MK_UNROLL
  for (int i = 0; i < Width; ++i) {
    float total = filter.bias[i] + filter.taps[i * K + K - 1] * given[i];
    MK_UNROLL
    for (int k = 0; k < K - 1; ++k) {
      total += filter.taps[i * K + k] * filter.inputs[k][i];
      const float next = k < K - 2 ? filter.inputs[metal::min(k + 1, K - 2)][i] : given[i];
      filter.inputs[k][i] = live ? next : filter.inputs[k][i];
    }
    const float activated = Silu ? silu(total) : total;
    outputs[i] = live ? activated : 0.0f;
  }
}

}  // namespace mk
