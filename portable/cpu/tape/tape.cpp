// The tape's functions for Python.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "mlx/ops.h"
#include "tape/lower.h"

namespace mk {
namespace {

// How many references to an input its caller knows of, if the tape may overwrite it. Else 0.
using Holders = std::vector<int>;

mx::array& array_in(nb::handle object) { return *nb::inst_ptr<mx::array>(object); }

mx::array copy_of(const mx::array& x) {
  mx::array copy(x.shape(), x.dtype(), nullptr, {});
  allocate(copy);
  std::memcpy(copy.data<char>(), x.data<char>(), x.nbytes());
  copy.set_status(mx::array::Status::available);
  return copy;
}

// The inputs, computed and in row order. The first two are the positions and the tokens. One that
// `is_updated` is a copy if anything else holds it.
template <typename IsUpdated>
Arrays ready(const nb::list& objects, const Holders& holders, mx::Stream stream,
             IsUpdated is_updated) {
  Arrays inputs;
  for (nb::handle object : objects) inputs.push_back(array_in(object));
  const auto is_available = [](const mx::array& x) { return x.is_available(); };
  if (!std::all_of(inputs.begin(), inputs.end(), is_available)) {
    nb::gil_scoped_release released;
    const bool has_new_cache = !std::all_of(inputs.begin() + 2, inputs.end(), is_available);
    mx::eval(inputs);
    if (has_new_cache) mx::synchronize(stream);  // MLX's last task still holds what others read
  }
  inputs.clear();
  for (size_t i = 0; i < holders.size(); ++i) {
    PyObject* object = PyList_GET_ITEM(objects.ptr(), i);
    const bool is_alone = Py_REFCNT(object) == holders[i] && array_in(object).is_donatable();
    mx::array x = array_in(object);
    if (!x.flags().row_contiguous) {
      x = mx::contiguous(x);
      x.eval();
    } else if (is_updated(i) && !is_alone && x.size() > 0) {
      x = copy_of(x);
    }
    inputs.push_back(std::move(x));
  }
  return inputs;
}

bool fits(const Tape& tape, const nb::list& objects) {
  if (objects.size() != tape.inputs.size()) return false;
  for (size_t i = 0; i < tape.inputs.size(); ++i) {
    PyObject* object = PyList_GET_ITEM(objects.ptr(), i);
    if (!nb::isinstance<mx::array>(object)) return false;
    const mx::array& x = array_in(object);
    const mx::Shape& shape = tape.inputs[i].shape;
    if (x.dtype() != tape.inputs[i].dtype || x.ndim() != shape.size()) return false;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] >= 0 && shape[axis] != x.shape(axis)) return false;
    }
  }
  return tape.stream == mx::default_stream(mx::Device::cpu) &&
         std::all_of(tape.sources.begin(), tape.sources.end(), std::mem_fn(&Source::is_unchanged));
}

// An axis of a placeholder that has this size may have any in a run. Only a write and a kernel
// may read such an array.
constexpr int kAnySize = 1 << 29;

nb::tuple lower(const Arrays& placeholders, const Arrays& outputs, const nb::list& objects,
                const Holders& holders) {
  Tape tape{mx::default_stream(mx::Device::cpu)};
  std::vector<bool> replaced;
  for (size_t i = 0; i < placeholders.size(); ++i) {
    mx::Shape shape = placeholders[i].shape();
    std::replace(shape.begin(), shape.end(), kAnySize, -1);
    tape.inputs.push_back({shape, placeholders[i].dtype()});
    replaced.push_back(holders.at(i) != 0);
  }
  if (!fits(tape, objects)) throw std::invalid_argument("its inputs are not like the placeholders");
  std::unordered_set<std::uintptr_t> written;
  for (const mx::array& node : nodes_of(outputs)) {
    if (dynamic_cast<const Write*>(&node.primitive())) written.insert(node.inputs()[0].id());
  }
  const auto is_written = [&](size_t i) { return written.contains(placeholders[i].id()); };
  Arrays results = ready(objects, holders, tape.stream, is_written);
  {
    nb::gil_scoped_release released;
    results = Lowering(tape, placeholders, results).lower(outputs, replaced);
  }
  for (mx::array& x : results) x.set_status(mx::array::Status::available);
  return nb::make_tuple(std::move(tape), std::move(results));
}

Arrays replay(const Tape& tape, const nb::list& objects, const Holders& holders) {
  if (!fits(tape, objects) || holders.size() != objects.size()) {
    throw std::invalid_argument("The inputs do not fit this tape.");
  }
  const auto is_updated = [&](size_t i) { return tape.inputs[i].is_updated; };
  Arrays inputs = ready(objects, holders, tape.stream, is_updated);
  nb::gil_scoped_release released;
  Arrays outputs = Run(tape, std::move(inputs)).replay();
  for (mx::array& x : outputs) x.set_status(mx::array::Status::available);
  return outputs;
}

// Those of its constants that nothing else holds.
size_t own_bytes(const Tape& tape) {
  size_t bytes = 0;
  for (const mx::array& x : tape.constants) bytes += x.is_donatable() ? x.buffer_size() : 0;
  return bytes;
}

}  // namespace

void define_tape(nb::module_& module) {
  module.attr("ANY_SIZE") = kAnySize;
  module.def("placeholder", [](const std::vector<int>& shape, mx::Dtype dtype) {
    return mx::array(mx::Shape(shape.begin(), shape.end()), dtype, nullptr, {});
  });
  module.def("write", [](const mx::array& buffer, const mx::array& rows, const mx::array& places) {
    const auto node = std::make_shared<Write>(mx::default_stream(mx::Device::cpu));
    return mx::array(buffer.shape(), buffer.dtype(), node, {buffer, rows, places});
  });
  module.def("primitives_of", primitives_of);
  module.def("lower", lower);
  nb::class_<Tape>(module, "Tape")
      .def("fits", fits)
      .def("replay", replay)
      .def_prop_ro("own_bytes", own_bytes);
}

}  // namespace mk
