// The steps that a tape runs with code of its own. Each is called as any other kernel is.
#pragma once

#include <stdexcept>

#include "stop.h"
#include "tensor.h"

namespace mk {

// y = operation(a, b), for arrays without gaps.
struct Elementwise {
  Tensor a, b, y;
  int64_t count;
};

// Each result is rounded once from float32, as MLX's own is.
template <typename Number, typename Operation>
void combine(const Elementwise& x) {
  const Number* a = reinterpret_cast<const Number*>(x.a.data);
  const Number* b = reinterpret_cast<const Number*>(x.b.data);
  Number* __restrict y = reinterpret_cast<Number*>(x.y.data);
  for (int64_t i = 0, end = x.count; i < end; ++i) {
    y[i] = Number(Operation()(float(a[i]), float(b[i])));
  }
}

template <typename Operation>
bool run_elementwise(const void* arguments, const StopFlag*) {
  const auto& x = *static_cast<const Elementwise*>(arguments);
  if (x.y.dtype == Dtype::kBfloat16) {
    combine<Bfloat16, Operation>(x);
  } else if (x.y.dtype == Dtype::kFloat16) {
    combine<Float16, Operation>(x);
  } else {
    combine<float, Operation>(x);
  }
  return true;
}

// cache[places[b, t, 0], h, places[b, t, 1]] = rows[b, h, t]
struct CacheWrite {
  Tensor cache, rows, places;
  int64_t pages, slots;  // the sizes of the cache's first and third axes
  int64_t B, H, T, D, item_size;
};

inline bool run_cache_write(const void* arguments, const StopFlag*) {
  const auto& a = *static_cast<const CacheWrite*>(arguments);
  const int64_t run = a.rows.strides[3] == a.item_size ? a.D : 1;
  for (int64_t b = 0; b < a.B; ++b) {
    for (int64_t t = 0; t < a.T; ++t) {
      const int32_t page = *reinterpret_cast<const int32_t*>(a.places.row(b, t, 0));
      const int32_t slot = *reinterpret_cast<const int32_t*>(a.places.row(b, t, 1));
      if (page < 0 || page >= a.pages || slot < 0 || slot >= a.slots) {
        throw std::out_of_range("A token's place lies outside its cache.");
      }
      for (int64_t h = 0; h < a.H; ++h) {
        for (int64_t d = 0; d < a.D; d += run) {
          std::memcpy(a.cache.row(page, h, slot) + d * a.item_size,
                      a.rows.row(b, h, t) + d * a.rows.strides[3], run * a.item_size);
        }
      }
    }
  }
  return true;
}

}  // namespace mk
