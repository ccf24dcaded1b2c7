// Rotates new keys, and turns keys and values into a cache's format, as `ops/kv_quantize/formats.py`
// does.
//
// Grid: x lane, y a few rows, each of one token and head. A lane owns eight consecutive channels,
// so `Lanes` neighbours share a row, and Group / 8 of them a scale and a bias. A value is
// scale * code + bias. With Bits = 0 only the data are written.
#include "../basics.h"

namespace mk {

// Both values are computed first, so the compiler has no reason to branch.
inline float chosen(bool condition, float if_true, float if_false) {
  return condition ? if_true : if_false;
}

inline float rounded(float x) { return static_cast<float>(static_cast<bfloat16_t>(x)); }

template <int Lanes>
MK_INLINE float group_max(float x) {
  MK_UNROLL
  for (ushort distance = 1; distance < Lanes; distance *= 2)
    x = metal::max(x, simd_shuffle_xor(x, distance));
  return x;
}

inline uint to_fp8(float x) {
  const float size = metal::min(metal::abs(x), 448.0f);
  const uint bits = as_type<uint>(size);
  const uint normal = ((bits + 0x7ffffu + ((bits >> 20) & 1u)) >> 20) - (120u << 3);
  const uint tiny = uint(metal::rint(size * 512.0f));
  return (size < 0.015625f ? tiny : normal) | (x < 0.0f ? 128u : 0u);
}

struct Affine {
  float scale;
  float bias;
};

template <int Bits, bool Fp8>
inline uint code_of(float x, Affine map) {
  const float value = (x - map.bias) / (map.scale > 0.0f ? map.scale : 1.0f);
  if (Fp8) return to_fp8(value);
  return uint(metal::min(metal::rint(value > 0.0f ? value : 0.0f), float((1 << Bits) - 1)));
}

// The least-squares line through a group's codes and values.
template <int Group>
MK_INLINE Affine refitted(const thread float* x, Affine map, float mean) {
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
  const float slope = rise / metal::max(run, 0.5f);
  const float scale = rounded(run > 0.0f ? slope : map.scale);
  return Affine{scale, rounded(mean - scale * middle)};
}

// A NaN reaches the bias, and so is never lost.
template <int Bits, bool Fp8, int Group>
MK_INLINE Affine affine_of(const thread float* x) {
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

// A lane past the end of the row reads the end again.
template <int D, typename Pointer>
MK_INLINE void read_octet(thread float* x, Pointer row, int first) {
  const int start = metal::min(first, D % 8 == 0 ? D - 8 : D - 1);
  MK_UNROLL
  for (int i = 0; i < 8; ++i)
    x[i] = static_cast<float>(row[D % 8 == 0 ? start + i : metal::min(start + i, D - 1)]);
}

// Turns `Count` channels from `first` on, which lie all in one half of the pairs or all past them.
// `turns` holds the token's cosines, and then its sines.
template <int Pairs, int Count, typename Keys, typename Turns>
MK_INLINE void turn_halves(thread float* x, Keys row, Turns turns, int first) {
  const int start = metal::min(first, 2 * Pairs - Count);
  const bool is_second = start >= Pairs;
  const int pair = is_second ? start - Pairs : start, partner = is_second ? pair : pair + Pairs;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) {
    const float other = static_cast<float>((row + partner)[i]);
    const float cosine = (turns + pair)[i], sine = (turns + pair)[Pairs + i];
    x[i] = chosen(first < 2 * Pairs, x[i] * cosine + (is_second ? other : -other) * sine, x[i]);
  }
}

// The same where a pair is two adjacent channels.
template <int Pairs, int Count, typename Turns>
MK_INLINE void turn_neighbours(thread float* x, Turns turns, int first) {
  const int pair = metal::min(first, 2 * Pairs - Count) / 2;
  MK_UNROLL
  for (int i = 0; i < Count; i += 2) {
    const float a = x[i], b = x[i + 1];
    const float cosine = (turns + pair)[i / 2], sine = (turns + pair)[Pairs + i / 2];
    x[i] = chosen(first < 2 * Pairs, a * cosine - b * sine, a);
    x[i + 1] = chosen(first < 2 * Pairs, b * cosine + a * sine, b);
  }
}

// In a single step, with wide loads, if the pairs end where a lane's channels do.
template <int Pairs, bool Interleaved, typename Keys, typename Turns>
MK_INLINE void turn_octet(thread float* x, Keys row, Turns turns, int first) {
  constexpr int kStep = Interleaved ? (Pairs % 4 == 0 ? 8 : 2) : (Pairs % 8 == 0 ? 8 : 1);
  MK_UNROLL
  for (int i = 0; i < 8; i += kStep) {
    if (Interleaved) {
      turn_neighbours<Pairs, kStep>(x + i, turns, first + i);
    } else {
      turn_halves<Pairs, kStep>(x + i, row, turns, first + i);
    }
  }
}

MK_INLINE void apply_signs(thread float* x, int first_place, float factor) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int place = first_place + i, pairs = place & (place >> 1);
    const int folded = (pairs ^ (pairs >> 4)) & 15;
    x[i] *= has_bit(0x6996u, folded) ? -factor : factor;  // that word lists the parity of 4 bits
  }
}

