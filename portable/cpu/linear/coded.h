// The product of a quantized weight with some tokens, as the kernels that need it see it.
#pragma once

#include "linear/operands.h"

namespace mk {

// One matrix of N rows and K columns.
struct QuantizedWeight {
  Table codes, scales, biases;
  int64_t N, K, group;
};

// Rows [first, first + count) of a weight.
struct Block {
  const QuantizedWeight* weight = nullptr;
  int64_t first = 0, count = 0;
};

// The activations of one token. `activations.h` says how they come into this form.
struct Token {
  // The sum is that of the rounded values, so that it cancels what the codes' mean adds.
  struct Group {
    float scale, sum;
  };
  struct Outlier {
    uint32_t column;
    float value;
  };

  std::vector<uint32_t> words;  // in the order of `Unpacking`
  std::vector<Group> groups;
  std::vector<Outlier> outliers;  // by column, and then one whose column is past the end
};

// The functions of one kind of product.
struct Coded {
  // For a result that is as exact as `precision`.
  static Coded of(Dtype precision, bool allows_eight_bits);

  // It overwrites `x`.
  void (*encode)(float* x, int64_t count, int64_t group, Token& token);
  // Gives each token a row of `outputs`, which has room for whole tiles of kPanel. `next` is the
  // block that this thread is likely to multiply afterwards, if any.
  void (*multiply)(const Block& block, const Block& next, const Token* const* tokens, int64_t count,
                   Matrix outputs);
};

}  // namespace mk
