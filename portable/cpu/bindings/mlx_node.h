// A call of a C++ kernel as a node of MLX's graph, as the primitive and the tape both know it.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "mlx/primitives.h"
#include "stop.h"
#include "tensor.h"

namespace mk {

namespace mx = mlx::core;
namespace nb = nanobind;
using Arrays = std::vector<mx::array>;
using Words = std::vector<int64_t>;

constexpr size_t kLargeBytes = size_t{1} << 26;

// What all calls of one plan share.
struct Binding {
  std::string name;
  Entry entry;
  std::vector<int64_t> offsets;  // of each input's tensor in the struct, and then each result's
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  std::vector<int> donors;  // for each result, the input whose memory it may take, or -1
};

inline Tensor tensor_of(const mx::array& x) {
  Tensor tensor{};
  if (x.size() == 0) return tensor;
  tensor.data = const_cast<char*>(x.data<char>());
  tensor.dtype = x.dtype() == mx::float32    ? Dtype::kFloat32
                 : x.dtype() == mx::float16  ? Dtype::kFloat16
                 : x.dtype() == mx::bfloat16 ? Dtype::kBfloat16
                                             : Dtype::kOther;
  for (size_t axis = 0; axis < x.ndim(); ++axis) {
    tensor.strides[axis] = x.strides()[axis] * int64_t(x.itemsize());
  }
  return tensor;
}

inline void allocate(mx::array& result) {
  // MLX would go on counting an allocation that failed, so a large one is tried out first.
  if (result.nbytes() >= kLargeBytes) {
    void* volatile trial = std::malloc(result.nbytes());
    if (trial == nullptr) throw std::bad_alloc();
    std::free(trial);
  }
  auto data = mx::allocator::malloc(result.nbytes());
  if (result.nbytes() > 0 && data.buffer().ptr() == nullptr) throw std::bad_alloc();
  result.set_data(std::move(data));
}

class KernelNode : public mx::Primitive {
 public:
  KernelNode(mx::Stream stream, std::shared_ptr<const Binding> binding, Words words)
      : Primitive(stream), binding(std::move(binding)), words(std::move(words)) {}

  const char* name() const override { return binding->name.c_str(); }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::logic_error(binding->name + " runs on a CPU stream only.");
  }

  const std::shared_ptr<const Binding> binding;
  const Words words;  // the kernel's struct, without its tensors
};

// The other units of this Python module.
void define_tape(nb::module_& module);
void define_snapshot(nb::module_& module);

}  // namespace mk
