// The selective scan on a CPU. A task owns a slab of channels for the whole sequence, and its state
// stays in the first cache.
#include "entry.h"
#include "selective_scan/scan.h"

namespace mk {
namespace {

constexpr int kAhead = 4;  // tokens

template <bool ConstantB, bool ConstantC>
class Forward {
 public:
  Forward(const Mamba& a, const Slab& slab) : a_(a), scan_(a, slab) {}

  void run() const {
    const Slab& slab = scan_.slab;
    const Rows state(a_.N, slab.count), rows(3, slab.count);
    float *y = rows[0], *z = rows[1], *zeros = rows[2];
    scan_.read_table(a_.state, state);
    for (int64_t t = slab.start; t < slab.stop; ++t) {
      stop_if_asked();
      if (!slab.live(t)) {
        scan_.write(a_.y, t, zeros);
        continue;
      }
      for (const Tensor* x : {&a_.x, &a_.dt, &a_.z, &a_.y}) scan_.prefetch(*x, t + kAhead);
      scan_.take(t);
      scan_.step(state, y);
      scan_.read(a_.z, t, z);
      for (int64_t j = 0; a_.z.data && j < scan_.width; j += kLanes) {
        store(y + j, load(y + j) * silu(load(z + j)));
      }
      scan_.write(a_.y, t, y);
    }
    scan_.write_table(a_.new_state, state);
  }

 private:
  const Mamba& a_;
  const Scan<ConstantB, ConstantC> scan_;
};

bool run_kernel(const Mamba& a) {
  a.y.prefer_huge_pages(a.rows);
  return run_slabs<Forward>(a);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Mamba, mk::run_kernel)
