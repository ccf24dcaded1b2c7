// The arguments of the linear kernels, and how they find a token, a weight and an output.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "linear/lanes.h"

namespace mk {

constexpr int64_t kMostOutputs = 512;  // of one task

// y = x @ weight.T + bias + residual, for x of [B, T, K] and y of [B, T, N]. With `indices`, which
// is [B, T], the weight, its scales and the bias have a first axis of `experts`.
struct Linear {
  int64_t B, T, N, K, experts, group, threads;
  int64_t transposed;  // the weight is [K, N] instead, and a quantized one is grouped along N
  int64_t rough;       // the result need be no more exact than one in the dtype of x
  int64_t eight_bits;  // a quantized weight may meet x as 8-bit integers
  Tensor x, weight, scales, biases, bias, indices, residual, y;
};

// A matrix with any strides, which are in bytes.
struct Table {
  const char* data;
  Dtype dtype;
  int64_t row_step, step;

  const char* row(int64_t index) const { return data + index * row_step; }
  int64_t item_size() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  Table from(int64_t column) const { return {data + column * step, dtype, row_step, step}; }
  Table turned() const { return {data, dtype, step, row_step}; }

  // Columns [first, first + count) of a row, and then zeros up to `padded`, in whole vectors.
  void read(int64_t index, int64_t first, int64_t count, int64_t padded, float* to) const {
    const char* from = row(index) + first * step;
    if (dtype == Dtype::kBfloat16) return read_as<Bfloat16>(from, count, padded, to);
    if (dtype == Dtype::kFloat16) return read_as<Float16>(from, count, padded, to);
    read_as<float>(from, count, padded, to);
  }

 private:
  template <typename Element>
  void read_as(const char* from, int64_t count, int64_t padded, float* to) const {
    const Element* elements = reinterpret_cast<const Element*>(from);
    for (int64_t i = count / kLanes * kLanes; i < padded; i += kLanes) store(to + i, Vec{});
    if (step == sizeof(Element) && count >= kLanes) {
      for (int64_t i = 0; i + kLanes < count; i += kLanes) store(to + i, widened(elements + i));
      return store(to + count - kLanes, widened(elements + count - kLanes));  // it may overlap
    }
    _Pragma("GCC unroll 1")
    for (int64_t i = 0; i < count; ++i) {
      const float value = float(*reinterpret_cast<const Element*>(from + i * step));
      std::memcpy(to + i, &value, sizeof value);  // a panel reads it back as an integer
    }
  }
};

// The tokens that one weight multiplies.
struct Job {
  const Linear& a;
  int64_t expert;
  const int64_t* tokens;  // each is b * T + t
  int64_t count;

  Table matrix(const Tensor& x) const {
    const int axis = a.indices.data != nullptr;
    const char* data = x.data == nullptr ? nullptr : x.row(expert, 0);
    return {data, x.dtype, x.strides[axis], x.strides[axis + 1]};
  }

  Table x(int64_t i) const {
    return {a.x.row(tokens[i] / a.T, tokens[i] % a.T), a.x.dtype, 0, a.x.strides[2]};
  }

  // Adds the bias and the residual to outputs [first, first + n) of token i, and writes them.
  void finish(int64_t i, int64_t first, int64_t n, float* outputs) const {
    const int64_t b = tokens[i] / a.T, t = tokens[i] % a.T;
    const auto add = [&](const Table& row) {
      alignas(64) float addends[kMostOutputs];
      row.read(0, first, n, n, addends);
      for (int64_t j = 0; j < n; ++j) outputs[j] += addends[j];
    };
    if (a.bias.data != nullptr) {
      add({a.bias.row(expert, 0), a.bias.dtype, 0, a.bias.strides[a.indices.data != nullptr]});
    }
    if (a.residual.data != nullptr) {
      add({a.residual.row(b, t), a.residual.dtype, 0, a.residual.strides[2]});
    }
    a.y.along(2).write(b, t, first, n, outputs);
  }
};

// A job for each expert that some token needs. `order` receives the tokens, sorted by job.
inline std::vector<Job> jobs_of(const Linear& a, std::vector<int64_t>& order) {
  order.resize(a.B * a.T);
  std::iota(order.begin(), order.end(), 0);
  if (a.indices.data == nullptr) return {{a, 0, order.data(), a.B * a.T}};
  const auto expert_of = [&](int64_t token) -> int64_t {
    return *reinterpret_cast<const uint32_t*>(a.indices.row(token / a.T, token % a.T));
  };
  std::sort(order.begin(), order.end(), [&](int64_t i, int64_t j) {
    return std::pair(expert_of(i), i) < std::pair(expert_of(j), j);
  });
  std::vector<Job> jobs;
  for (const int64_t& token : order) {
    const int64_t expert = expert_of(token);
    if (expert >= a.experts) {  // there is no such expert, and a kernel cannot raise an error
      const std::vector<float> nans(a.N, NAN);
      a.y.along(2).write(token / a.T, token % a.T, 0, a.N, nans.data());
      continue;
    }
    if (jobs.empty() || jobs.back().expert != expert) jobs.push_back({a, expert, &token, 0});
    ++jobs.back().count;
  }
  return jobs;
}

// Waking a thread pays only for so many multiply-adds.
inline int64_t threads_for(double multiply_adds, int64_t most) {
  return std::clamp<double>(multiply_adds / 32768, 1, most);
}

// Calls `visit` with each run of up to four tokens: its length as a type, and its first token.
template <typename Visit>
MK_INLINE inline void in_runs_of_tokens(int64_t count, Visit visit) {
  int64_t first = 0;
  for (; first + 4 <= count; first += 4) visit(std::integral_constant<int, 4>(), first);
  if (count - first == 3) visit(std::integral_constant<int, 3>(), first);
  if (count - first == 2) visit(std::integral_constant<int, 2>(), first);
  if (count - first == 1) visit(std::integral_constant<int, 1>(), first);
}

}  // namespace mk
