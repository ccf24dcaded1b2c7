// Rotates new keys, and turns keys and values into a cache's format, as `algorithms/formats.py` does.
//
// Grid: x lane, y token and head. A lane owns eight consecutive channels, so Group / 8 neighbours
// share a scale and a bias. With Bits = 0 only the data are written.
#include "../basics.h"

namespace mk {

inline float rounded(float x) { return static_cast<float>(static_cast<bfloat16_t>(x)); }

template <int Lanes>
inline float group_max(float x) {
  MK_UNROLL
  for (ushort distance = 1; distance < Lanes; distance *= 2)
    x = metal::max(x, simd_shuffle_xor(x, distance));
  return x;
}

inline uint to_fp8(float x) {
  const float size = metal::min(metal::abs(x), 448.0f);
  const uint bits = as_type<uint>(size);
  const uint normal = ((bits + 0x7ffffu + ((bits >> 20) & 1u)) >> 20) - (120u << 3);
  return (size < 0.015625f ? uint(metal::rint(size * 512.0f)) : normal) | (x < 0.0f ? 128u : 0u);
}

struct Affine {
  float scale;
  float bias;
};

template <int Bits, bool Fp8>
inline uint code_of(float x, Affine map) {
  const float value = (x - map.bias) / (map.scale > 0.0f ? map.scale : 1.0f);
  if (Fp8) return to_fp8(value);
  return value > 0.0f ? uint(metal::min(metal::rint(value), float((1 << Bits) - 1))) : 0u;
}

// The least-squares line through a group's codes and values.
template <int Group>
inline Affine refitted(const thread float* x, Affine map, float mean) {
  float codes[8], middle = 0.0f, rise = 0.0f, run = 0.0f;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    codes[i] = float(code_of<4, false>(x[i], map));
    middle += codes[i];
  }
  middle = group_sum<Group / 8>(middle) / float(Group);
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    rise += (codes[i] - middle) * (x[i] - mean);
    run += (codes[i] - middle) * (codes[i] - middle);
  }
  rise = group_sum<Group / 8>(rise);
  run = group_sum<Group / 8>(run);
  const float scale = rounded(run > 0.0f ? rise / run : map.scale);
  return Affine{scale, rounded(mean - scale * middle)};
}

// A NaN reaches the bias, and so is never lost.
template <int Bits, bool Fp8, int Group>
inline Affine affine_of(const thread float* x) {
  float low = x[0], high = x[0], mean = 0.0f;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    low = metal::min(low, x[i]);
    high = metal::max(high, x[i]);
    mean += x[i];
  }
  low = -group_max<Group / 8>(-low);
  high = group_max<Group / 8>(high);
  mean = group_sum<Group / 8>(mean) / float(Group);
  const float bias = rounded(Fp8 || metal::isnan(mean) ? mean : low);
  if (Fp8) return Affine{rounded(metal::max(high - bias, bias - low) / 448.0f), bias};
  const Affine map = {rounded((high - bias) / float((1 << Bits) - 1)), bias};
  return Bits == 4 ? refitted<Group>(x, map, mean) : map;
}

template <int D, int Bits, bool Fp8, int Group, typename Data>
inline void write_octet(const thread float* x, size_t row, int first, device Data* data,
                        device bfloat16_t* scales, device bfloat16_t* biases) {
  const size_t at = row * D + first;
  if (Bits == 0) {
    MK_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (first + i < D) data[at + i] = static_cast<Data>(x[i]);
    }
    return;
  }
  const Affine map = affine_of<Bits, Fp8, Group>(x);
  if (first >= D) return;
  if (first % Group == 0) {
    scales[at / Group] = static_cast<bfloat16_t>(map.scale);
    biases[at / Group] = static_cast<bfloat16_t>(map.bias);
  }
  uint word = 0;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    word |= code_of<Bits, Fp8>(x[i], map) << (i * Bits % 32);
    if ((i + 1) * Bits % 32 != 0) continue;
    data[(at + i) * Bits / 32] = static_cast<Data>(word);
    word = 0;
  }
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
const size_t row = thread_position_in_grid.y, token = row / k_shape[2];
const int first = 8 * thread_index_in_simdgroup;

float key[8], value[8];
MK_UNROLL
for (int i = 0; i < 8; ++i) {
  const int channel = first + i;
  key[i] = mk::read_if(channel < D, k, row * D + channel);
  value[i] = mk::read_if(channel < D, v, row * D + channel);
  if (channel >= 2 * pairs) continue;
  const bool second = interleaved != 0 ? channel % 2 == 1 : channel >= pairs;
  const int pair = interleaved != 0 ? channel / 2 : channel % pairs,
            apart = interleaved != 0 ? 1 : pairs;
  const float other = static_cast<float>(k[row * D + (second ? channel - apart : channel + apart)]);
  const float cosine = turns[2 * token * pairs + pair],
              sine = turns[(2 * token + 1) * pairs + pair];
  key[i] = key[i] * cosine + (second ? other : -other) * sine;
}
mk::write_octet<D, Bits, Fp8, Group>(key, row, first, k_data, k_scales, k_biases);
mk::write_octet<D, Bits, Fp8, Group>(value, row, first, v_data, v_scales, v_biases);
