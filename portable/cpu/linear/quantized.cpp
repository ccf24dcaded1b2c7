// The product with a quantized weight. It is compiled once for each mode and width of codes.
#include "entry.h"
#include "linear/coded_tasks.h"
#include "linear/dequantized.h"
#include "linear/panels.h"

namespace mk {
namespace {

Dtype precision_of(const Linear& a) { return a.rough ? a.x.dtype : a.y.dtype; }

std::unique_ptr<Product> transposed_product(const Job& job) {
  const Linear& a = job.a;
  // Rounding the weights to bfloat16 adds some error, and saves time only in a large product.
  const bool is_large = job.count > kFewTokens && a.K >= kDepthUnit;
  if (is_large && a.x.dtype == Dtype::kBfloat16 && precision_of(a) == Dtype::kBfloat16) {
    return std::make_unique<Panels<BfloatMath, Dequantized>>(job);
  }
  return std::make_unique<Panels<FloatMath, Dequantized>>(job);
}

bool run_kernel(const Linear& a) {
  if (a.transposed) return run_products(a, transposed_product);
  std::vector<int64_t> order;
  const std::vector<Job> jobs = jobs_of(a, order);
  std::vector<Batch> batches;
  for (size_t i = 0; i < jobs.size(); ++i)
    add_batches(batches, {int64_t(i), 0, jobs[i].count}, a.K);
  if (batches.empty()) return true;

  const int64_t count = a.B * a.T, threads = threads_for(double(count) * a.N * a.K, a.threads);
  const Coded coded = Coded::of(precision_of(a), a.eight_bits);
  const Tokens tokens(count);
  if (!encode_input(coded, a.x, a.B, a.T, a.K, a.group, threads, tokens)) return false;

  const Blocks blocks(a.N, rows_of_a_task(count / jobs.size(), a.K), batches.size(), threads);
  a.y.prefer_huge_pages(a.B);
  return Pool::run(batches.size() * blocks.count(), threads, [&](int64_t task, int64_t) {
    const Batch& batch = batches[task / blocks.count()];
    const Job& job = jobs[batch.owner];
    const QuantizedWeight weight{
        job.matrix(a.weight), job.matrix(a.scales), job.matrix(a.biases), a.N, a.K, a.group};
    const Token* own[Batch::kMostTokens];
    for (int64_t i = 0; i < batch.count; ++i) own[i] = &tokens[job.tokens[batch.first + i]];
    const int64_t index = task % blocks.count();
    const Block block = blocks.at(weight, index);
    const Block next = blocks.count() > threads ? blocks.at(weight, index + 1) : Block{};
    const Matrix outputs = task_outputs(batch.count, block.count);
    coded.multiply(block, next, own, batch.count, outputs);
    for (int64_t i = 0; i < batch.count; ++i) {
      job.finish(batch.first + i, block.first, block.count, outputs[i]);
    }
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Linear, mk::run_kernel)
