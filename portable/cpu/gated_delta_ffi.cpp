// Lets XLA call the gated delta rule's CPU kernels.
#include "ffi.h"
#include "gated_delta.h"

namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using mk::size;
using mk::view;

decltype(&mk_gated_delta) forward_kernel = nullptr;
decltype(&mk_gated_delta_backward) backward_kernel = nullptr;

// The operands and then the results, in the order of the kernel's arguments.
struct Buffers {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;

  AnyBuffer operator[](size_t i) const {
    if (i < operands.size()) return operands.get<AnyBuffer>(i).value();
    return *results.get<AnyBuffer>(i - operands.size()).value();
  }
};

ffi::Error run(ffi::RemainingArgs operands, ffi::RemainingRets results, bool backward,
               bool log_decay, bool qk_l2norm, int64_t threads, double scale) {
  const Buffers x{operands, results};
  const AnyBuffer k = x[1], v = x[2], offsets = x[7];
  if (v.element_count() == 0) return ffi::Error::Success();
  const bool per_key = x[3].dimensions().size() == k.dimensions().size();
  const int gate_rank = per_key ? 4 : 3;
  const int64_t T = size(v, -3), Hv = size(v, -2), Dv = size(v, -1);
  const int64_t B = v.element_count() / (T * Hv * Dv);
  const int64_t N = offsets.element_count() ? size(offsets, -1) - 1 : 1;
  // clang-format off
  const mk::GatedDeltaInputs inputs{
      B, T, size(k, -2), Hv, size(k, -1), Dv, N, per_key, log_decay, qk_l2norm, threads, scale,
      view(x[0], 4), view(k, 4), view(v, 4), view(x[3], gate_rank), view(x[4], 3),
      view(x[5], 4), view(x[6], 2), view(offsets, 1)};
  // clang-format on

  bool finished;
  if (backward) {
    const mk::GatedDeltaBackward args{
        inputs,         view(x[8], 4),          view(x[9], 4),  view(x[10], 4), view(x[11], 4),
        view(x[12], 4), view(x[13], gate_rank), view(x[14], 3), view(x[15], 4)};
    finished = backward_kernel(&args);
  } else {
    const mk::GatedDelta args{inputs, view(x[8], 4), view(x[9], 4)};
    finished = forward_kernel(&args);
  }
  if (finished) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted, "[gated_delta_update] No memory for scratch."};
}

}  // namespace

MK_EXPORT void bind_gated_delta(decltype(forward_kernel) kernel) { forward_kernel = kernel; }
MK_EXPORT void bind_gated_delta_backward(decltype(backward_kernel) kernel) {
  backward_kernel = kernel;
}
MK_EXPORT XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, run,
                              ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<bool>("backward")
                                  .Attr<bool>("log_decay")
                                  .Attr<bool>("qk_l2norm")
                                  .Attr<int64_t>("threads")
                                  .Attr<double>("scale"));
