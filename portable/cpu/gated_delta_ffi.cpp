// Lets XLA call the gated delta rule's CPU kernel.
#include "ffi.h"
#include "gated_delta.h"

namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer;

decltype(&mk_gated_delta) kernel = nullptr;

ffi::Error run(AnyBuffer q, AnyBuffer k, AnyBuffer v, AnyBuffer gamma, AnyBuffer beta,
               AnyBuffer state, AnyBuffer mask, ffi::Result<AnyBuffer> y,
               ffi::Result<AnyBuffer> new_state, bool log_decay, bool qk_l2norm, int64_t threads,
               double scale) {
  using mk::size;
  using mk::view;
  if (v.element_count() == 0) return ffi::Error::Success();
  const bool per_key = gamma.dimensions().size() == k.dimensions().size();
  const int64_t T = size(v, -3), Hv = size(v, -2), Dv = size(v, -1);
  const int64_t B = v.element_count() / (T * Hv * Dv);
  const mk::GatedDelta args{
      view(q, 4), view(k, 4), view(v, 4), view(gamma, per_key ? 4 : 3), view(beta, 3),
      view(state, 4), view(mask, 2), view(*y, 4), view(*new_state, 4),
      B, T, size(k, -2), Hv, size(k, -1), Dv,
      per_key, log_decay, qk_l2norm, threads, scale};
  if (kernel(&args)) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted, "[gated_delta_update] No memory for scratch."};
}

}  // namespace

MK_EXPORT void mk_bind(decltype(kernel) function) { kernel = function; }

MK_EXPORT XLA_FFI_Error* mk_handler(XLA_FFI_CallFrame* frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(mk_handler, run,
                              ffi::Ffi::Bind()
                                  .Arg<AnyBuffer>()  // q
                                  .Arg<AnyBuffer>()  // k
                                  .Arg<AnyBuffer>()  // v
                                  .Arg<AnyBuffer>()  // gamma
                                  .Arg<AnyBuffer>()  // beta
                                  .Arg<AnyBuffer>()  // state
                                  .Arg<AnyBuffer>()  // mask
                                  .Ret<AnyBuffer>()  // y
                                  .Ret<AnyBuffer>()  // new_state
                                  .Attr<bool>("log_decay")
                                  .Attr<bool>("qk_l2norm")
                                  .Attr<int64_t>("threads")
                                  .Attr<double>("scale"));
