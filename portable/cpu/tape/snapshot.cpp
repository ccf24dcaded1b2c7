// Notes what some Python objects hold, and tells in microseconds whether they still do.
#include "bindings/mlx_node.h"

namespace mk {
namespace {

// Up to Python 3.12, a dict has a number that no other has had, and gets a new one at each change.
// Without it this gives 0, and all entries are compared.
uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

// One for each dict, in the order in which they are met.
struct DictNote {
  const void* address;  // only for prefetching, since the dict may be gone
  uint64_t version;
  Py_ssize_t end;  // of its entries among the contents
};

// Calls `visit` with each key and value, until that gives false. An entry whose value is `skipped`
// does not count.
template <typename Visit>
bool for_entries(PyObject* dict, PyObject* skipped, Visit visit) {
  PyObject *key, *value;
  for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value);) {
    if (value != skipped && !(visit(key) && visit(value))) return false;
  }
  return visit(Py_Ellipsis);
}

// The same for all that an object holds directly. Its dicts go to `visit_dict`.
template <typename Visit, typename VisitDict>
bool for_contents(PyObject* object, Visit visit, VisitDict visit_dict) {
  const auto or_none = [](PyObject* x) { return x == nullptr ? Py_None : x; };
  if (PyDict_CheckExact(object)) return visit_dict(object);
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
    return visit(type->tp_mro) && visit_dict(type->tp_dict);
  }
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
  if (!attributes.is_valid()) throw nb::python_error();
  return visit(reinterpret_cast<PyObject*>(Py_TYPE(object))) && visit_dict(attributes.ptr()) &&
         (!PyDict_Check(object) || visit_dict(object));
}

// A token has pushed these objects out of the caches, so each is fetched some turns ahead.
constexpr Py_ssize_t kAhead = 16;

MK_INLINE inline void prefetch_ahead(const nb::list& objects, Py_ssize_t i) {
  if (i + kAhead >= PyList_GET_SIZE(objects.ptr())) return;
  const char* object = reinterpret_cast<const char*>(PyList_GET_ITEM(objects.ptr(), i + kAhead));
  __builtin_prefetch(object - 32);  // the pointer to its attributes lies before it
  __builtin_prefetch(object + 24);
}

template <typename Visit, typename VisitDict>
bool for_all(nb::handle first, const nb::list& others, Visit visit, VisitDict visit_dict) {
  if (!for_contents(first.ptr(), visit, visit_dict)) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(others.ptr()); ++i) {
    prefetch_ahead(others, i);
    if (!for_contents(PyList_GET_ITEM(others.ptr(), i), visit, visit_dict)) return false;
  }
  return true;
}

// A list of all that the objects hold, and the bytes of the notes on their dicts.
nb::tuple contents(nb::handle first, const nb::list& others, nb::handle skipped) {
  nb::list found;
  std::vector<DictNote> notes;
  const auto add = [&](PyObject* x) { return found.append(nb::handle(x)), true; };
  for_all(first, others, add, [&](PyObject* dict) {
    const uint64_t version = version_of(dict);
    for_entries(dict, skipped.ptr(), add);
    notes.push_back({dict, version, PyList_GET_SIZE(found.ptr())});
    return true;
  });
  return nb::make_tuple(found, nb::bytearray(notes.data(), notes.size() * sizeof(DictNote)));
}

bool has_contents(nb::handle first, const nb::list& others, nb::handle skipped,
                  const nb::tuple& taken) {
  const auto expected = nb::cast<nb::list>(taken[0]);
  auto bytes = nb::cast<nb::bytearray>(taken[1]);
  DictNote* note = static_cast<DictNote*>(bytes.data());
  const DictNote* const last = note + bytes.size() / sizeof(DictNote);
  Py_ssize_t next = 0;
  const Py_ssize_t count = PyList_GET_SIZE(expected.ptr());
  const auto is_next = [&](PyObject* x) {
    return next < count && PyList_GET_ITEM(expected.ptr(), next++) == x;
  };
  const auto is_next_dict = [&](PyObject* dict) {
    if (note == last) return false;
    if (last - note > kAhead) {
      __builtin_prefetch(note[kAhead].address);
      __builtin_prefetch(&PyList_GET_ITEM(expected.ptr(), note[kAhead].end - 1) + 1);
    }
    const uint64_t version = version_of(dict);
    if (version == 0 || version != note->version) {
      if (!for_entries(dict, skipped.ptr(), is_next) || next != note->end) return false;
      note->version = version;
    }
    next = note++->end;
    return true;
  };
  return for_all(first, others, is_next, is_next_dict) && next == count;
}

// An edit in place points a Python array at a new node. Both lists hold only arrays.
bool are_same_arrays(const nb::list& first, const nb::list& second) {
  const auto id = [](const nb::list& arrays, Py_ssize_t i) {
    return nb::inst_ptr<mx::array>(PyList_GET_ITEM(arrays.ptr(), i))->id();
  };
  if (first.size() != second.size()) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(first.ptr()); ++i) {
    prefetch_ahead(first, i), prefetch_ahead(second, i);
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
