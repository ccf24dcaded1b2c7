// Notes what some Python objects hold, and tells in microseconds whether they still do.
#include "bindings/mlx_node.h"

namespace mk {
namespace {

// Calls `visit` with all that an object holds directly, until that gives false. An entry whose value
// is `skipped` does not count.
template <typename Visit>
bool for_contents(PyObject* object, PyObject* skipped, Visit visit) {
  const auto for_entries = [&](PyObject* dict) {
    PyObject *key, *value;
    for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value);) {
      if (value != skipped && !(visit(key) && visit(value))) return false;
    }
    return visit(Py_Ellipsis);
  };
  const auto or_none = [](PyObject* x) { return x == nullptr ? Py_None : x; };
  if (PyDict_CheckExact(object)) return for_entries(object);
  if (PyList_Check(object)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object); ++i) {
      if (!visit(PyList_GET_ITEM(object, i))) return false;
    }
    return visit(Py_Ellipsis);
  }
  if (PyCell_Check(object)) return visit(or_none(PyCell_GET(object)));
  if (PyFunction_Check(object)) {
    return visit(PyFunction_GET_CODE(object)) && visit(or_none(PyFunction_GET_DEFAULTS(object))) &&
           visit(or_none(PyFunction_GET_KW_DEFAULTS(object)));
  }
  if (PyType_Check(object)) {
    const auto* type = reinterpret_cast<PyTypeObject*>(object);
    return visit(type->tp_mro) && for_entries(type->tp_dict);
  }
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
  if (!attributes.is_valid()) throw nb::python_error();
  return visit(reinterpret_cast<PyObject*>(Py_TYPE(object))) && for_entries(attributes.ptr()) &&
         (!PyDict_Check(object) || for_entries(object));
}

template <typename Visit>
bool for_all(nb::handle first, const nb::list& others, nb::handle skipped, Visit visit) {
  if (!for_contents(first.ptr(), skipped.ptr(), visit)) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(others.ptr()); ++i) {
    if (!for_contents(PyList_GET_ITEM(others.ptr(), i), skipped.ptr(), visit)) return false;
  }
  return true;
}

nb::list contents(nb::handle first, const nb::list& others, nb::handle skipped) {
  nb::list found;
  for_all(first, others, skipped, [&](PyObject* x) { return found.append(nb::handle(x)), true; });
  return found;
}

bool has_contents(nb::handle first, const nb::list& others, nb::handle skipped,
                  const nb::list& expected) {
  Py_ssize_t next = 0;
  const Py_ssize_t count = PyList_GET_SIZE(expected.ptr());
  const auto is_next = [&](PyObject* x) {
    return next < count && PyList_GET_ITEM(expected.ptr(), next++) == x;
  };
  return for_all(first, others, skipped, is_next) && next == count;
}

// An edit in place points a Python array at a new node. Both lists hold only arrays.
bool are_same_arrays(const nb::list& first, const nb::list& second) {
  const auto id = [](const nb::list& arrays, Py_ssize_t i) {
    return nb::inst_ptr<mx::array>(PyList_GET_ITEM(arrays.ptr(), i))->id();
  };
  if (first.size() != second.size()) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(first.ptr()); ++i) {
    if (id(first, i) != id(second, i)) return false;
  }
  return true;
}

}  // namespace

void define_snapshot(nb::module_& module) {
  module.def("contents", contents);
  module.def("has_contents", has_contents);
  module.def("are_same_arrays", are_same_arrays);
}

}  // namespace mk
