// The product of a quantized weight with a few tokens. A vector holds one step of a row, and each
// code is read once, where it lies. The rows must be contiguous.
#pragma once

#include "functions.h"
#include "linear/codes.h"
#include "linear/schedule.h"

namespace mk {

template <typename Math>
class CodedDots : public Product {
 public:
  using Product::Product;

  int64_t bands() const override { return 1; }

  void pack(int64_t) override {
    const Scratch<float> values(steps_ * kStep);
    for (int64_t i = 0; i < job_.count; ++i) {
      job_.x(i).read(0, 0, job_.a.K, steps_ * kStep, values);
      encode_activations<Math>(values, job_.a.K, codes_.group, x_ + i * steps_ * kStepWords,
                               x_extras_[2 * i], x_extras_[2 * i + 1]);
    }
  }

  void multiply(int64_t first, int64_t count, int64_t, int64_t) const override {
    alignas(64) float outputs[kFewTokens][kBlock];
    const int64_t room = round_up(kBlock * groups_, kLanes) + 2 * kLanes;
    const Scratch<float> scratch(2 * room + kMostSums * pitch_);
    const Block block{first, count, scratch, scratch + room, scratch + 2 * room};
    const int64_t run = codes_.has_gaps(groups_) ? 1 : count;
    for (int64_t r = 0; r < count; r += run) {
      const int64_t length = run * groups_;
      codes_.read_scales(first + r, 0, length, length + kLanes, block.scales + r * groups_);
      codes_.read_biases(first + r, 0, length, length + kLanes, block.biases + r * groups_);
    }
    in_runs_of_tokens(job_.count, [&](auto tokens, int64_t token) {
      constexpr int M = tokens, R = std::min(kMostSums / M, 4);
      const auto run =
          codes_.group >= kStep ? &CodedDots::dots<M, R, true> : &CodedDots::dots<M, R, false>;
      (this->*run)(block, token, outputs[token]);
    });
    for (int64_t i = 0; i < job_.count; ++i) job_.finish(i, first, count, outputs[i]);
  }

 private:
  static constexpr int kWords = Step<Math>::kWords, kStepWords = kWords * kLanes;
  static constexpr int kMostSums = 8;  // that stay in registers

  // The rows of one task. Their scales and biases follow one another.
  struct Block {
    int64_t first, count;
    float *scales, *biases;
    float* factors;  // for each sum in progress, the row's scales times the token's
  };
  struct Lane {
    static constexpr uint32_t of(size_t lane) { return lane; }
  };

  // A block against M tokens, R rows at a time.
  template <int M, int R, bool IsOneGroup>
  void dots(const Block block, int64_t token, float* outputs) const {
    const int64_t turns = ceil_div(block.count, R), groups = groups_, pitch = x_extras_.stride();
    const int64_t row_step = codes_.words.row_step, scales_step = codes_.scales.row_step;
    const char* const first_row = codes_.words.row(block.first);
    const char* later_scales = codes_.scales.row(block.first + block.count);
    const char* later_biases = codes_.biases.row(block.first + block.count);
    const float* const x_extras = x_extras_[2 * token];
    const Steps<M, R, IsOneGroup> steps{x_ + token * steps_ * kStepWords, steps_, block.factors,
                                        codes_.group_shift, groups_of_lanes_};
    const int64_t whole_steps = whole_steps_;
    for (int64_t turn = 0; turn < turns; ++turn) {
      const std::array<int64_t, R> rows = rows_of_turn<R>(turn, block.count);
      const char* codes[R];
      MK_UNROLL
      for (int r = 0; r < R; ++r) codes[r] = first_row + rows[r] * row_step;
      Vec totals[M][R] = {};
      for (int64_t g = 0; g < groups; g += kLanes) {
        __builtin_prefetch(later_scales + turn * R * scales_step + 2 * R * g);
        __builtin_prefetch(later_biases + turn * R * scales_step + 2 * R * g);
        // A lane past the end of a row would read the next row's, which need not be finite.
        const Words in_row = Words(numbered<Lane>(EveryLane()) < uint32_t(groups - g));
        const auto own = [&](const float* from)
                             MK_INLINE { return Vec(load_words(from) & in_row); };
        MK_UNROLL
        for (int i = 0; i < M * R; ++i) {
          const int64_t m = i / R, at = rows[i % R] * groups + g;
          const float* of_token = x_extras + 2 * m * pitch + g;
          store(block.factors + g * M * R + i * kLanes, own(block.scales + at) * load(of_token));
          totals[m][i % R] += own(block.biases + at) * load(of_token + pitch);
        }
      }
      const int64_t ahead = bytes_ahead<R>(turn, block.count, row_step);
      if (whole_steps > 0) steps.add(codes, 0, whole_steps, ahead, totals);
      // A step reads a whole vector, so those that would pass the end of the row read a copy.
      if (whole_steps < steps.count) {
        alignas(64) char copies[R][3 * sizeof(Words)];
        MK_UNROLL
        for (int r = 0; r < R; ++r) {
          const int64_t done = whole_steps * kStepBytes;
          copy_tail(codes[r] + done, job_.a.K * kBits / 8 - done, copies[r]);
          codes[r] = copies[r];
        }
        steps.add(codes, whole_steps, steps.count, 0, totals);
      }
      write_sums(totals, rows.data(), outputs);
    }
  }

