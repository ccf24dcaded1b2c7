// Chooses the code for a quantized product. It is compiled once for each mode and width of codes,
// and the kernels of linear layers and of experts both link to it.
//
// No weight is repacked at load. One token already reads it at about the speed of memory, and a
// repacked one could not be the user's array too.
#include "linear/coded.h"

#include "linear/coded_rows.h"
#include "linear/coded_tiles.h"

namespace mk {
namespace {

template <typename Math>
void multiply(const Block& block, const Block& next, const Token* const* tokens, int64_t count,
              Matrix outputs) {
  if constexpr (32 % kBits == 0) {
    if (block.count % kRowStreams == 0 && block.weight->codes.step == 4) {
      if (count == 1) return CodedRows<Math, 1>::multiply(block, next, tokens, outputs);
      if constexpr (Math::kInWord == 4) {  // with wider numbers, two tokens wait for arithmetic
        if (count == 2) return CodedRows<Math, 2>::multiply(block, next, tokens, outputs);
      }
    }
  }
  CodedTiles<Math>::multiply(block, next, tokens, count, outputs);
}

}  // namespace

Coded Coded::of(Dtype precision, bool allows_eight_bits) {
  if (precision == Dtype::kFloat32) return {mk::encode<FloatMath>, mk::multiply<FloatMath>};
  if (precision == Dtype::kBfloat16 && allows_eight_bits) {
    return {mk::encode<EightBits>, mk::multiply<EightBits>};
  }
  return {mk::encode<SixteenBits>, mk::multiply<SixteenBits>};
}

}  // namespace mk
