// The product of a block of a quantized weight's rows with one or two tokens.
//
// It waits for memory, so it reads each code once, where it lies. Memory gives a core half as much
// again from four long streams as from one. So the block is cut into four streams of rows, and a
// turn takes a row from each. A vector holds one step of a row.
#pragma once

#include "formats.h"
#include "functions.h"
#include "linear/activations.h"

namespace mk {

constexpr int kRowStreams = 4;

template <typename Math, int M>
class CodedRows {
 public:
  // The streams must be equally long, the rows contiguous, and no code may lie in two words.
  static void multiply(const Block& block, const Block& next, const Token* const* tokens,
                       Matrix outputs) {
    const QuantizedWeight& weight = *block.weight;
    const int64_t turns = block.count / kRowStreams;
    const int64_t ahead = std::min(ceil_div(kBytesAhead, weight.K * kBits / 8), turns);
    Turn now = first_turn(block), later = first_turn(block, ahead);
    now.prefetch();
    const CodedRows product(weight, tokens);
    for (int64_t turn = 0; turn < turns; ++turn) {
      if (turn + ahead == turns && next.count > 0) later = first_turn(next);
      Quad sums[M];
      const bool is_in_place = block.first + turn + 3 * turns < product.rows_in_place_;
      product.run_turn(now, later, is_in_place, sums);
      MK_UNROLL
      for (int i = 0; i < M * kRowStreams; ++i) {
        outputs[i / kRowStreams][turn + i % kRowStreams * turns] =
            sums[i / kRowStreams][i % kRowStreams];
      }
      now.advance(weight);
      later.advance(weight);
    }
  }

 private:
  using Sum = typename Math::Sum;
  using Totals = Vec[M][kRowStreams];
  static constexpr int kBytesAhead = 768;
  static constexpr int kInLane = 32 / kBits, kStep = kInLane * kLanes;  // in codes
  static constexpr int kVectors = kInLane / Math::kInWord;              // that a step unpacks to

  // The same place in each stream.
  struct Streams {
    const char* first;
    int64_t step;

    const char* operator[](int stream) const { return first + stream * step; }
  };

  struct Turn {
    Streams codes, scales, biases;

    // The start of each stream, which arrives while the tokens are arranged.
    MK_INLINE void prefetch() const {
      MK_UNROLL
      for (int i = 0; i < 2 * kRowStreams; ++i) {
        __builtin_prefetch(scales[i / 2] + i % 2 * 64);
        __builtin_prefetch(biases[i / 2] + i % 2 * 64);
      }
      for (int byte = 0; byte < 512; byte += 64) {
        MK_UNROLL
        for (int r = 0; r < kRowStreams; ++r) __builtin_prefetch(codes[r] + byte);
      }
    }

    MK_INLINE void advance(const QuantizedWeight& weight) {
      codes.first += weight.codes.row_step;
      scales.first += weight.scales.row_step;
      biases.first += weight.biases.row_step;
    }
  };

  static Turn first_turn(const Block& block, int64_t skipped = 0) {
    const auto streams = [&](const Table& table) {
      return Streams{table.row(block.first + skipped), block.count / kRowStreams * table.row_step};
    };
    return {streams(block.weight->codes), streams(block.weight->scales),
            streams(block.weight->biases)};
  }

  // What belongs to kLanes groups.
  struct Chunk {
    Vec x_scales[M], x_sums[M];
    Vec scales[kRowStreams], biases[kRowStreams];  // of this turn's rows
    Words in_row;  // a lane past the end of a row holds the next row's, which need not be finite
  };

  // A token's outlier, and where its weights lie.
  struct Outlier {
    Quad values;
    QuadWords shifts;    // of its code within a word
    int64_t byte;        // of that word within a row
    const Quad* scales;  // in a transposed chunk, where the biases follow kLanes quads later
  };

  struct Lane {
    static constexpr uint32_t of(size_t lane) { return lane; }
  };

  CodedRows(const QuantizedWeight& weight, const Token* const* tokens) : weight_(weight) {
    const int64_t chunks = ceil_div(groups_, kLanes), in_chunk = sizeof(Chunk) / sizeof(Vec);
    const int64_t x_size = steps_ * M * kVectors, factors_size = M * kRowStreams * (chunks + 1);
    static thread_local std::vector<Vec> kept;
    kept.resize(std::max<size_t>(kept.size(), x_size + factors_size + chunks * in_chunk));
    x_ = reinterpret_cast<uint32_t*>(kept.data());
    factors_ = {reinterpret_cast<float*>(kept.data() + x_size), (chunks + 1) * kLanes};
    chunks_ = reinterpret_cast<Chunk*>(kept.data() + x_size + factors_size);
    for (int64_t i = 0; i < chunks; ++i) {
      chunks_[i] = Chunk();
      chunks_[i].in_row = Words(numbered<Lane>(EveryLane()) < uint32_t(groups_ - i * kLanes));
    }
    for (int m = 0; m < M; ++m) arrange(*tokens[m], m);
    place_outliers(tokens);
  }

