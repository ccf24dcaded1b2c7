// Runs a tape. Our kernels follow one another with nothing between them, so their threads stay awake.
#pragma once

#include <functional>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/scheduler.h"
#include "tape/tape.h"

namespace mk {

// Each result is rounded once from float32, as MLX's own is.
template <typename Number, typename Operation>
void combine(const char* first, const char* second, char* result, size_t count, Operation operation) {
  const Number* a = reinterpret_cast<const Number*>(first);
  const Number* b = reinterpret_cast<const Number*>(second);
  Number* __restrict y = reinterpret_cast<Number*>(result);
  for (size_t i = 0; i < count; ++i) y[i] = Number(operation(float(a[i]), float(b[i])));
}

template <typename Operation>
void combine(const Tensor& a, const Tensor& b, const Tensor& y, size_t count, Operation operation) {
  if (y.dtype == Dtype::kBfloat16) return combine<Bfloat16>(a.data, b.data, y.data, count, operation);
  if (y.dtype == Dtype::kFloat16) return combine<Float16>(a.data, b.data, y.data, count, operation);
  combine<float>(a.data, b.data, y.data, count, operation);
}

inline mx::array new_bytes(size_t count) {
  constexpr size_t kRow = 64;  // a shape counts in 32 bits
  mx::array bytes({mx::ShapeElem(count / kRow + 1), kRow}, mx::uint8, nullptr, {});
  allocate(bytes);
  return bytes;
}

inline Run::Run(const Tape& tape, Arrays inputs)
    : tape_(tape), inputs_(std::move(inputs)), memory_(tape.slots.size()) {
  for (size_t index = 0; index < tape.slots.size(); ++index) {
    const Slot& slot = tape.slots[index];
    if (slot.kind == Slot::kInput) hold(index, inputs_[slot.index]);
    if (slot.kind == Slot::kConstant) hold(index, tape.constants[slot.index]);
  }
}

inline void Run::hold(size_t slot, mx::array memory, size_t offset) {
  if (slot >= memory_.size()) memory_.resize(slot + 1);
  char* address = memory.size() == 0 ? nullptr : memory.data<char>() + offset;
  memory_[slot].emplace(Memory{std::move(memory), offset, address});
}

inline void Run::allocate_results(const Step& step) {
  for (size_t i = step.inputs; i < step.values.size(); ++i) {
    const size_t index = tape_.values[step.values[i]].slot;
    const Slot& slot = tape_.slots[index];
    if (slot.kind == Slot::kOwn) hold(index, new_bytes(slot.bytes));
    if (slot.kind == Slot::kInPlace) hold(index, inputs_[slot.index]);
    if (slot.kind == Slot::kScratch) hold(index, *arena_, slot.index);
  }
}

inline Tensor Run::tensor(size_t index) const {
  const Value& value = tape_.values[index];
  const Memory& memory = *memory_[value.slot];
  if (value.is_whole) return tensor_of(memory.array);
  Tensor tensor = value.tensor;
  tensor.data = value.data_size == 0 ? nullptr : memory.address + value.offset;
  return tensor;
}

inline mx::array Run::array_of(size_t index) const {
  const Value& value = tape_.values[index];
  const Memory& memory = *memory_[value.slot];
  if (value.is_whole) return memory.array;
  mx::array view(value.shape, value.dtype, nullptr, {});
  const int64_t offset = (int64_t(memory.offset) + value.offset) / int64_t(view.itemsize());
  view.copy_shared_buffer(memory.array, value.strides, value.flags, value.data_size, offset);
  view.set_status(mx::array::Status::available);
  return view;
}

inline void Run::write(const Step& step) const {
  const Value& rows = tape_.values[step.values[1]];
  const mx::Shape& room = memory_[tape_.values[step.values[3]].slot]->array.shape();
  const Tensor from = tensor(step.values[1]), places = tensor(step.values[2]);
  const Tensor to = tensor(step.values[3]);
  const int64_t width = rows.shape[3], size = mx::size_of(rows.dtype);
  for (int64_t b = 0; b < rows.shape[0]; ++b) {
    for (int64_t t = 0; t < rows.shape[2]; ++t) {
      const int32_t page = *reinterpret_cast<const int32_t*>(places.row(b, t, 0));
      const int32_t slot = *reinterpret_cast<const int32_t*>(places.row(b, t, 1));
      if (page < 0 || page >= room[0] || slot < 0 || slot >= room[2]) {
        throw std::out_of_range("A token's place lies outside its cache.");
      }
      for (int64_t h = 0; h < rows.shape[1]; ++h) {
        const int64_t run = from.strides[3] == size ? width : 1;
        for (int64_t d = 0; d < width; d += run) {
          const char* source = from.row(b, h, t) + d * from.strides[3];
          std::memcpy(to.row(page, h, slot) + d * size, source, run * size);
        }
      }
    }
  }
}

inline void Run::compute(const Step& step) const {
  if (step.kind == Step::kWrite) return write(step);
  if (step.kind != Step::kKernel) {
    const Tensor a = tensor(step.values[0]), b = tensor(step.values[1]), y = tensor(step.values[2]);
    const size_t count = tape_.values[step.values[2]].data_size;
    if (step.kind == Step::kAdd) return combine(a, b, y, count, std::plus<float>());
    return combine(a, b, y, count, std::multiplies<float>());
  }
  const auto& node = static_cast<const KernelNode&>(*step.primitive);
  static thread_local Words words;
  words = node.words;
  for (size_t i = 0; i < step.values.size(); ++i) {
    const Tensor placed = tensor(step.values[i]);
    std::memcpy(reinterpret_cast<char*>(words.data()) + node.binding->offsets[i], &placed,
                sizeof placed);
  }
  if (!node.binding->entry(words.data(), nullptr)) throw std::bad_alloc();
}

inline Arrays Run::submit(const Step& step, const Arrays& like) {
  Arrays inputs, results;
  for (const mx::array& x : like) results.emplace_back(x.shape(), x.dtype(), step.primitive, Arrays{});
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

inline Arrays Run::replay() {
  arena_ = new_bytes(tape_.arena_bytes);
  const std::vector<Step>& steps = tape_.steps;
  const auto compute_all = [this, &steps](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) compute(steps[i]);
  };
  // MLX's primitives put their work on the stream, so the steps that precede one go there too.
  size_t first = 0;
  try {
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      if (step.kind != Step::kMlx) {
        allocate_results(step);
        continue;
      }
      if (first < i) mx::scheduler::enqueue(tape_.stream, [=] { compute_all(first, i); });
      first = i + 1;
      Arrays like;
      for (size_t j = step.inputs; j < step.values.size(); ++j) {
        const Value& value = tape_.values[step.values[j]];
        like.emplace_back(value.shape, value.dtype, nullptr, Arrays{});
      }
      const Arrays results = submit(step, like);
      for (size_t j = 0; j < results.size(); ++j) {
        hold(tape_.values[step.values[step.inputs + j]].slot, results[j]);
      }
    }
  } catch (...) {
    mx::synchronize(tape_.stream);  // the queued work uses this run's memory
    throw;
  }
  if (first > 0) mx::synchronize(tape_.stream);
  compute_all(first, steps.size());

  Arrays outputs;
  for (const size_t value : tape_.outputs) outputs.push_back(array_of(value));
  return outputs;
}

}  // namespace mk
