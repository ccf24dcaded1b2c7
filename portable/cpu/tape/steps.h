// A graph that has been turned into a list of steps over fixed places, to be run many times.
#pragma once

#include <optional>

#include "bindings/mlx_node.h"

namespace mk {

// buffer[places[b, t, 0], h, places[b, t, 1]] = rows[b, h, t]. Only a tape can run this node.
class Write : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;
  const char* name() const override { return "Write"; }
  void eval_cpu(const Arrays&, mx::array&) override { refuse(); }
  void eval_gpu(const Arrays&, mx::array&) override { refuse(); }

 private:
  static void refuse() { throw std::logic_error("A cache is written to by a tape alone."); }
};

// The memory of an input, a constant, or a result of one step.
struct Slot {
  enum Kind {
    kInput,
    kConstant,
    kScratch,  // a part of the arena, which later steps use again
    kOwn,      // an array of its own, since it outlives the run
    kInPlace,  // the memory of the input `index`, or its replacement if something else holds it
    kFromMlx,  // whatever MLX's primitive allocates
  };
  Kind kind;
  size_t index = 0;  // among the arrays of its kind, or the offset in the arena
  size_t bytes = 0;
};

// An array of the graph. A view is only another value on the same slot.
struct Value {
  size_t slot;
  int64_t offset;  // in bytes
  mx::Shape shape;
  mx::Strides strides;
  mx::Dtype dtype;
  mx::array::Flags flags;
  size_t data_size;
  bool is_whole;  // it is all of an input, and so has the strides that this has in each run
  Tensor tensor;  // without its address
};

struct Step {
  enum Kind { kKernel, kAdd, kMultiply, kWrite, kMlx };
  Kind kind;
  std::shared_ptr<mx::Primitive> primitive;
  std::vector<size_t> values;  // its inputs, and then its results
  size_t inputs;
};

// What the caller promises of an input in every run.
struct Input {
  mx::Shape shape;  // -1 stands for any size
  mx::Dtype dtype;
  enum Access {
    kRead,
    kWritten,   // a step changes some of it
    kReplaced,  // a kernel gives all of it a new value
  } access = kRead;
};

// Memory from which a constant was computed, and what it held then. NumPy can write to it unseen.
struct Source {
  mx::array memory;
  std::string bytes;

  static std::string_view bytes_of(const mx::array& x) {
    return {x.data<char>(), x.data_size() * x.itemsize()};
  }
  bool is_unchanged() const { return bytes == bytes_of(memory); }
};

struct Steps {
  mx::Stream stream;
  std::vector<Input> inputs;
  Arrays constants;
  std::vector<Source> sources;
  std::vector<Slot> slots;
  std::vector<Value> values;
  std::vector<Step> steps;
  std::vector<size_t> outputs;
  std::vector<size_t> result_bytes;  // of each slot that is `kOwn`
  size_t arena_bytes = 0;
};

// The arrays in which the slots of one run lie.
struct Memory {
  const Arrays& constants;
  const Arrays inputs, updated;  // the second has where each input's new value goes
  Arrays results, from_mlx;
  std::optional<mx::array> arena;

  const mx::array& of(const Slot& slot) const {
    switch (slot.kind) {
      case Slot::kConstant:
        return constants[slot.index];
      case Slot::kScratch:
        return *arena;
      case Slot::kOwn:
        return results[slot.index];
      case Slot::kFromMlx:
        return from_mlx[slot.index];
      case Slot::kInPlace:
        return updated[slot.index];
      default:
        return inputs[slot.index];
    }
  }

  char* arena_address() const { return arena ? const_cast<char*>(arena->data<char>()) : nullptr; }
};

}  // namespace mk
