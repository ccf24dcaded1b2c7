// The convolution of any number of tokens, which also gives its window at each stop.
//
// Grid: x and y a run of four channels, z a task. A row has a task for each span of kSpanTokens
// tokens, then one for each stop, and then one for its last window.
#include "window.h"

namespace mk {

constant constexpr int kSpanTokens = 32;

// A task that gives a window has no tokens: it starts and ends where that window is wanted.
struct Task {
  Row row;
  int first, end;
  int window;  // counts the stops. It is negative in a span, and `stops` for the last window
  int stops;
};

template <typename Stops>
MK_INLINE Task task_of(uint index, int T, int flags, Stops stops, int stop_count) {
  const int spans = (T + kSpanTokens - 1) / kSpanTokens, tasks = spans + stop_count + 1;
  const Row row = {index / tasks, T, flags};
  const int own = index % tasks, window = own - spans;
  if (window < 0) {
    const int first = own * kSpanTokens;
    return Task{row, first, metal::min(first + kSpanTokens, T), window, stop_count};
  }
  const int edge = window < stop_count ? stops[window] : T;
  return Task{row, edge, edge, window, stop_count};
}

// The token at which to start so that K - 1 unmasked ones come before the task, or else the first.
// A span that is all masked needs none, which keeps long padding from being searched many times.
template <int K, typename Mask>
MK_INLINE int warm_up_start(Task task, Mask mask) {
  if ((task.row.flags & kMaskGiven) == 0) return metal::max(task.first - (K - 1), 0);
  int start = task.first;
  bool is_needed = task.window >= 0;
  MK_NO_UNROLL
  for (int t = start; t < task.end; ++t) is_needed |= is_unmasked(task.row, mask, t);
  if (!is_needed) return start;
  for (int missing = K - 1; missing > 0 && start > 0; --start) {
    missing -= int(is_unmasked(task.row, mask, start - 1));
  }
  return start;
}

// Channels [c, c + 4) of a stream go to y, which has `width` channels.
template <int K, bool Biased, typename Pointer, typename Weight, typename Bias, typename Window,
          typename Mask, typename Element>
MK_INLINE void convolve_task(Task task, Stream stream, uint c, Pointer x, Weight weight, Bias bias,
                             Window window, Mask mask, device Element* y, uint width,
                             device Element* new_window, device Element* earlier_windows) {
  const Row row = task.row;
  Filter<K, 4> filter = first_filter<K, 4, Biased>(row, stream, c, weight, bias, window);
  const int start = warm_up_start<K>(task, mask);
  auto from = x + element_at(row, start, stream.columns, c);
  float outputs[4];
  for (int t = start; t < task.first; ++t, from += stream.columns.width) {
    advance(filter, from, is_unmasked(row, mask, t), outputs);
  }
  device Element* to = y + token_at(row, task.first, width) + c;
  for (int t = task.first; t < task.end; ++t, from += stream.columns.width, to += width) {
    advance(filter, from, is_unmasked(row, mask, t), outputs);
    store_floats<4>(outputs, to);
  }
  if (task.window == task.stops) {
    store_window(filter, stream, new_window + window_at<K>(row.index, stream, c));
  } else if (task.window >= 0) {
    const size_t index = size_t(row.index) * task.stops + task.window;
    store_window(filter, stream, earlier_windows + window_at<K>(index, stream, c));
  }
}

}  // namespace mk
