// Shares products with quantized weights among threads. A task is a block of one weight's rows, for
// a batch of that weight's tokens.
#pragma once

#include "linear/coded.h"
#include "pool.h"

namespace mk {

// With up to so many tokens, a product waits for memory and not for arithmetic.
constexpr int64_t kMemoryBoundTokens = 8;

// Rows of outputs for one task. They last until the thread's next task.
inline Matrix task_outputs(int64_t rows, int64_t width) {
  const int64_t stride = round_up(width, kPanel);
  return {Scratch<float>(rows * stride), stride};
}

// The tokens of a call. A thread keeps the memory of a few for its next call, so it has one such
// object at a time.
class Tokens {
 public:
  explicit Tokens(int64_t count) {
    static thread_local std::vector<Token> kept;
    std::vector<Token>& own = count <= 128 ? kept : many_;
    own.resize(std::max<size_t>(own.size(), count));
    tokens_ = own.data();
  }

  Token& operator[](int64_t i) const { return tokens_[i]; }

 private:
  std::vector<Token> many_;
  Token* tokens_;
};

// Calls encode(i) for each of `count` tokens. One alone is too little for a task.
template <typename Encode>
bool encode_each(int64_t count, int64_t threads, const Encode& encode) {
  const int64_t in_task = count <= kMemoryBoundTokens ? 2 : 8;
  return Pool::run(ceil_div(count, in_task), threads, [&](int64_t task, int64_t) {
    for (int64_t i = task * in_task; i < std::min(count, (task + 1) * in_task); ++i) encode(i);
  });
}

// Encodes x of [B, T, K] as the first B * T tokens.
inline bool encode_input(const Coded& coded, const Tensor& x, int64_t B, int64_t T, int64_t K,
                         int64_t group, int64_t threads, const Tokens& tokens) {
  return encode_each(B * T, threads, [&](int64_t i) {
    const Scratch<float> values(K);
    Table{x.row(i / T, i % T), x.dtype, 0, x.strides[2]}.read(0, 0, K, K, values);
    coded.encode(values, K, group, tokens[i]);
  });
}

// Tokens [first, first + count) of some order, which all meet the weights of `owner`.
struct Batch {
  static constexpr int64_t kMostTokens = 128;
  int64_t owner, first, count;
};

// Cuts an owner's tokens into batches that stay in a core's second cache.
inline void add_batches(std::vector<Batch>& batches, Batch all, int64_t K) {
  const int64_t most = K > 2048 ? Batch::kMostTokens / 2 : Batch::kMostTokens;
  const int64_t each =
      round_up(ceil_div(all.count, std::max<int64_t>(ceil_div(all.count, most), 1)), 4);
  for (int64_t done = 0; done < all.count; done += each) {
    batches.push_back({all.owner, all.first + done, std::min(each, all.count - done)});
  }
}

// Cuts N rows into about equal blocks of whole tiles.
class Blocks {
 public:
  // Each thread gets as many tasks, when there are `batches` tasks for each block.
  Blocks(int64_t N, int64_t most_rows, int64_t batches, int64_t threads)
      : N_(N), tiles_(ceil_div(N, kPanel)) {
    const int64_t least =
        ceil_div(tiles_, std::clamp<int64_t>(most_rows, kPanel, kMostOutputs) / kPanel);
    count_ = std::min(tiles_, ceil_div(round_up(least * batches, threads), batches));
  }

  int64_t count() const { return count_; }

  // It is empty past the last one.
  Block at(const QuantizedWeight& weight, int64_t index) const {
    const auto start = [&](int64_t i) { return std::min(i * tiles_ / count_ * kPanel, N_); };
    return {&weight, start(index), start(index + 1) - start(index)};
  }

 private:
  int64_t N_, tiles_, count_;
};

// A few tokens need long streams of codes. Many need outputs that stay in the cache.
inline int64_t rows_of_a_task(int64_t tokens, int64_t K) {
  constexpr int64_t kBytes = 256 << 10;
  return tokens > kMemoryBoundTokens ? 128 : std::max<int64_t>(kBytes / (K * MK_BITS / 8), 128);
}

}  // namespace mk
