// How every recurrent kernel's arguments begin, and where a sequence's tokens lie.
#pragma once

#include <algorithm>

#include "stop.h"
#include "tensor.h"

namespace mk {

struct Batch {
  Tensor mask, offsets;
  int64_t rows, T;
  int64_t per_row;  // sequences in each row: 1 unless there are offsets
  int64_t threads;

  int64_t sequences() const { return rows * per_row; }

  // `work` is about the multiply-adds for one token.
  int64_t useful_threads(int64_t work) const {
    return std::clamp<int64_t>(rows * T * work >> 16, 1, threads);
  }
};

// Tokens [start, stop) of batch row b. `sequence` is its row of the state.
struct Sequence {
  Sequence(const Batch& batch, int64_t sequence)
      : sequence(sequence), b(sequence / batch.per_row), stop(batch.T), mask_(batch.mask) {
    if (batch.offsets.data == nullptr) return;
    start = *reinterpret_cast<const int32_t*>(batch.offsets.row(sequence, 0));
    stop = *reinterpret_cast<const int32_t*>(batch.offsets.row(sequence + 1, 0));
  }

  bool live(int64_t t) const { return mask_.data == nullptr || *mask_.row(b, t) != 0; }

  int64_t sequence, b, start = 0, stop;

 private:
  const Tensor& mask_;
};

}  // namespace mk
