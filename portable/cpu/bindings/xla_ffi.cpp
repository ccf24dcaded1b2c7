// Lets XLA call any of the CPU kernels.
#include "xla/ffi/api/ffi.h"

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "stop.h"
#include "tensor.h"

namespace {

namespace ffi = xla::ffi;
using Kernel = mk::Entry;
using Words = std::vector<int64_t>;

std::mutex mutex;
std::map<std::string, Kernel, std::less<>> kernels;

Kernel find(std::string_view name) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : found->second;
}

// Writes a buffer's tensor into the struct, at an offset in bytes.
void place(Words& words, int64_t offset, const ffi::AnyBuffer& buffer) {
  mk::Tensor tensor{};
  if (buffer.element_count() > 0) {
    const ffi::DataType type = buffer.element_type();
    tensor.data = static_cast<char*>(buffer.untyped_data());
    tensor.dtype = type == ffi::DataType::F32    ? mk::Dtype::kFloat32
                   : type == ffi::DataType::F16  ? mk::Dtype::kFloat16
                   : type == ffi::DataType::BF16 ? mk::Dtype::kBfloat16
                                                 : mk::Dtype::kOther;
    int64_t stride = ffi::ByteWidth(type);
    for (size_t axis = buffer.dimensions().size(); axis-- > 0;) {
      tensor.strides[axis] = stride;
      stride *= buffer.dimensions()[axis];
    }
  }
  std::memcpy(&words[offset / sizeof(int64_t)], &tensor, sizeof tensor);
}

ffi::Error run(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
               ffi::Span<const int64_t> packed, ffi::Span<const int64_t> offsets) {
  const Kernel kernel = find(name);
  if (kernel == nullptr) {
    return {ffi::ErrorCode::kNotFound, "The " + std::string(name) + " CPU kernel is not loaded."};
  }
  Words words(packed.begin(), packed.end());
  for (size_t i = 0; i < operands.size(); ++i) {
    place(words, offsets[i], operands.get<ffi::AnyBuffer>(i).value());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    place(words, offsets[operands.size() + i], *results.get<ffi::AnyBuffer>(i).value());
  }
  if (kernel(words.data(), nullptr)) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted,
          "The " + std::string(name) + " CPU kernel could not allocate its scratch memory."};
}

}  // namespace

MK_EXPORT void bind_kernel(const char* name, Kernel kernel) {
  const std::lock_guard<std::mutex> lock(mutex);
  kernels[name] = kernel;
}

MK_EXPORT XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, run,
                              ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<ffi::Span<const int64_t>>("words")
                                  .Attr<ffi::Span<const int64_t>>("offsets"));
