// The product of a quantized weight with a few tokens. A vector holds one step of a row, and each
// code is read once, where it lies. The rows must be contiguous.
#pragma once

#include "linear/codes.h"
#include "linear/schedule.h"

namespace mk {

template <typename Math>
class CodedDots : public Product {
 public:
  using Product::Product;

  int64_t bands() const override { return 1; }

  void pack(int64_t) override {
    const Rows values(1, steps_ * kStep), scales(1, pitch_);
    std::memset(x_ + job_.count * steps_, 0, steps_ * sizeof(XStep));
    const Buffer<uint32_t> words(steps_ * kWords * kLanes);
    for (int64_t i = 0; i < job_.count; ++i) {
      job_.x(i).read(0, 0, job_.a.K, steps_ * kStep, values[0]);
      encode_activations<Math>(values[0], job_.a.K, codes_.group, words, scales[0], sums_[i]);
      for (int64_t s = 0; s < steps_; ++s) {
        XStep& to = x_[i * steps_ + s];
        std::memcpy(to.words, words + s * kWords * kLanes, sizeof to.words);
        to.scales = by_lane(scales[0], s);
      }
    }
  }

  void multiply(int64_t first, int64_t count, int64_t, int64_t) const override {
    alignas(64) float outputs[kFewTokens][kBlock];
    // The scales of all rows, and then their biases. A lane past the end of a row reads the next
    // row's, or zeros, and has only zeros to multiply by them.
    const int64_t room = kBlock * groups_ + 2 * kLanes;
    const Scratch<float> extras(2 * room);
    const int64_t run = codes_.has_gaps(groups_) ? 1 : count;
    for (int64_t r = 0; r < count; r += run) {
      const int64_t length = run * groups_,
                    padded =
                        r + run < count ? length : length + (kBlock - count) * groups_ + kLanes;
      codes_.read_scales(first + r, 0, length, padded, extras + r * groups_);
      codes_.read_biases(first + r, 0, length, padded, extras + room + r * groups_);
    }
    in_runs_of_tokens(job_.count, [&](auto tokens, int64_t token) {
      constexpr int M = tokens, R = std::clamp((kLanes == 8 ? 4 : 8) / M, 1, kLanes == 8 ? 2 : 4);
      for (int64_t r = 0; r < count; r += R) {
        dots<M, R>(first + r, first + count - 1, token, extras + r * groups_, room,
                   outputs[token] + r);
      }
    });
    for (int64_t i = 0; i < job_.count; ++i) job_.finish(i, first, count, outputs[i]);
  }

 private:
  static constexpr int kWords = Step<Math>::kWords;

  struct XStep {
    Words words[kWords];
    Vec scales;
  };
  struct FirstCode {
    static constexpr uint32_t of(size_t lane) { return lane * kInLane; }
  };

  // For each lane of step s, the entry of its group.
  MK_INLINE Vec by_lane(const float* by_group, int64_t s) const {
    return looked_up(by_group + (s * kStep >> codes_.group_shift), groups_of_lanes_);
  }

  // R rows against M tokens. Rows past the `last` repeat it. The biases lie `room` after the
  // scales.
  template <int M, int R>
  void dots(int64_t first, int64_t last, int64_t token, const float* extras, int64_t room,
            float* outputs) const {
    const int64_t pitch = groups_, steps = steps_, padded = round_up(groups_, kLanes);
    const char* rows[R];
    Vec totals[M][R] = {};
    MK_UNROLL
    for (int r = 0; r < R; ++r) rows[r] = codes_.words.row(std::min(first + r, last));
    for (int64_t i = 0; i < R * groups_ * 2; i += 64) {  // for the next block
      __builtin_prefetch(codes_.scales.row(first + kBlock) + i);
      __builtin_prefetch(codes_.biases.row(first + kBlock) + i);
    }
    for (int64_t g = 0; g < padded; g += kLanes) {
      MK_UNROLL
      for (int i = 0; i < M * R; ++i) {
        totals[i / R][i % R] +=
            load(extras + room + i % R * pitch + g) * load(sums_[token + i / R] + g);
      }
    }

    const XStep* x = x_ + token * steps;
    const int64_t ahead = R * codes_.words.row_step;
    const auto add_step = [&](int64_t s, int64_t offset) MK_INLINE {
      MK_UNROLL
      for (int r = 0; r < R; ++r) {
        const Step<Math> step(rows[r] + offset);
        const Vec scales = by_lane(extras + r * pitch, s);
        prefetch_weights<M>(rows[r] + offset, ahead);
        MK_UNROLL
        for (int m = 0; m < M; ++m) {
          const XStep& own = x[m * steps + s];
          typename Math::Sum dot{};
          MK_UNROLL
          for (int j = 0; j < kWords; ++j) dot = Math::add(dot, step[j], own.words[j]);
          totals[m][r] += Math::floats(dot) * (Math::kInWord == 2 ? scales * own.scales : scales);
        }
      }
    };
    // A step reads a whole vector, so those that would pass the end of the row read a copy.
    alignas(64) char copies[R][3 * sizeof(Words)];
    int64_t s = 0;
    for (; s < whole_steps_; ++s) add_step(s, s * kStepBytes);
    if (s < steps) {
      for (int r = 0; r < R; ++r) {
        const int64_t done = s * kStepBytes;
        copy_tail(rows[r] + done, job_.a.K * kBits / 8 - done, copies[r]);
        rows[r] = copies[r];
      }
      for (int64_t offset = 0; s < steps; ++s, offset += kStepBytes) add_step(s, offset);
    }
    write_sums(totals, outputs);
  }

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
  const Words groups_of_lanes_ = numbered<FirstCode>(EveryLane()) >> uint32_t(codes_.group_shift);
  // A run of three tokens reads a fourth.
  const Buffer<XStep> x_{(job_.count + 1) * steps_};
  const Rows sums_{job_.count + 1, pitch_};
};

}  // namespace mk
