// XLA buffers as kernel arguments.
#pragma once

#include "tensor.h"
#include "xla/ffi/api/ffi.h"

namespace mk {

// A view of an array of `rank` axes. jax.vmap adds leading axes, which fold into the batch.
// An empty buffer stands for an argument that was left out.
inline Tensor view(const xla::ffi::AnyBuffer& buffer, int rank) {
  using xla::ffi::DataType;
  Tensor tensor{};
  if (buffer.element_count() == 0) return tensor;
  tensor.data = static_cast<char*>(buffer.untyped_data());
  const DataType type = buffer.element_type();
  tensor.dtype = type == DataType::F32    ? Dtype::kFloat32
                 : type == DataType::F16  ? Dtype::kFloat16
                 : type == DataType::BF16 ? Dtype::kBfloat16
                                          : Dtype::kOther;
  const auto sizes = buffer.dimensions();
  int64_t stride = xla::ffi::ByteWidth(type);
  for (int axis = rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= sizes[sizes.size() - rank + axis];
  }
  return tensor;
}

// The size of an axis counted from the end, where -1 is the last.
inline int64_t size(const xla::ffi::AnyBuffer& buffer, int axis) {
  return buffer.dimensions()[buffer.dimensions().size() + axis];
}

}  // namespace mk
