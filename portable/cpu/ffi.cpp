// Lets XLA call any of the CPU kernels, with the arguments that `native.py` would give it.
#include "xla/ffi/api/ffi.h"

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "tensor.h"

namespace {

namespace ffi = xla::ffi;
using Kernel = bool (*)(const void* arguments);
using Words = std::vector<int64_t>;

std::mutex mutex;
std::map<std::string, Kernel, std::less<>> kernels;

Kernel find(std::string_view name) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : found->second;
}

// An empty buffer stands for an argument that was left out.
void append(Words& words, const ffi::AnyBuffer& buffer) {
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
  const size_t end = words.size();
  words.resize(end + sizeof tensor / sizeof(int64_t));
  std::memcpy(&words[end], &tensor, sizeof tensor);
}

ffi::Error run(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
               ffi::Span<const int64_t> scalars) {
  const Kernel kernel = find(name);
  if (kernel == nullptr) {
    return {ffi::ErrorCode::kNotFound, "The " + std::string(name) + " CPU kernel is not loaded."};
  }
  Words words;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (i == 2) words.insert(words.end(), scalars.begin(), scalars.end());
    append(words, operands.get<ffi::AnyBuffer>(i).value());
  }
  for (size_t i = 0; i < results.size(); ++i)
    append(words, *results.get<ffi::AnyBuffer>(i).value());
  if (kernel(words.data())) return ffi::Error::Success();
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
                                  .Attr<ffi::Span<const int64_t>>("scalars"));
