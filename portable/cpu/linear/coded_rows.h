// The product of a block of a quantized weight's rows with one or two tokens.
//
// It waits for memory, so it reads each code once, where it lies. Memory gives a core half as much
// again from four long streams as from one. So the block is cut into four streams of rows, and a
// turn takes a row from each. A vector holds one step of a row.
#pragma once

#include "functions.h"
#include "linear/activations.h"
#include "linear/blocks.h"

namespace mk {

constexpr int kRowStreams = 4;

template <typename Math, int M>
class CodedRows {
 public:
  // The streams must be equally long, the rows contiguous, and no code may lie in two words.
  static void multiply(const Block& block, const Block& next, const Token* const* tokens,
                       Matrix outputs) {
    const CodedRows product(*block.weight, tokens);
    const int64_t turns = block.count / kRowStreams, batch = product.batch_;
    const int64_t ahead = ceil_div(kBytesAhead, block.weight->K * kBits / 8);
    // A turn past the last one lies in the next block.
    const auto streams_at = [&](Table QuantizedWeight::*part, int64_t turn) MK_INLINE {
      const bool goes_on = turn >= turns && next.count > 0;
      const Block& owner = goes_on ? next : block;
      const Table& table = owner.weight->*part;
      return Streams{table.row(owner.first + (goes_on ? turn - turns : turn)),
                     int64_t(uint64_t(owner.count) / kRowStreams) * table.row_step};
    };
    for (int64_t first = 0; first < turns; first += batch) {
      const int64_t end = std::min(first + batch, turns);
      product.prefetch_scales(streams_at(&QuantizedWeight::scales, end));
      product.prefetch_scales(streams_at(&QuantizedWeight::biases, end));
      product.read_scales(block.first + first, end - first, turns);
      for (int64_t turn = first; turn < end; ++turn) {
        Quad sums[M];
        product.run_turn(streams_at(&QuantizedWeight::codes, turn),
                         streams_at(&QuantizedWeight::codes, turn + ahead), turn - first, sums);
        MK_UNROLL
        for (int i = 0; i < M * kRowStreams; ++i) {
          outputs[i / kRowStreams][turn + i % kRowStreams * turns] = sums[i / kRowStreams][i % kRowStreams];
        }
      }
    }
  }

 private:
  using Sum = typename Math::Sum;
  using Totals = Vec[M][kRowStreams];
  static constexpr int kBytesAhead = 1024;
  static constexpr int kGroupsInBatch = 128;  // of each stream, whose scales are widened at once
  static constexpr int kInLane = 32 / kBits, kStep = kInLane * kLanes;  // in codes
  static constexpr int kVectors = kInLane / Math::kInWord;              // that a step unpacks to

  // The same place in each stream.
  struct Streams {
    const char* first;
    int64_t step;

    const char* operator[](int stream) const { return first + stream * step; }
  };

  struct Lane {
    static constexpr uint32_t of(size_t lane) { return lane; }
  };

  CodedRows(const QuantizedWeight& weight, const Token* const* tokens)
      : weight_(weight), tokens_(tokens) {
    const int64_t pitch = round_up(groups_, kLanes) + kLanes;
    const int64_t room = round_up(batch_ * groups_, kLanes) + kLanes;
    const int64_t words = steps_ * M * kVectors * kLanes;
    static thread_local std::vector<Vec> kept;
    const size_t floats = words + (2 + kRowStreams) * M * pitch + 2 * kRowStreams * room;
    kept.resize(std::max(kept.size(), floats / kLanes));
    x_ = reinterpret_cast<uint32_t*>(kept.data());
    x_scales_ = {reinterpret_cast<float*>(kept.data()) + words, pitch};
    x_sums_ = x_scales_.from(M, 0);
    factors_ = x_sums_.from(M, 0);
    scales_ = {factors_[M * kRowStreams], room};
    biases_ = scales_.from(kRowStreams, 0);
    std::fill(x_scales_[0], factors_[0], 0.0f);
    for (int m = 0; m < M; ++m) arrange(*tokens[m], m);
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
    for (int64_t g = 0; g < groups_; ++g) {
      x_scales_[m][g] = token.groups[g].scale;
      x_sums_[m][g] = token.groups[g].sum;
    }
  }

  MK_INLINE void prefetch_scales(Streams from) const {
    const int64_t bytes = from.first == nullptr ? 0 : batch_ * groups_ * scale_size(weight_.scales);
    for (int64_t i = 0; i < bytes; i += 64) {
      MK_UNROLL
      for (int r = 0; r < kRowStreams; ++r) __builtin_prefetch(from[r] + i + 63);
    }
  }

  // Widens the scales and biases of `count` rows in each stream. The streams start so far `apart`.
  void read_scales(int64_t row, int64_t count, int64_t apart) const {
    const int64_t together = weight_.has_gaps_in_scales() ? 1 : count;
    for (int r = 0; r < kRowStreams; ++r) {
      for (int64_t i = 0; i < count; i += together) {
        weight_.read_scales(row + r * apart + i, together * groups_, scales_[r] + i * groups_,
                            biases_[r] + i * groups_);
      }
    }
  }

