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
    kInPlace,  // the memory of the input `index`
    kFromMlx,  // whatever MLX's primitive allocates
  };
  Kind kind;
  size_t index = 0;  // of the input or the constant, or the offset in the arena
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
  bool is_updated = false;  // some step overwrites it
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

struct Tape {
  mx::Stream stream;
  std::vector<Input> inputs;
  Arrays constants;
  std::vector<Source> sources;
  std::vector<Slot> slots;
  std::vector<Value> values;
  std::vector<Step> steps;
  std::vector<size_t> outputs;
  size_t arena_bytes = 0;
};

// One run of a tape. It holds the memory of every slot.
class Run {
 public:
  Run(const Tape& tape, Arrays inputs);

  // Gives a slot its memory.
  void hold(size_t slot, mx::array memory, size_t offset = 0);
  // The same for a step's results, unless MLX allocates them.
  void allocate_results(const Step& step);
  // Runs one of our own steps on this thread.
  void compute(const Step& step) const;
  // Has MLX's primitive allocate its results, and put its work on the stream.
  Arrays submit(const Step& step, const Arrays& like);
  mx::array array_of(size_t value) const;
  // Runs all steps, and waits for them.
  Arrays replay();

 private:
  struct Memory {
    mx::array array;
    size_t offset;
    char* address;
  };
  Tensor tensor(size_t value) const;
  void write(const Step& step) const;

  const Tape& tape_;
  const Arrays inputs_;
  std::optional<mx::array> arena_;
  std::vector<std::optional<Memory>> memory_;
  Arrays temporaries_;  // that queued work still uses
};

}  // namespace mk