  void place_outliers(const Token* const* tokens) {
    static thread_local std::vector<Outlier> kept;
    size_t count = 0;
    for (int m = 0; m < M; ++m) count += tokens[m]->outliers.size();
    kept.resize(std::max(kept.size(), count));
    Outlier* next = outliers_[0] = kept.data();
    for (int m = 0; m < M; ++m) {
      for (const Token::Outlier* x = tokens[m]->outliers.data(); x->column < weight_.K; ++x) {
        const uint32_t group = x->column >> group_shift_, lane = group % kLanes;
        const Quad* scales =
            reinterpret_cast<const Quad*>(&chunks_[group / kLanes].scales[lane % 4]);
        *next++ = {Quad{} + x->value, QuadWords{} + x->column % kInLane * kBits,
                   x->column / kInLane * 4, scales + lane / 4};
      }
      outliers_[m + 1] = next;
    }
  }

  // Puts a token's words in the order of a step's vectors, with zeros up to a whole step.
  void arrange(const Token& token, int m) {
    constexpr int64_t kWords = kVectors * kLanes;
    for (int64_t s = 0; s < steps_; ++s) {
      const uint32_t* from = &token.words[s * kWords];
      uint32_t last[kWords];
      if (const size_t left = token.words.size() - s * kWords; left < kWords) {
        std::fill(std::copy_n(from, left, last), last + kWords, 0);
        from = last;
      }
      Words vectors[kVectors];
      MK_UNROLL
      for (int j = 0; j < kVectors; ++j) vectors[j] = load_words(from + j * kLanes);
      deinterleave(vectors);
      std::memcpy(x_ + (s * M + m) * kWords, vectors, sizeof vectors);
    }
    for (size_t g = 0; g < token.groups.size(); ++g) {
      chunks_[g / kLanes].x_scales[m][g % kLanes] = token.groups[g].scale;
      chunks_[g / kLanes].x_sums[m][g % kLanes] = token.groups[g].sum;
    }
  }

  // The scales of the first so many rows can be read in whole vectors, without leaving their array.
  int64_t rows_in_place() const {
    const Table &scales = weight_.scales, &biases = weight_.biases;
    const auto rows = [&](const Table& table) -> int64_t {
      if (table.step != (kMode == Mode::affine ? table.item_size() : 1) || table.row_step <= 0) return 0;
      return weight_.N -
             ceil_div((round_up(groups_, kLanes) - groups_) * table.step, table.row_step);
    };
    if (kMode != Mode::affine) return rows(scales);
    return scales.dtype == biases.dtype ? std::min(rows(scales), rows(biases)) : 0;
  }