  // The inner loop. A core soon fills with instructions that wait for one another. So each row's
  // codes are loaded during the row before it, and its sum is scaled during the row after it.
  template <int M, int R, bool IsOneGroup>
  struct Steps {
    const uint32_t* x;
    int64_t count;
    const float* factors;
    int64_t group_shift;
    Words groups_of_lanes;

    // Adds steps [first, end), whose codes start at `codes`. It prefetches `ahead` of those.
    MK_INLINE void add(const char* const (&codes)[R], int64_t first, int64_t end, int64_t ahead,
                       Vec (&totals)[M][R]) const {
      const int64_t last_offset = (end - first - 1) * kStepBytes;
      Step<Math> next(codes[0]);
      typename Math::Sum waiting{};
      Vec waiting_factor{};
      for (int64_t s = first, offset = 0; s < end; ++s, offset += kStepBytes) {
        const uint64_t group = uint64_t(s * kStep) >> group_shift;
        const float* own_factors = factors + group / kLanes * kLanes * M * R + group % kLanes;
        Words lone_token[kWords];
        MK_UNROLL
        for (int j = 0; j < kWords && M == 1; ++j) {
          lone_token[j] = in_order(load_words(x + s * kStepWords + j * kLanes));
        }
        MK_UNROLL
        for (int r = 0; r < R; ++r) {
          const Step<Math> step = next;
          next = Step<Math>(r + 1 < R ? codes[r + 1] + offset
                                      : codes[0] + std::min(offset + kStepBytes, last_offset));
          __builtin_prefetch(codes[r] + offset + ahead);
          Words weights[kWords];
          MK_UNROLL
          for (int j = 0; j < kWords; ++j) weights[j] = in_order(step[j]);
          MK_UNROLL
          for (int m = 0; m < M; ++m) {
            const int before = (r * M + m + M * R - 1) % (M * R);
            Vec& total = totals[before % M][before / M];
            total = in_order(total + Math::floats(waiting) * waiting_factor);
            const float* factor = own_factors + (m * R + r) * kLanes;
            waiting_factor =
                in_order(IsOneGroup ? splat(*factor) : looked_up(factor, groups_of_lanes));
            waiting = typename Math::Sum{};
            MK_UNROLL
            for (int j = 0; j < kWords; ++j) {
              const uint32_t* words = x + (m * count + s) * kStepWords + j * kLanes;
              waiting = Math::add(waiting, weights[j], M == 1 ? lone_token[j] : load_words(words));
            }
          }
        }
      }
      totals[M - 1][R - 1] += Math::floats(waiting) * waiting_factor;
    }
  };

  // Under a vector of bytes, in whole words, and then zeros.
  MK_INLINE static void copy_tail(const char* from, int64_t bytes, char* to) {
    store_words(to + sizeof(Words), Words{});
#if defined(MK_AVX512)
    store_words(to, Words(_mm512_maskz_loadu_epi32((1 << bytes / 4) - 1, from)));
#else
    store_words(to, Words{});
    std::memcpy(to, from, bytes);
#endif
  }

  static int64_t whole_steps_in(int64_t bytes) {
    constexpr int64_t kVector = sizeof(Words);
    return bytes < kVector ? 0 : (bytes - kVector) / kStepBytes + 1;
  }

  const Codes codes_{job_};
  const int64_t steps_ = ceil_div(job_.a.K, kStep), groups_ = job_.a.K / codes_.group;
  const int64_t whole_steps_ = whole_steps_in(job_.a.K * kBits / 8);
  const int64_t pitch_ = round_up(groups_, kLanes) + kLanes;
  const Words groups_of_lanes_ = numbered<Lane>(EveryLane()) * kInLane >>
                                 uint32_t(codes_.group_shift);
  const Buffer<uint32_t> x_{job_.count * steps_ * kStepWords};
  const Rows x_extras_{2 * job_.count,
                       pitch_};  // for each token, its groups' scales and their sums
};

}  // namespace mk
