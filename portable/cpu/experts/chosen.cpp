// The weighted sum of each token's experts. It is compiled once for each mode and width of codes.
//
// A choice is one token and one of its experts, of which the shared one comes last. Choices are
// sorted by expert, so each weight is read once. In the first pass a task takes a block of hidden
// channels through gate, up and the activation. In the second it takes a block of outputs through
// every expert's down projection, and sums those in the order of the experts.
#include "entry.h"
#include "formats.h"
#include "functions.h"
#include "linear/coded_tasks.h"

namespace mk {

struct Experts {
  int64_t B, T, experts, top_k, width, hidden, shared, group, function, eight_bits, threads;
  double limit, slope;
  Tensor x, indices, weights;
  Tensor gate_codes, gate_scales, gate_biases, gate_bias;
  Tensor up_codes, up_scales, up_biases, up_bias;
  Tensor down_codes, down_scales, down_biases, down_bias;
  Tensor shared_gate_codes, shared_gate_scales, shared_gate_biases;
  Tensor shared_up_codes, shared_up_scales, shared_up_biases;
  Tensor shared_down_codes, shared_down_scales, shared_down_biases;
  Tensor shared_logit, y;
};

namespace {

enum Function { kSwiglu, kRelu2, kClampedSwiglu };

struct Projection {
  QuantizedWeight weight;
  Table bias;

  // Reads the bias of a block, or zeros.
  void read_bias(const Block& block, float* to) const {
    const int64_t padded = round_up(block.count, kPanel);
    if (bias.data == nullptr) return void(std::fill_n(to, padded, 0.0f));
    bias.read(0, block.first, block.count, padded, to);
  }
};

struct Expert {
  Projection gate, up, down;
};

// Expert `a.experts` is the shared one.
Expert expert_of(const Experts& a, int64_t index) {
  const bool is_shared = index == a.experts;
  const int64_t hidden = is_shared ? a.shared : a.hidden;
  const auto table = [&](const Tensor& routed, const Tensor& shared) -> Table {
    if (is_shared) return {shared.data, shared.dtype, shared.strides[0], shared.strides[1]};
    return {routed.row(index, 0), routed.dtype, routed.strides[1], routed.strides[2]};
  };
  const auto bias = [&](const Tensor& x) -> Table {
    return {is_shared || x.data == nullptr ? nullptr : x.row(index, 0), x.dtype, 0, x.strides[1]};
  };
  return {{{table(a.gate_codes, a.shared_gate_codes), table(a.gate_scales, a.shared_gate_scales),
            table(a.gate_biases, a.shared_gate_biases), hidden, a.width, a.group},
           bias(a.gate_bias)},
          {{table(a.up_codes, a.shared_up_codes), table(a.up_scales, a.shared_up_scales),
            table(a.up_biases, a.shared_up_biases), hidden, a.width, a.group},
           bias(a.up_bias)},
          {{table(a.down_codes, a.shared_down_codes), table(a.down_scales, a.shared_down_scales),
            table(a.down_biases, a.shared_down_biases), a.width, hidden, a.group},
           bias(a.down_bias)}};
}

struct Choice {
  int64_t expert, token;
  float weight;
};

// A token's weight is NaN if its expert does not exist, since a kernel cannot raise an error.
std::vector<Choice> sorted_choices(const Experts& a) {
  std::vector<Choice> choices;
  choices.reserve(a.B * a.T * (a.top_k + 1));
  for (int64_t token = 0; token < a.B * a.T; ++token) {
    const int64_t b = token / a.T, t = token % a.T;
    for (int64_t k = 0; k < a.top_k; ++k) {
      const int64_t expert = *reinterpret_cast<const uint32_t*>(a.indices.row(b, t, k));
      const float weight = scalar_of(a.weights.row(b, t, k), a.weights.dtype);
      choices.push_back(expert < a.experts ? Choice{expert, token, weight} : Choice{0, token, NAN});
    }
    if (a.shared == 0) continue;
    const Tensor& logit = a.shared_logit;
    const float weight =
        logit.data ? sigmoid(splat(scalar_of(logit.row(b, t), logit.dtype)))[0] : 1;
    choices.push_back({a.experts, token, weight});
  }
  std::stable_sort(choices.begin(), choices.end(),
                   [](const Choice& x, const Choice& y) { return x.expert < y.expert; });
  return choices;
}

MK_INLINE inline Vec activation(const Experts& a, Vec gate, Vec up) {
  if (a.function == kSwiglu) return silu(gate) * up;
  if (a.function == kRelu2) return at_least(up, 0) * at_least(up, 0);
  const Vec clamped = at_most(gate, a.limit);
  return clamped * sigmoid(float(a.slope) * clamped) *
         (at_most(at_least(up, -a.limit), a.limit) + 1);
}

class Mixture {
 public:
  explicit Mixture(const Experts& a) : a_(a) {
    for (size_t first = 0, end = 0; first < choices_.size(); first = end) {
      while (end < choices_.size() && choices_[end].expert == choices_[first].expert) ++end;
      const Batch all{int64_t(experts_.size()), int64_t(first), int64_t(end - first)};
      add_batches(batches_, all, a.width);
      experts_.push_back(expert_of(a, choices_[first].expert));
    }
  }

