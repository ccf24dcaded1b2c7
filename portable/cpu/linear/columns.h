// A piece of a quantized weight, transposed so that each lane of a vector is one row.
//
// A product then sums nothing across lanes, and applies a group's scale to many outputs at once.
// The piece is transposed anew at each use, so the weight stays as its owner stored it.
#pragma once

#include "linear/coded.h"
#include "linear/codes.h"

namespace mk {

constexpr int64_t kPieceDepth = 1024;  // the most columns of a piece. It has kPanel rows

// The kPanel rows of a piece: kStreams sets of four, of which each starts `apart` rows after the
// last.
struct TileRows {
  static constexpr int kStreams = kPanel / 4;
  int64_t first, apart;

  int64_t at(int lane) const { return first + lane / 4 * apart + lane % 4; }
};

class Columns {
 public:
  static constexpr int64_t kMostGroups = kPieceDepth / kRun;

  Words codes[kPieceDepth * kBits / 32][kVecs];
  Vec scales[kMostGroups][kVecs], biases[kMostGroups][kVecs];

  // Reads `depth` columns from `column` on. Rows past the weight's last are zero.
  void read(const QuantizedWeight& weight, TileRows rows, int64_t column, int64_t depth) {
    const int64_t shift = __builtin_ctzll(weight.group);
    const int64_t group = column >> shift, groups = depth >> shift;
    const Source own_codes{weight.codes.from(column * kBits / 32), rows, weight.N};
    transpose_items(own_codes, depth * kBits / 32, 4, codes[0]);
    if constexpr (kMode == Mode::affine) {
      read_floats({weight.scales.from(group), rows, weight.N}, groups, scales[0]);
      read_floats({weight.biases.from(group), rows, weight.N}, groups, biases[0]);
    } else {
      read_bytes({weight.scales.from(group), rows, weight.N}, groups);
    }
  }

  // The weights of one column, for the rows of vector v.
  MK_INLINE Vec dequantized(uint32_t column, int64_t group, int v) const {
    const Words bits = bits_from(&codes[0][v], kVecs, column * kBits, kBits);
    return numbers_of(bits & kCodeMask) * scales[group][v] + biases[group][v];
  }

 private:
  struct Source {
    Table table;
    TileRows rows;
    int64_t N;
  };

  // Transposes `count` items of `size` bytes in each row, as whole quads of words.
  MK_INLINE static void transpose_items(const Source& from, int64_t count, int64_t size,
                                        Words* to) {
    const auto& [table, rows, N] = from;
    const int64_t bytes = count * size, padded = round_up(bytes, 16);
    // The last quad of a row may reach into later rows, but not past the end of the array.
    const int64_t later_rows = N - 1 - rows.at(kPanel - 1);
    const bool is_inside =
        later_rows >= 0 && (padded == bytes || later_rows * table.row_step >= 16);
    if (table.step != size || !is_inside) return transpose_copy(from, count, size, to);
    transpose_rows(table.row(rows.first), table.row_step, rows.apart * table.row_step, padded, to);
  }

  [[gnu::noinline]] static void transpose_copy(const Source& from, int64_t count, int64_t size,
                                               Words* to) {
    const auto& [table, rows, N] = from;
    const int64_t padded = round_up(count * size, 16), together = table.step == size ? count : 1;
    char copy[kPanel * kPieceDepth];
    std::memset(copy, 0, kPanel * padded);
    for (int lane = 0; lane < kPanel && rows.at(lane) < N; ++lane) {
      const char* row = table.row(rows.at(lane));
      for (int64_t i = 0; i < count; i += together) {
        std::memcpy(copy + lane * padded + i * size, row + i * table.step, together * size);
      }
    }
    transpose_rows(copy, padded, 4 * padded, padded, to);
  }

  [[gnu::noinline]] static void transpose_rows(const char* from, int64_t row_step, int64_t set_step,
                                               int64_t bytes, Words* to) {
    for (int v = 0; v < kVecs; ++v) {
      const char* rows = from + v * kLanes / 4 * set_step;
      _Pragma("GCC unroll 2")
      for (int64_t quad = 0; quad < bytes / 16; ++quad) {
        transpose_quads(rows + 16 * quad, row_step, set_step, to + 4 * quad * kVecs + v, kVecs);
      }
    }
  }

  MK_INLINE static void read_floats(const Source& from, int64_t groups, Vec* to) {
    const Dtype dtype = from.table.dtype;
    Words words[kMostGroups * kVecs];
    transpose_items(from, groups, from.table.item_size(), words);
    if (dtype == Dtype::kFloat32) return void(std::memcpy(to, words, groups * kPanel * 4));
    for (int64_t pair = 0; 2 * pair < groups; ++pair) {
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        const Words two = words[pair * kVecs + v];
        const bool is_bfloat = dtype == Dtype::kBfloat16;
        to[2 * pair * kVecs + v] = is_bfloat ? Vec(two << 16) : from_float16(two);
        to[(2 * pair + 1) * kVecs + v] =
            is_bfloat ? Vec(two & 0xffff0000) : from_float16(two >> 16);
      }
    }
  }

  // The low half of each word.
  MK_INLINE static Vec from_float16(Words words) {
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    const Narrow halves = __builtin_convertvector(words, Narrow);
    return widened(reinterpret_cast<const Float16*>(&halves));
  }

  void read_bytes(const Source& from, int64_t groups) {
    Words words[kMostGroups / 4][kVecs];
    transpose_items(from, groups, 1, words[0]);
    for (int64_t g = 0; g < groups; ++g) {
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        scales[g][v] = scales_of(words[g / 4][v] >> uint32_t(g % 4 * 8) & 255);
        biases[g][v] = biases_of(scales[g][v]);
      }
    }
  }
};

}  // namespace mk
