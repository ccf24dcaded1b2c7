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

mx::array blank_like(const mx::array& x) {
  mx::array blank(x.shape(), x.dtype(), nullptr, {});
  allocate(blank);
  blank.set_status(mx::array::Status::available);
  return blank;
}

// The inputs, computed and in row order, and where their new values go. The first two are the
// positions and the tokens. An input that something else holds is never overwritten.
template <typename AccessOf>
std::pair<Arrays, Arrays> ready(const nb::list& objects, const Holders& holders, mx::Stream stream,
                                AccessOf access_of) {
  Arrays lazy, inputs, updated;
  bool has_new_cache = false;
  for (size_t i = 0; i < holders.size(); ++i) {
    const mx::array& x = array_in(PyList_GET_ITEM(objects.ptr(), i));
    if (x.is_available()) continue;
    lazy.push_back(x);
    has_new_cache |= i >= 2;
  }
  if (!lazy.empty()) {
    nb::gil_scoped_release released;
    mx::eval(std::exchange(lazy, {}));
    if (has_new_cache) mx::synchronize(stream);  // MLX's last task still holds what others read
  }
  for (size_t i = 0; i < holders.size(); ++i) {
    PyObject* object = PyList_GET_ITEM(objects.ptr(), i);
    const bool is_alone = Py_REFCNT(object) == holders[i] && array_in(object).is_donatable();
    mx::array x = array_in(object);
    const bool is_kept =
        access_of(i) != Input::kRead && !is_alone && x.size() > 0 && x.flags().row_contiguous;
    if (!x.flags().row_contiguous) {
      x = mx::contiguous(x);
      x.eval();
    }
    updated.push_back(is_kept ? blank_like(x) : x);
    if (is_kept && access_of(i) == Input::kWritten) {
      std::memcpy(updated.back().data<char>(), x.data<char>(), x.nbytes());
      x = updated.back();
    }
    inputs.push_back(std::move(x));
  }
  return {std::move(inputs), std::move(updated)};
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
  Tape tape{{mx::default_stream(mx::Device::cpu)}};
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
  const auto access_of = [&](size_t i) {
    return written.contains(placeholders[i].id()) ? Input::kWritten : Input::kRead;
  };
  Arrays results = ready(objects, holders, tape.stream, access_of).first;
  {
    nb::gil_scoped_release released;
    results = Lowering(tape, placeholders, results).lower(outputs, replaced);
  }
  for (mx::array& x : results) x.set_status(mx::array::Status::available);
  return nb::make_tuple(std::move(tape), std::move(results));
}

// An input that has been updated in place comes back as the same object.
nb::list replay(Tape& tape, const nb::list& objects, const Holders& holders) {
  if (!fits(tape, objects) || holders.size() != objects.size()) {
    throw std::invalid_argument("The inputs do not fit this tape.");
  }
  const auto access_of = [&](size_t i) { return tape.inputs[i].access; };
  auto [inputs, updated] = ready(objects, holders, tape.stream, access_of);
  Arrays outputs;
  {
    nb::gil_scoped_release released;
    outputs = Run(tape, std::move(inputs), std::move(updated)).replay();
  }
  nb::list results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Slot& slot = tape.slots[tape.values[tape.outputs[i]].slot];
    if (slot.kind == Slot::kInPlace && array_in(objects[slot.index]).id() == outputs[i].id()) {
      results.append(objects[slot.index]);
    } else {
      outputs[i].set_status(mx::array::Status::available);
      results.append(std::move(outputs[i]));
    }
  }
  return results;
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
