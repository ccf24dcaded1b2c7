// A row's log-sum-exp, for attention's kernel and for the merge of its splits.

namespace mk {

// `top` is -inf only for a row that sees no key. Any other row without weight has no softmax.
inline float log_sum_exp(float top, float total) {
  const float found = total == 0.0f ? NAN : top + metal::precise::log(total);
  return top == -INFINITY ? top : found;
}

}  // namespace mk
