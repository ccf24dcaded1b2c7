// The product of a block of a quantized weight's rows with one or two tokens.
//
// It waits for memory, so it reads each code once, where it lies. A vector holds one step of a row,
// and four rows are in progress. They lie far apart, since memory gives a core half as much again
// from four long streams as from one.
#pragma once

#include "functions.h"
#include "linear/activations.h"
#include "linear/blocks.h"

namespace mk {

template <typename Math, int M>
class CodedRows {
 public:
  // The rows must be contiguous, and no code may lie in two words.
  static void multiply(const Block& block, const Block& next, const Token* const* tokens,
                       Matrix outputs) {
    const CodedRows product(*block.weight, tokens);
    const int64_t turns = ceil_div(block.count, kRows);
    const int64_t ahead = ceil_div(kBytesAhead, block.weight->K * kBits / 8);
    for (int64_t turn = 0; turn < turns; ++turn) {
      const bool goes_on = turn + ahead >= turns && next.count > 0;
      const Turn later = goes_on ? turn_of(next, turn + ahead - turns) : turn_of(block, turn + ahead);
      const Turn now = turn_of(block, turn);
      Quad sums[M];
      product.run_turn(now, later, sums);
      MK_UNROLL
      for (int i = 0; i < M * kRows; ++i) {
        outputs[i / kRows][now.rows[i % kRows] - block.first] = sums[i / kRows][i % kRows];
      }
    }
  }

 private:
  using Sum = typename Math::Sum;
  static constexpr int kRows = 4, kBytesAhead = 1024;
  static constexpr int kInLane = 32 / kBits, kStep = kInLane * kLanes;  // in codes
  static constexpr int kVectors = kInLane / Math::kInWord;              // that a step unpacks to

  struct Turn {
    const QuantizedWeight& weight;
    int64_t rows[kRows];
  };

  // Rows past the block's last repeat it.
  MK_INLINE static Turn turn_of(const Block& block, int64_t turn) {
    Turn found{*block.weight, {}};
    MK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      found.rows[r] = block.first + std::min(turn + r * ceil_div(block.count, kRows), block.count - 1);
    }
    return found;
  }

  struct Lane {
    static constexpr uint32_t of(size_t lane) { return lane; }
  };