// As `mix` in ops/kv_quantize/outliers.py: first within a lane, and then among those of a group.
template <int Group>
MK_INLINE void mix_octet(thread float* x, int first) {
  apply_signs(x, first % Group, 1.0f);
  MK_UNROLL
  for (int distance = 1; distance < 8; distance *= 2) {
    MK_UNROLL
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      const float left = x[i], right = x[i + distance];
      x[i] = left + right;
      x[i + distance] = left - right;
    }
  }
  MK_UNROLL
  for (ushort lanes = 1; lanes < Group / 8; lanes *= 2) {
    const float sign = (first & (8 * lanes)) != 0 ? -1.0f : 1.0f;
    MK_UNROLL
    for (int i = 0; i < 8; ++i) x[i] = simd_shuffle_xor(x[i], lanes) + sign * x[i];
  }
  apply_signs(x, first % Group, metal::precise::rsqrt(float(Group)));
}

template <int D, typename Data>
MK_INLINE void write_floats(const thread float* x, device Data* row, int first) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (D % 8 == 0 || first + i < D) (row + first)[i] = static_cast<Data>(x[i]);
  }
}

template <int Bits, bool Fp8, typename Data>
MK_INLINE void write_codes(const thread float* x, Affine map, device Data* row, int first) {
  uint words[2] = {};
  MK_UNROLL
  for (int i = 0; i < 8; ++i)
    words[i * Bits / 32] |= code_of<Bits, Fp8>(x[i], map) << (i * Bits % 32);
  MK_UNROLL
  for (int i = 0; i < Bits / 4; ++i) (row + first * Bits / 32)[i] = static_cast<Data>(words[i]);
}

// Every lane helps to find the scales, and only those that are `wanted` write.
template <int D, int Bits, bool Fp8, int Group, typename Data>
MK_INLINE void write_octet(const thread float* x, size_t row, int first, bool wanted,
                           device Data* data, device bfloat16_t* scales,
                           device bfloat16_t* biases) {
  if (Bits == 0) {
    if (wanted) write_floats<D>(x, data + row * D, first);
    return;
  }
  const Affine map = affine_of<Bits, Fp8, Group>(x);
  if (!wanted) return;
  write_codes<Bits, Fp8>(x, map, data + row * (D * Bits / 32), first);
  if (first % Group == 0) {
    (scales + row * (D / Group))[first / Group] = static_cast<bfloat16_t>(map.scale);
    (biases + row * (D / Group))[first / Group] = static_cast<bfloat16_t>(map.bias);
  }
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
const uint lane = thread_index_in_simdgroup;
const int own_row = thread_position_in_grid.y * (32 / Lanes) + lane / Lanes,
          first = lane % Lanes * 8;
const bool wanted = own_row < rows && first < D;
const size_t row = metal::min(own_row, rows - 1), token = uint(row) / kv_heads;

float key[8], value[8];
mk::read_octet<D>(key, k + row * D, first);
mk::read_octet<D>(value, v + row * D, first);
if (Pairs > 0)
  mk::turn_octet<Pairs, Interleaved>(key, k + row * D, turns + token * 2 * Pairs, first);
if (Centred) {
  float centre[8];
  const size_t head = uint(token) / tokens * kv_heads + uint(row) % kv_heads;
  mk::read_octet<D>(centre, centres + head * D, first);
  MK_UNROLL
  for (int i = 0; i < 8; ++i) key[i] -= centre[i];
}
if (Mixed) mk::mix_octet<Group>(key, first);
mk::write_octet<D, Bits, Fp8, Group>(key, row, first, wanted, k_data, k_scales, k_biases);
if (!HasValues) return;
if (Mixed) mk::mix_octet<Group>(value, first);
mk::write_octet<D, Bits, Fp8, Group>(value, row, first, wanted, v_data, v_scales, v_biases);
