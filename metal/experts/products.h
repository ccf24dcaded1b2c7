// Products of a vector with four neighbouring rows of a quantized weight.
//
// At each turn a lane takes a piece of 16 columns: it reads those of the vector once, and their
// codes in each row. A piece lies within one group, so it has one scale.

#include "../basics.h"

namespace mk {

constant constexpr int kRows = 4;
constant constexpr int kPiece = 16;

// Scales of one byte mean mxfp4, which has no biases.
template <typename Scale>
struct Rows {
  const device uint* codes;
  const device Scale* scales;
  const device Scale* biases;
};

// The rows from `first` on.
template <int Bits, int Group, typename Scale>
MK_INLINE Rows<Scale> rows_of(const device uint* codes, const device Scale* scales,
                              const device Scale* biases, size_t first, int columns) {
  const size_t groups = first * (columns / Group);
  return Rows<Scale>{codes + first * (columns / (32 / Bits)), scales + groups, biases + groups};
}

template <typename Scale>
inline float factor_of(Scale scale) {
  return static_cast<float>(scale);
}

inline float factor_of(unsigned char exponent) {
  return as_type<float>(static_cast<uint>(exponent) << 23);
}

// An affine code is masked where it lies in its word. Dividing x once saves every row a shift.
template <int Bits>
MK_INLINE float dot_affine(Run<kPiece> x, const thread uint* words) {
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < kPiece; ++i) {
    const int shift = i * Bits % 32;
    const uint code = words[i * Bits / 32] & (((1u << Bits) - 1u) << shift);
    total += static_cast<float>(code) * (x.at[i] * (1.0f / static_cast<float>(1u << shift)));
  }
  return total;
}

// An mxfp4 code's bits, moved to their places in a float16, give its value over 2^14. The codes
// that lie 16 bits apart move together.
MK_INLINE float dot_fp4(Run<kPiece> x, const thread uint* words) {
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < kPiece / 2; ++i) {
    const int column = i / 4 * 8 + i % 4;
    const uint codes = words[i / 4] >> (i % 4 * 4);
    const uint pair = ((codes & 0x00070007u) << 9) | ((codes & 0x00080008u) << 12);
    const float low = static_cast<float>(as_type<float16_t>(static_cast<ushort>(pair)));
    const float high = static_cast<float>(as_type<float16_t>(static_cast<ushort>(pair >> 16)));
    total += low * x.at[column];
    total += high * x.at[column + 4];
  }
  return total * 16384.0f;
}

// What a lane has read of the rows. All loads come before any arithmetic, so that they overlap.
template <int Bits, typename Scale>
struct Piece {
  uint words[kRows][kPiece * Bits / 32];
  Scale scales[kRows], biases[kRows];
};

template <int Bits, int Group, typename Scale>
MK_INLINE Piece<Bits, Scale> load_piece(Rows<Scale> rows, int columns, uint column) {
  Piece<Bits, Scale> piece;
  MK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const uint start = static_cast<uint>(r * columns) + column;
    const device uint* words = rows.codes + start / (32 / Bits);
    MK_UNROLL
    for (int i = 0; i < kPiece * Bits / 32; ++i) piece.words[r][i] = words[i];
    piece.scales[r] = rows.scales[start / Group];
    piece.biases[r] = sizeof(Scale) == 1 ? Scale(0) : rows.biases[start / Group];
  }
  return piece;
}

template <int Bits, typename Scale>
MK_INLINE void add_products(thread Run<kRows>& sums, Piece<Bits, Scale> piece, Run<kPiece> x) {
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < kPiece; ++i) total += x.at[i];
  MK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float factor = factor_of(piece.scales[r]);
    if (sizeof(Scale) == 1) {
      sums.at[r] += factor * dot_fp4(x, piece.words[r]);
    } else {
      sums.at[r] += factor * dot_affine<Bits>(x, piece.words[r]);
      sums.at[r] += static_cast<float>(piece.biases[r]) * total;
    }
  }
}

}  // namespace mk