  // Puts the tokens' words in the order of a step's vectors.
  CodedRows(const QuantizedWeight& weight, const Token* const* tokens)
      : weight_(weight), tokens_(tokens) {
    static thread_local std::vector<Vec> kept;
    const int64_t chunks = ceil_div(groups_, kLanes);
    kept.assign(steps_ * M * kVectors + (chunks + 1) * kInChunk, Vec{});
    x_ = reinterpret_cast<Words*>(kept.data());
    chunks_ = reinterpret_cast<Chunk*>(kept.data() + steps_ * M * kVectors);
    for (int m = 0; m < M; ++m) {
      const uint32_t* words = tokens[m]->words.data();
      for (uint64_t word = 0; word < uint64_t(weight.K / kInLane); ++word) {
        MK_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          x_[(word / kLanes * M + m) * kVectors + j][word % kLanes] = words[word * kVectors + j];
        }
      }
      for (uint64_t g = 0; g < uint64_t(groups_); ++g) {
        chunks_[g / kLanes].x_scales[m][g % kLanes] = tokens[m]->groups[g].scale;
        chunks_[g / kLanes].x_sums[m][g % kLanes] = tokens[m]->groups[g].sum;
      }
    }
  }

  // What belongs to kLanes groups.
  struct Chunk {
    Vec x_scales[M], x_sums[M];
    Vec scales[kRows], biases[kRows];  // of the rows in progress
    Vec factors[M][kRows];             // a row's scales times a token's
  };
  static constexpr int64_t kInChunk = sizeof(Chunk) / sizeof(Vec);

  MK_INLINE void run_turn(const Turn& now, const Turn& later, Quad (&results)[M]) const {
    Vec totals[M][kRows] = {};
    for (int64_t g = 0; g < groups_; g += kLanes) read_chunk(now, later, g, totals);
    const char *codes[kRows], *later_codes[kRows];
    MK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      codes[r] = weight_.codes.row(now.rows[r]);
      later_codes[r] = later.weight.codes.row(later.rows[r]);
    }
    const int64_t whole_steps = weight_.K / kStep;
    const auto add_whole_steps = [&](auto is_one_group) MK_INLINE {
      for (int64_t s = 0; s < whole_steps; ++s) {
        add_step(s, is_one_group, totals, [&](int r) MK_INLINE {
          __builtin_prefetch(later_codes[r] + s * sizeof(Words));
          return load_words(codes[r] + s * sizeof(Words));
        });
      }
    };
    weight_.group >= kStep ? add_whole_steps(true) : add_whole_steps(false);
    if (whole_steps < steps_) {
      const int words = weight_.K % kStep / kInLane;
      add_step(whole_steps, false, totals, [&](int r) MK_INLINE {
        return load_first_words(codes[r] + whole_steps * sizeof(Words), words);
      });
    }
    MK_UNROLL
    for (int m = 0; m < M; ++m) results[m] = sums(totals[m]) + outliers_of(*tokens_[m], codes);
  }

  // Reads the scales of the groups from `g` on, and adds what their biases give.
  MK_INLINE void read_chunk(const Turn& now, const Turn& later, int64_t g, Vec (&totals)[M][kRows]) const {
    Chunk& chunk = chunks_[uint64_t(g) / kLanes];
    // A lane past the end of a row holds the next row's, which need not be finite.
    const Words in_row = Words(Ints(numbered<Lane>(EveryLane())) < int32_t(groups_ - g));
    const bool is_in_place = now.rows[kRows - 1] < rows_in_place_;
    MK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto read = [&](const Table& table, const Table& later_table) MK_INLINE {
        __builtin_prefetch(later_table.row(later.rows[r]) + (g + kLanes) * table.step);
        const char* from = table.row(now.rows[r]) + g * table.step;
        return Vec(Words(is_in_place ? widen(from, table.dtype) : widen_copy(table, from, groups_ - g)) & in_row);
      };
      const Vec scales = read(weight_.scales, later.weight.scales);
      Vec biases = kMode == Mode::affine ? read(weight_.biases, later.weight.biases) : biases_of(scales);
      chunk.scales[r] = scales;
      chunk.biases[r] = biases;
      if constexpr (Math::kHasSignedCodes) biases += 128 * scales;
      MK_UNROLL
      for (int m = 0; m < M; ++m) {
        chunk.factors[m][r] = scales * chunk.x_scales[m];
        totals[m][r] += biases * chunk.x_sums[m];
      }
    }
  }

  // A vector of scales or biases.
  MK_INLINE static Vec widen(const char* from, Dtype dtype) {
    if constexpr (kMode != Mode::affine) {
      uint8_t __attribute__((vector_size(kLanes))) bytes;
      std::memcpy(&bytes, from, kLanes);
      return scales_of(__builtin_convertvector(bytes, Words));
    }
    if (dtype == Dtype::kBfloat16) return widened(reinterpret_cast<const Bfloat16*>(from));
    if (dtype == Dtype::kFloat16) return widened(reinterpret_cast<const Float16*>(from));
    return widened(reinterpret_cast<const float*>(from));
  }

  [[gnu::noinline]] static Vec widen_copy(const Table& table, const char* from, int64_t count) {
    alignas(Vec) char copy[sizeof(Vec)] = {};
    const int64_t size = scale_size(table);
    for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) {
      std::memcpy(copy + i * size, from + i * table.step, size);
    }
    return widen(copy, table.dtype);
  }

  // The first so many rows can be read in whole vectors without leaving the array.
  int64_t rows_in_place(const Table& table) const {
    if (table.data == nullptr) return weight_.N;
    const int64_t beyond = (round_up(groups_, kLanes) - groups_) * table.step;
    if (table.step != scale_size(table) || table.row_step <= 0) return 0;
    return weight_.N - ceil_div(beyond, table.row_step);
  }

  template <typename Load>
  MK_INLINE void add_step(int64_t s, bool is_one_group, Vec (&totals)[M][kRows], const Load& load_codes) const {
    const uint64_t group = uint64_t(s * kStep) >> group_shift_;
    const Chunk& chunk = chunks_[group / kLanes];
    MK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words packed = Words(in_register(Vec(load_codes(r))));
      MK_UNROLL
      for (int m = 0; m < M; ++m) {
        Sum sum{};
        _Pragma("GCC unroll 32")
        for (int j = 0; j < kVectors; ++j) {
          sum = Math::add(sum, Unpacking<Math>::vector(&packed, 1, j), x_[(s * M + m) * kVectors + j]);
        }
        const float* factors = reinterpret_cast<const float*>(&chunk.factors[m][r]) + group % kLanes;
        const Vec factor = is_one_group ? splat(*factors) : looked_up(factors, groups_of_lanes_);
        totals[m][r] += __builtin_convertvector(Math::end(Sum{}, sum), Vec) * factor;
      }
    }
  }

  MK_INLINE Quad outliers_of(const Token& token, const char* const (&codes)[kRows]) const {
    Quad total{};
    for (const Token::Outlier* x = token.outliers.data(); x->column < weight_.K; ++x) {
      const uint32_t group = x->column >> group_shift_, lane = group % kLanes;
      const Chunk& chunk = chunks_[group / kLanes];
      const auto of_rows = [&](const Vec(&by_row)[kRows]) MK_INLINE {
        return Quad{by_row[0][lane], by_row[1][lane], by_row[2][lane], by_row[3][lane]};
      };
      const auto word = [&](int r) { return reinterpret_cast<const uint32_t*>(codes[r])[x->column / kInLane]; };
      const Words words{word(0), word(1), word(2), word(3)};
      const Vec numbers = numbers_of(words >> x->column % kInLane * kBits & kCodeMask);
      const Quad own{numbers[0], numbers[1], numbers[2], numbers[3]};
      total += (own * of_rows(chunk.scales) + of_rows(chunk.biases)) * x->value;
    }
    return total;
  }

  const QuantizedWeight weight_;
  const Token* const* const tokens_;
  const uint32_t group_shift_ = __builtin_ctzll(weight_.group);
  const int64_t groups_ = weight_.K >> group_shift_, steps_ = ceil_div(weight_.K, kStep);
  const int64_t rows_in_place_ = std::min(rows_in_place(weight_.scales), rows_in_place(weight_.biases));
  const Words groups_of_lanes_ = numbered<Lane>(EveryLane()) * kInLane >> group_shift_;
  Words* x_;  // by step, token and vector
  Chunk* chunks_;
};

}  // namespace mk