  bool run() const {
    const auto encode_hidden = [&](int64_t i) {
      const int64_t width = choices_[i].expert == a_.experts ? a_.shared : a_.hidden;
      coded_.encode(hidden_of(i), width, a_.group, tokens_[count_ + i]);
    };
    return encode_input(coded_, a_.x, a_.B, a_.T, a_.width, a_.group, threads_, tokens_) &&
           run_up() && encode_each(choices_.size(), threads_, encode_hidden) && run_down();
  }

 private:
  // The choices of the shared expert are last, and have a width of their own.
  float* hidden_of(int64_t choice) const {
    const int64_t routed = std::min(choice, count_ * a_.top_k);
    return hidden_ + routed * a_.hidden + (choice - routed) * a_.shared;
  }

  bool run_up() const {
    struct Task {
      const Batch* batch;
      Block gate, up;
    };
    std::vector<Task> tasks;
    for (const Batch& batch : batches_) {
      const Expert& expert = experts_[batch.owner];
      const int64_t rows = rows_of_a_task(batch.count, a_.width);
      const Blocks blocks(expert.up.weight.N, rows, batches_.size(), threads_);
      for (int64_t i = 0; i < blocks.count(); ++i) {
        tasks.push_back({&batch, blocks.at(expert.gate.weight, i), blocks.at(expert.up.weight, i)});
      }
    }
    return Pool::run(tasks.size(), threads_, [&](size_t i, int64_t) {
      const Task& later = tasks[std::min(i + 1, tasks.size() - 1)];
      const Block& next = a_.function == kRelu2 ? later.up : later.gate;
      activate(*tasks[i].batch, tasks[i].gate, tasks[i].up, next);
    });
  }

  void activate(const Batch& batch, const Block& gate, const Block& up, const Block& next) const {
    const Token* own[Batch::kMostTokens];
    for (int64_t i = 0; i < batch.count; ++i) own[i] = &tokens_[choices_[batch.first + i].token];
    const Matrix ups = task_outputs(2 * batch.count + 2, up.count);
    const Matrix gates = a_.function == kRelu2 ? ups : ups.from(batch.count, 0);
    float *gate_bias = ups[2 * batch.count], *up_bias = ups[2 * batch.count + 1];
    if (a_.function != kRelu2) coded_.multiply(gate, up, own, batch.count, gates);
    coded_.multiply(up, next, own, batch.count, ups);
    experts_[batch.owner].gate.read_bias(gate, gate_bias);
    experts_[batch.owner].up.read_bias(up, up_bias);
    for (int64_t i = 0; i < batch.count; ++i) {
      float* hidden = hidden_of(batch.first + i) + up.first;
      for (int64_t j = 0; j < up.count; j += kLanes) {
        const Vec gated = load(gates[i] + j) + load(gate_bias + j);
        store(hidden + j, activation(a_, gated, load(ups[i] + j) + load(up_bias + j)));
      }
    }
  }

  bool run_down() const {
    constexpr int64_t kMostSums = 32 << 10;  // so that they stay in a core's second cache
    const Blocks blocks(a_.width, std::max<int64_t>(kMostSums / count_, 64), 1, threads_);
    return Pool::run(blocks.count(), threads_, [&](int64_t i, int64_t) { sum_experts(blocks, i); });
  }

  void sum_experts(const Blocks& blocks, int64_t index) const {
    const auto block_of = [&](size_t batch) {
      return batch < batches_.size() ? blocks.at(experts_[batches_[batch].owner].down.weight, index)
                                     : Block{};
    };
    const int64_t first = block_of(0).first, width = block_of(0).count;
    const Matrix sums =
        task_outputs(count_ + 1 + std::min<int64_t>(choices_.size(), Batch::kMostTokens), width);
    const Matrix outputs = sums.from(count_ + 1, 0);
    float* bias = sums[count_];
    std::fill(sums[0], bias, 0.0f);
    for (size_t b = 0; b < batches_.size(); ++b) {
      const Batch& batch = batches_[b];
      const Token* own[Batch::kMostTokens];
      for (int64_t i = 0; i < batch.count; ++i) own[i] = &tokens_[count_ + batch.first + i];
      coded_.multiply(block_of(b), block_of(b + 1), own, batch.count, outputs);
      experts_[batch.owner].down.read_bias(block_of(b), bias);
      for (int64_t i = 0; i < batch.count; ++i) {
        const Choice& choice = choices_[batch.first + i];
        float* total = sums[choice.token];
        for (int64_t j = 0; j < width; j += kLanes) {
          store(total + j,
                load(total + j) + (load(outputs[i] + j) + load(bias + j)) * choice.weight);
        }
      }
    }
    for (int64_t i = 0; i < count_; ++i)
      a_.y.along(2).write(i / a_.T, i % a_.T, first, width, sums[i]);
  }

  const Experts& a_;
  const int64_t count_ = a_.B * a_.T, channels_ = a_.top_k * a_.hidden + a_.shared;  // of a token
  const int64_t threads_ = threads_for(double(count_) * channels_ * a_.width, a_.threads);
  const Coded coded_ = Coded::of(a_.x.dtype, a_.eight_bits);
  const std::vector<Choice> choices_ = sorted_choices(a_);
  const Tokens tokens_{count_ +
                       int64_t(choices_.size())};  // x, and then each choice's hidden values
  const Buffer<float> hidden_{count_ * channels_};
  std::vector<Expert> experts_;  // that some token has chosen. They own the batches
  std::vector<Batch> batches_;
};

bool run_kernel(const Experts& a) { return a.B * a.T == 0 || Mixture(a).run(); }

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Experts, mk::run_kernel)