  MK_INLINE void run_turn(const Turn& now, const Turn& later, bool is_in_place,
                          Quad (&results)[M]) const {
    Totals totals = {};
    const Dtype dtype = weight_.scales.dtype;
    if (!is_in_place) {
      start_rows(totals, [&](int r, int64_t g) { return copied(now.scales[r], now.biases[r], g); });
    } else if constexpr (kMode != Mode::affine) {
      start_rows_in_place<uint8_t>(now, later, totals);
    } else if (dtype == Dtype::kBfloat16) {
      start_rows_in_place<Bfloat16>(now, later, totals);
    } else if (dtype == Dtype::kFloat16) {
      start_rows_in_place<Float16>(now, later, totals);
    } else {
      start_rows_in_place<float>(now, later, totals);
    }

    const Streams codes = now.codes;
    const int64_t whole_steps = uint64_t(weight_.K) / kStep;
    const auto add_whole_steps = [&](bool is_one_group) MK_INLINE {
      for (int64_t s = 0; s < whole_steps; ++s) {
        add_step(s, is_one_group, totals, [&](int r) MK_INLINE {
          __builtin_prefetch(later.codes[r] + s * sizeof(Words));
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
    for (int64_t i = 0; outliers_[0] != outliers_[M] && i * kLanes < groups_; ++i) {
      transpose_in_quads(chunks_[i].scales);
      transpose_in_quads(chunks_[i].biases);
    }
    MK_UNROLL
    for (int m = 0; m < M; ++m) results[m] = sums(totals[m]) + outliers_of(m, codes);
  }

  struct Scales {
    Vec scales, biases;
  };

  template <typename Element>
  MK_INLINE void start_rows_in_place(const Turn& now, const Turn& later, Totals& totals) const {
    start_rows(totals, [&](int r, int64_t g) MK_INLINE -> Scales {
      const auto read = [&](Streams own, Streams ahead) MK_INLINE {
        __builtin_prefetch(ahead[r] + g * sizeof(Element) + 64);
        return widened(reinterpret_cast<const Element*>(own[r]) + g);
      };
      if constexpr (kMode == Mode::affine) {
        return {read(now.scales, later.scales), read(now.biases, later.biases)};
      } else {
        const Vec scales = scales_of(read(now.scales, later.scales));
        return {scales, biases_of(scales)};
      }
    });
  }

  // Those of a row's groups from `g` on, wherever they lie.
  [[gnu::noinline]] Scales copied(const char* scales, const char* biases, int64_t g) const {
    Scales found{};
    Words bytes{};
    for (int64_t i = 0; i < std::min<int64_t>(kLanes, groups_ - g); ++i) {
      const char* scale = scales + (g + i) * weight_.scales.step;
      if constexpr (kMode == Mode::affine) {
        found.scales[i] = scalar_of(scale, weight_.scales.dtype);
        found.biases[i] = scalar_of(biases + (g + i) * weight_.biases.step, weight_.biases.dtype);
      } else {
        bytes[i] = uint8_t(*scale);
      }
    }
    return kMode == Mode::affine ? found : Scales{scales_of(bytes), biases_of(scales_of(bytes))};
  }

  // Works out the factors of this turn's rows, and adds what their biases give.
  template <typename Read>
  MK_INLINE void start_rows(Totals& totals, const Read& read) const {
    Chunk* chunk = chunks_;
    for (int64_t g = 0; g < groups_; g += kLanes, ++chunk) {
      const Words in_row = chunk->in_row;
      MK_UNROLL
      for (int r = 0; r < kRowStreams; ++r) {
        const Scales found = read(r, g);
        const Vec scales = chunk->scales[r] = Vec(Words(found.scales) & in_row);
        Vec biases = chunk->biases[r] = Vec(Words(found.biases) & in_row);
        if constexpr (Math::kHasSignedCodes) biases += 128 * scales;
        MK_UNROLL
        for (int m = 0; m < M; ++m) {
          *reinterpret_cast<Vec*>(factors_[m * kRowStreams + r] + g) = scales * chunk->x_scales[m];
          totals[m][r] += biases * chunk->x_sums[m];
        }
      }
    }
  }

  // Each stage is done for all rows before the next, so that few instructions wait for another.
  template <typename Load>
  MK_INLINE void add_step(int64_t s, bool is_one_group, Totals& totals,
                          const Load& load_codes) const {
    const int64_t group = s * kStep >> group_shift_;
    constexpr int kTogether = kRowStreams / M;  // for which there are registers
    MK_UNROLL
    for (int first = 0; first < kRowStreams; first += kTogether) {
      Words packed[kTogether];
      Sum sums[kRowStreams] = {};  // by row and token
      MK_UNROLL
      for (int r = 0; r < kTogether; ++r) packed[r] = in_order(load_codes(first + r));
      MK_UNROLL
      for (int i = 0; i < kRowStreams; ++i) {
        _Pragma("GCC unroll 32")
        for (int j = 0; j < kVectors; ++j) {
          const Words x = load_words(x_ + ((s * M + i % M) * kVectors + j) * kLanes);
          sums[i] = Math::add(sums[i], Unpacking<Math>::vector(packed + i / M, 1, j), x);
        }
      }
      MK_UNROLL
      for (Sum& sum : sums) sum = in_order(Math::end(Sum{}, sum));
      MK_UNROLL
      for (int i = 0; i < kRowStreams; ++i) {
        const float* factors = factors_[i % M * kRowStreams + first + i / M] + group;
        const Vec factor = is_one_group ? splat(*factors) : looked_up(factors, groups_of_lanes_);
        totals[i % M][first + i / M] += in_order(__builtin_convertvector(sums[i], Vec)) * factor;
      }
    }
  }

  MK_INLINE Quad outliers_of(int m, Streams codes) const {
    Quad total{};
    const char* const rows[] = {codes[0], codes[1], codes[2], codes[3]};
    for (const Outlier* x = outliers_[m]; x != outliers_[m + 1]; ++x) {
      const auto word = [&](int r) {
        return *reinterpret_cast<const uint32_t*>(rows[r] + x->byte);
      };
      const QuadWords own = QuadWords{word(0), word(1), word(2), word(3)} >> x->shifts & kCodeMask;
      total += (numbers_of_quad(own) * x->scales[0] + x->scales[kLanes]) * x->values;
    }
    return total;
  }

  const QuantizedWeight weight_;
  const uint32_t group_shift_ = __builtin_ctzll(weight_.group);
  const int64_t groups_ = weight_.K >> group_shift_, steps_ = ceil_div(weight_.K, kStep);
  const int64_t rows_in_place_ = rows_in_place();
  const Words groups_of_lanes_ = numbered<Lane>(EveryLane()) * kInLane >> group_shift_;
  uint32_t* x_;     // by step, token and vector
  Matrix factors_;  // a row's scales times a token's, by token, stream and group
  Chunk* chunks_;
  Outlier* outliers_[M + 1];  // where each token's begin
};

}  // namespace mk
