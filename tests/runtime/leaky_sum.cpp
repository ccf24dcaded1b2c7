// The kernel of the toy op in test_toy_op.py. A task owns one sequence.
#include "entry.h"
#include "pool.h"
#include "sequence.h"

namespace mk {

struct LeakySum : Batch {
  int64_t C;
  Tensor level, decay, x, total;
  Tensor y, new_level, new_total;
};

bool run_kernel(const LeakySum& a) {
  return Pool::run(a.sequences(), a.threads, [&](int64_t index, int64_t) {
    const Sequence sequence(a, index);
    const Rows rows(4, a.C);
    float *level = rows[0], *total = rows[1], *decay = rows[2], *x = rows[3];
    if (a.level.data) a.level.along(1).read(index, 0, 0, a.C, level);
    if (a.total.data) a.total.along(1).read(index, 0, 0, a.C, total);
    a.decay.along(0).read(0, 0, 0, a.C, decay);
    for (int64_t t = sequence.start; t < sequence.stop; ++t) {
      std::fill_n(x, a.C, 0.0f);
      if (sequence.live(t)) {
        a.x.along(2).read(sequence.b, t, 0, a.C, x);
        for (int64_t c = 0; c < a.C; ++c) {
          level[c] = decay[c] * level[c] + x[c];
          total[c] += x[c];
          x[c] = level[c] + total[c];
        }
      }
      a.y.along(2).write(sequence.b, t, 0, a.C, x);
    }
    a.new_level.along(1).write(index, 0, 0, a.C, level);
    a.new_total.along(1).write(index, 0, 0, a.C, total);
  });
}

}  // namespace mk

MK_KERNEL(mk::LeakySum, mk::run_kernel)
