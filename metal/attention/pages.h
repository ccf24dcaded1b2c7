// Reading keys and values from their pages. `algorithms/formats.py` describes the codes.
#include "../tiles.h"

namespace mk {

// Stands for the greatest of no scores, where -inf would make NaN.
constant constexpr float kLowest = -3e38f;

struct Address {
  long page;
  long slot;
  long head;
  bool heads_first;
  bool wanted;  // otherwise nothing is read, and the row is zero
};

template <typename Strides>
inline long row_offset(Address at, Strides strides) {
  const long second = at.heads_first ? at.head : at.slot,
             third = at.heads_first ? at.slot : at.head;
  return at.page * strides[0] + second * strides[1] + third * strides[2];
}

inline float from_fp8(uint code) {
  const uint size = code & 127u;
  const float value = size < 8u ? float(size) / 512.0f : as_type<float>((size + (120u << 3)) << 20);
  return code > 127u ? -value : value;
}

// Channels [first, first + 8) of a row of `Width`. They share a scale, and fill one word or two.
template <int Width, int Bits, bool Fp8, int Group, typename Data, typename Scales, typename Biases,
          typename Strides>
inline void read_octet(thread float* to, Address at, int first, Data data, Strides data_strides,
                       Scales scales, Strides scale_strides, Biases biases, Strides bias_strides) {
  const long row = row_offset(at, data_strides);
  if (Bits == 0 || !at.wanted || first >= Width) {
    MK_UNROLL
    for (int i = 0; i < 8; ++i) {
      to[i] = read_if(at.wanted && first + i < Width, data,
                      size_t(row + (first + i) * data_strides[3]));
    }
    return;
  }
  const float scale =
      static_cast<float>(scales[row_offset(at, scale_strides) + first / Group * scale_strides[3]]);
  const float bias =
      static_cast<float>(biases[row_offset(at, bias_strides) + first / Group * bias_strides[3]]);
  uint word = 0;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int shift = i * Bits % 32;
    if (shift == 0) word = static_cast<uint>(data[row + (first + i) * Bits / 32 * data_strides[3]]);
    const uint code = (word >> shift) & ((1u << Bits) - 1u);
    to[i] = (Fp8 ? from_fp8(code) : float(code)) * scale + bias;
  }
}

// Over the four lanes that share a row of a tile.
inline float row_max(float x) {
  x = metal::max(x, simd_shuffle_xor(x, ushort(1)));
  return metal::max(x, simd_shuffle_xor(x, ushort(8)));
}

}  // namespace mk
