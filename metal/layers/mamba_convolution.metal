// The first half of a Mamba layer: the convolution of the x in xz. See spans.h for the grid.
#include "spans.h"

// ---- Kernel body. MLX writes the signature. ----
const mk::Stream stream = {mk::Columns{2 * Channels, Start, Block, 2 * Block}, 0, Channels};
const mk::Task task = mk::task_of(thread_position_in_grid.z, T, flags, stops, stop_count);
const uint c = 4 * (thread_position_in_grid.y * 32 + thread_index_in_simdgroup);
if (c >= Channels) return;
mk::convolve_task<K, Biased>(task, stream, c, xz, weight, bias, window, mask, y, Channels,
                             new_window, earlier_window);
