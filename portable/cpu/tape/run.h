// Runs a tape. Our kernels follow one another with nothing between them, so their threads stay
// awake.
#pragma once

#include "mlx/backend/cpu/encoder.h"
#include "mlx/scheduler.h"
#include "tape/program.h"

namespace mk {

// A run writes its addresses into the programs, so a tape has one run at a time.
struct Tape : Steps {
  std::vector<size_t> mlx_steps;
  std::vector<Program> programs;  // one before each of MLX's steps, and one after the last
};

// One run of a tape.
class Run {
 public:
  Run(Tape& tape, Arrays inputs, Arrays updated)
      : memory{tape.constants, std::move(inputs), std::move(updated)}, tape_(tape) {}

  mx::array array_of(size_t index) const {
    const Value& value = tape_.values[index];
    const Slot& slot = tape_.slots[value.slot];
    if (value.is_whole) return memory.of(slot);
    mx::array view(value.shape, value.dtype, nullptr, {});
    const int64_t offset = value.offset + (slot.kind == Slot::kScratch ? slot.index : 0);
    view.copy_shared_buffer(memory.of(slot), value.strides, value.flags, value.data_size,
                            offset / int64_t(view.itemsize()));
    view.set_status(mx::array::Status::available);
    return view;
  }

  // Has MLX's primitive allocate its results, and put its work on the stream.
  Arrays submit(const Step& step, const Arrays& like) {
    Arrays inputs, results;
    for (const mx::array& x : like) {
      results.emplace_back(x.shape(), x.dtype(), step.primitive, Arrays{});
    }
    for (size_t i = 0; i < step.inputs; ++i) inputs.push_back(array_of(step.values[i]));
    // MLX overwrites no input, since a slot shares each one's memory.
    step.primitive->eval_cpu(inputs, results);
    for (mx::array& result : results) {
      result.detach();
      result.set_status(mx::array::Status::available);
    }
    Arrays& own = mx::cpu::get_command_encoder(tape_.stream).temporaries();
    for (Arrays* kept : {&inputs, &own}) {
      std::move(kept->begin(), kept->end(), std::back_inserter(temporaries_));
      kept->clear();
    }
    return results;
  }

  // Runs all steps, and waits for them.
  Arrays replay() {
    memory.arena = new_bytes(tape_.arena_bytes);
    for (const size_t bytes : tape_.result_bytes) memory.results.push_back(new_bytes(bytes));
    try {
      for (size_t i = 0; i < tape_.mlx_steps.size(); ++i) {
        enqueue(tape_.programs[i], tape_.steps[tape_.mlx_steps[i]]);
      }
    } catch (...) {
      mx::synchronize(tape_.stream);  // the queued work uses this run's memory
      throw;
    }
    if (!tape_.mlx_steps.empty()) mx::synchronize(tape_.stream);
    tape_.programs.back().point_at(memory);
    tape_.programs.back().run();

    Arrays outputs;
    for (const size_t value : tape_.outputs) outputs.push_back(array_of(value));
    return outputs;
  }

  Memory memory;

 private:
  static mx::array new_bytes(size_t count) {
    constexpr size_t kRow = 64;  // a shape counts in 32 bits
    mx::array bytes({mx::ShapeElem(count / kRow + 1), kRow}, mx::uint8, nullptr, {});
    allocate(bytes);
    return bytes;
  }

  // MLX's primitives put their work on the stream, so the program that precedes one goes there too.
  void enqueue(Program& program, const Step& step) {
    program.point_at(memory);
    if (!program.is_empty()) mx::scheduler::enqueue(tape_.stream, [&program] { program.run(); });
    Arrays like;
    for (size_t j = step.inputs; j < step.values.size(); ++j) {
      const Value& value = tape_.values[step.values[j]];
      like.emplace_back(value.shape, value.dtype, nullptr, Arrays{});
    }
    for (const mx::array& result : submit(step, like)) memory.from_mlx.push_back(result);
  }

  Tape& tape_;
  Arrays temporaries_;  // that queued work still uses
};

}  // namespace mk
