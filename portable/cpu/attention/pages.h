// Attention's arguments, and reading its keys and values from their pages.
#pragma once

#include <algorithm>
#include <utility>

#include "formats.h"
#include "linear/lanes.h"

namespace mk {

struct Attention {
  Tensor table, ranges, seen, shifts, bias;
  int64_t B, Tq, H, D, Hk, Dv, page_size, positions;
  Format format;
  int64_t heads_first, splits, threads;
  double scale, softcap;
  Tensor q, k, v, k_scales, k_biases, v_scales, v_biases;
  Tensor y, lse;
};

// The keys or the values of one row and head.
class Pages {
 public:
  Pages(const Attention& a, bool values, int64_t b, int64_t h)
      : a_(a),
        b_(b),
        width(values ? a.Dv : a.D),
        data(of_head(values ? a.v : a.k, h)),
        scales(of_head(values ? a.v_scales : a.k_scales, h)),
        biases(of_head(values ? a.v_biases : a.k_biases, h)) {}

  // The page of a position, and its slot there.
  std::pair<int64_t, int64_t> locate(int64_t position) const {
    if (a_.table.data == nullptr) return {b_, position};
    const char* page = a_.table.row(b_, position / a_.page_size);
    return {*reinterpret_cast<const int32_t*>(page), position % a_.page_size};
  }

  // Positions [first, first + count), as float32.
  void read(int64_t first, int64_t count, Matrix to) const {
    for (int64_t done = 0; done < count;) {
      const auto [page, slot] = locate(first + done);
      const int64_t run = std::min(count - done, a_.page_size - slot);
      const auto reader = a_.format.bits == 0   ? &Pages::widen
                          : a_.format.bits == 4 ? &Pages::decode<4, false>
                          : a_.format.fp8       ? &Pages::decode<8, true>
                                                : &Pages::decode<8, false>;
      (this->*reader)(page, slot, run, to.from(done, 0));
      done += run;
    }
  }

 private:
  // Indexed by page and slot.
  Tensor of_head(Tensor x, int64_t h) const {
    if (a_.heads_first) std::swap(x.strides[1], x.strides[2]);
    if (x.data) x.data += h * x.strides[2];
    return x;
  }

  void widen(int64_t page, int64_t slot, int64_t count, Matrix to) const {
    if (data.dtype == Dtype::kBfloat16) return widen_as<Bfloat16>(page, slot, count, to);
    if (data.dtype == Dtype::kFloat16) return widen_as<Float16>(page, slot, count, to);
    widen_as<float>(page, slot, count, to);
  }

  // The rows of the next call are asked for meanwhile, since memory rests while these are used.
  template <typename Element>
  void widen_as(int64_t page, int64_t slot, int64_t count, Matrix to) const {
    const int64_t width = this->width, ahead = count * data.strides[1];
    const bool is_in_vectors = data.strides[3] == sizeof(Element) && width % kLanes == 0;
    for (int64_t i = 0; i < count; ++i) {
      if (!is_in_vectors) {
        data.read(page, slot + i, 0, width, to[i]);
        continue;
      }
      const char* row = data.row(page, slot + i);
      for (size_t byte = 0; byte < width * sizeof(Element); byte += 64) {
        __builtin_prefetch(row + ahead + byte, 0, 2);
      }
      _Pragma("GCC unroll 4")
      for (int64_t d = 0; d < width; d += kLanes) {
        store(to[i] + d, widened(reinterpret_cast<const Element*>(row) + d));
      }
    }
  }

  template <int Bits, bool Fp8>
  void decode(int64_t page, int64_t slot, int64_t count, Matrix to) const {
    // Copies stay in registers.
    const Tensor data = this->data, scales = this->scales, biases = this->biases;
    const int64_t group = a_.format.group, width = this->width, step = data.strides[3];
    for (int64_t i = 0; i < count; ++i) {
      const char *words = data.row(page, slot + i), *scale = scales.row(page, slot + i),
                 *bias = biases.row(page, slot + i);
      for (float *out = to[i], *end = out + width; out < end;) {
        const float s = scalar_of(scale, scales.dtype), b = scalar_of(bias, biases.dtype);
        for (const float* group_end = out + group; out < group_end; out += 16) {
          decode_octet<Bits, Fp8>(words, step, s, b, out);
          decode_octet<Bits, Fp8>(words + Bits / 4 * step, step, s, b, out + 8);
          words += Bits / 2 * step;
        }
        scale += scales.strides[3];
        bias += biases.strides[3];
      }
    }
  }

  const Attention& a_;
  const int64_t b_;

 public:
  const int64_t width;
  const Tensor data, scales, biases;
};

}  // namespace mk