  // `place` is the turn's place in its batch.
  MK_INLINE void run_turn(Streams codes, Streams later, int64_t place, Quad (&results)[M]) const {
    const Matrix scales = scales_.from(0, place * groups_), biases = biases_.from(0, place * groups_);
    Totals totals = {};
    int64_t g = 0;
    for (; g + kLanes <= groups_; g += kLanes) start_groups(scales, biases, g, ~Words{}, totals);
    // A lane past the end of a row holds the next row's number, which need not be finite.
    if (g < groups_) start_groups(scales, biases, g, last_lanes_, totals);

    const int64_t whole_steps = uint64_t(weight_.K) / kStep;
    const auto add_whole_steps = [&](bool is_one_group) MK_INLINE {
      for (int64_t s = 0; s < whole_steps; ++s) {
        add_step(s, is_one_group, totals, [&](int r) MK_INLINE {
          __builtin_prefetch(later[r] + s * sizeof(Words));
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
    for (int m = 0; m < M; ++m) {
      results[m] = sums(totals[m]) + outliers_of(*tokens_[m], codes, scales, biases);
    }
  }

  // For a vector of groups, works out the factors and adds what the biases give.
  MK_INLINE void start_groups(Matrix scales, Matrix biases, int64_t g, Words lanes, Totals& totals) const {
    MK_UNROLL
    for (int r = 0; r < kRowStreams; ++r) {
      const Vec scale = Vec(load_words(scales[r] + g) & lanes);
      Vec bias = Vec(load_words(biases[r] + g) & lanes);
      if constexpr (Math::kHasSignedCodes) bias += 128 * scale;
      MK_UNROLL
      for (int m = 0; m < M; ++m) {
        *reinterpret_cast<Vec*>(factors_[m * kRowStreams + r] + g) = scale * load(x_scales_[m] + g);
        totals[m][r] += bias * load(x_sums_[m] + g);
      }
    }
  }

  template <typename Load>
  MK_INLINE void add_step(int64_t s, bool is_one_group, Totals& totals, const Load& load_codes) const {
    const int64_t group = s * kStep >> group_shift_;
    MK_UNROLL
    for (int r = 0; r < kRowStreams; ++r) {
      const Words packed = Words(in_register(Vec(load_codes(r))));
      MK_UNROLL
      for (int m = 0; m < M; ++m) {
        Sum sum{};
        _Pragma("GCC unroll 32")
        for (int j = 0; j < kVectors; ++j) {
          const Words x = load_words(x_ + ((s * M + m) * kVectors + j) * kLanes);
          sum = Math::add(sum, Unpacking<Math>::vector(&packed, 1, j), x);
        }
        const float* factors = factors_[m * kRowStreams + r] + group;
        const Vec factor = is_one_group ? splat(*factors) : looked_up(factors, groups_of_lanes_);
        totals[m][r] += __builtin_convertvector(Math::end(Sum{}, sum), Vec) * factor;
      }
    }
  }

  MK_INLINE Quad outliers_of(const Token& token, Streams codes, Matrix scales, Matrix biases) const {
    Quad total{};
    for (const Token::Outlier* x = token.outliers.data(); x->column < weight_.K; ++x) {
      const uint32_t g = x->column >> group_shift_, index = x->column / kInLane;
      const auto word = [&](int r) { return reinterpret_cast<const uint32_t*>(codes[r])[index]; };
      const Words words{word(0), word(1), word(2), word(3)};
      const Vec numbers = numbers_of(words >> x->column % kInLane * kBits & kCodeMask);
      const Quad scale{scales[0][g], scales[1][g], scales[2][g], scales[3][g]};
      const Quad bias{biases[0][g], biases[1][g], biases[2][g], biases[3][g]};
      total += (Quad{numbers[0], numbers[1], numbers[2], numbers[3]} * scale + bias) * x->value;
    }
    return total;
  }

  const QuantizedWeight weight_;
  const Token* const* const tokens_;
  const uint32_t group_shift_ = __builtin_ctzll(weight_.group);
  const int64_t groups_ = weight_.K >> group_shift_, steps_ = ceil_div(weight_.K, kStep);
  const int64_t batch_ = ceil_div(kGroupsInBatch, groups_);  // in turns
  const Words groups_of_lanes_ = numbered<Lane>(EveryLane()) * kInLane >> group_shift_;
  const Words last_lanes_ = Words(numbered<Lane>(EveryLane()) < uint32_t(groups_ % kLanes));
  uint32_t* x_;               // by step, token and vector
  Matrix x_scales_, x_sums_;  // by token and group
  Matrix scales_, biases_;    // by stream, and then by the rows and groups of a batch
  Matrix factors_;            // a row's scales times a token's, by token, stream and group
};

}  // namespace mk
