// Makes any of the CPU kernels an MLX primitive. Its gradients and its vmap rule come from Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <csignal>
#include <future>
#include <optional>
#include <utility>

#include "bindings/mlx_node.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/scheduler.h"

namespace {

using namespace mk;

constexpr size_t kSpareBytes = 16384;  // an allocator may round a buffer up by so much
constexpr auto kListenInterval = std::chrono::milliseconds(50);

// Whether nothing but this call can see an input. Each of the call's results lists all inputs, so
// all lists but the one being evaluated let go of it while MLX counts its holders.
bool is_held_here_alone(const Arrays& inputs, int index, Arrays& results) {
  const mx::array stand_in({}, mx::bool_, nullptr, {});
  for (mx::array& result : results) {
    if (&result.inputs() != &inputs) result.inputs()[index] = stand_in;
  }
  const bool is_alone = inputs[index].is_donatable();
  for (mx::array& result : results) {
    if (&result.inputs() != &inputs) result.inputs()[index] = inputs[index];
  }
  return is_alone;
}

bool fits_in_place(const mx::array& input, const mx::array& result) {
  return input.flags().row_contiguous && input.dtype() == result.dtype() &&
         input.shape() == result.shape() && input.buffer_size() <= result.nbytes() + kSpareBytes;
}

// From Python's `_signal`. They live as long as the process does.
nb::handle get_signal_handler, default_interrupt_handler;

// Hears Ctrl-C for one call. It runs no Python code, since a signal handler that read the arrays
// of a half-done evaluation would crash. So a program's own handlers wait for the evaluation's end.
class Listener {
 public:
  // The caller holds the GIL.
  bool has_heard() {
    PyFrameObject* frame = PyEval_GetFrame();
    const Place place{frame, frame == nullptr ? 0 : PyFrame_GetLineNumber(frame)};
    // NumPy swallows the exception when it reads an array, and then asks again in another way.
    if (std::exchange(stopped_at_, std::nullopt) == place && Clock::now() < repeat_until_) {
      return true;
    }
    if (!get_signal_handler(SIGINT).is(default_interrupt_handler)) return false;
    if (!PyOS_InterruptOccurred()) return false;
    stopped_at_ = place;
    repeat_until_ = Clock::now() + std::chrono::seconds(1);
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Place = std::pair<const void*, int>;  // a Python frame and its line
  std::optional<Place> stopped_at_;
  Clock::time_point repeat_until_;
};

class CpuKernel : public KernelNode {
 public:
  CpuKernel(mx::Stream stream, std::shared_ptr<const Binding> binding, Words words, bool is_long)
      : KernelNode(stream, std::move(binding), std::move(words)), is_long_(is_long) {}

  void eval_cpu(const Arrays& inputs, Arrays& results) override {
    Words words = this->words;
    const int64_t* offset = binding->offsets.data();
    const auto place = [&](const mx::array& x) {
      const Tensor tensor = tensor_of(x);
      std::memcpy(reinterpret_cast<char*>(words.data()) + *offset++, &tensor, sizeof tensor);
    };
    for (const mx::array& input : inputs) place(input);
    for (size_t i = 0; i < results.size(); ++i) {
      // A decoding loop updates its state in place. A long call may be stopped and evaluated
      // again, so it leaves its inputs whole.
      const int donor = is_long_ ? -1 : binding->donors[i];
      if (donor >= 0 && fits_in_place(inputs[donor], results[i]) &&
          is_held_here_alone(inputs, donor, results)) {
        results[i].copy_shared_buffer(inputs[donor]);
      } else {
        allocate(results[i]);
      }
      place(results[i]);
    }
    is_long_ ? run_interruptibly(std::move(words)) : enqueue(std::move(words));
  }

 private:
  // MLX's encoder wakes the evaluating thread after every ten tasks, and that thread then takes a
  // core from a kernel. It already counts one task for this node, so the kernel bypasses it.
  void enqueue(Words words) {
    mx::scheduler::enqueue(stream(), [binding = binding, words = std::move(words)] {
      if (binding->entry(words.data(), nullptr)) return;
      throw std::runtime_error("The " + binding->name +
                               " CPU kernel could not allocate its scratch memory.");
    });
  }

  // MLX's own wait is deaf to Ctrl-C, so the evaluating thread waits here. If this throws, MLX
  // leaves the results unevaluated, and nobody can read what a stopped kernel left in them.
  void run_interruptibly(Words words) {
    const auto stop = std::make_shared<StopFlag>(false);
    auto promise = std::make_shared<std::promise<bool>>();
    std::future<bool> succeeded = promise->get_future();
    mx::cpu::get_command_encoder(stream()).dispatch(
        [entry = binding->entry, words = std::move(words), stop, promise = std::move(promise)] {
          promise->set_value(entry(words.data(), stop.get()));
        });
    do {
      nb::gil_scoped_acquire gil;
      if (!listener_.has_heard()) continue;
      *stop = true;
      {
        nb::gil_scoped_release released;
        succeeded.wait();
      }
      PyErr_SetNone(PyExc_KeyboardInterrupt);
      throw nb::python_error();
    } while (succeeded.wait_for(kListenInterval) != std::future_status::ready);
    if (!succeeded.get()) throw std::bad_alloc();
  }

  const bool is_long_;
  Listener listener_;
};

// A function from the arrays, the packed struct and the amount of work to the lazy results.
nb::object bind(std::string name, uintptr_t address, std::vector<int64_t> offsets,
                const std::vector<std::vector<int>>& shapes, std::vector<mx::Dtype> dtypes,
                std::vector<int> donors, double long_work) {
  auto binding = std::make_shared<Binding>(Binding{std::move(name),
                                                   reinterpret_cast<Entry>(address),
                                                   std::move(offsets),
                                                   {},
                                                   std::move(dtypes),
                                                   std::move(donors)});
  for (const auto& shape : shapes) binding->shapes.emplace_back(shape.begin(), shape.end());
  // Beside a GPU, waiting in the middle of an evaluation could wait for work not yet submitted.
  const bool may_wait = !mx::is_available(mx::Device::gpu);

  return nb::cpp_function([=](const Arrays& inputs, nb::bytes packed, double work) {
    if (inputs.size() + binding->shapes.size() != binding->offsets.size()) {
      throw std::invalid_argument(binding->name + " was given the wrong number of arrays.");
    }
    Words words(packed.size() / sizeof(int64_t));
    std::memcpy(words.data(), packed.c_str(), packed.size());
    auto kernel = std::make_shared<CpuKernel>(mx::default_stream(mx::Device::cpu), binding,
                                              std::move(words), may_wait && work > long_work);
    return mx::array::make_arrays(binding->shapes, binding->dtypes, std::move(kernel), inputs);
  });
}

}  // namespace

NB_MODULE(mlxkernels_primitive, module) {
  const nb::module_ signals = nb::module_::import_("_signal");
  get_signal_handler = nb::getattr(signals, "getsignal").release();
  default_interrupt_handler = nb::getattr(signals, "default_int_handler").release();
  module.def("bind", bind, nb::arg("name"), nb::arg("address"), nb::arg("offsets"),
             nb::arg("shapes"), nb::arg("dtypes"), nb::arg("donors"), nb::arg("long_work"));
  module.def("is_array", [](nb::handle x) { return nb::isinstance<mx::array>(x); });
  module.def("is_tracer", [](const mx::array& x) { return x.is_tracer(); });
  define_tape(module);
  define_snapshot(module);
}
