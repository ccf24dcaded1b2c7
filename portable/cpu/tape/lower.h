// Turns a graph into a tape, by running it once and watching where each array comes to lie.
//
// So few primitives need a rule of their own. One whose results share its input's memory is a view,
// and leaves no step. What depends on no placeholder is a constant, and is computed once.
#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "mlx/transforms.h"
#include "tape/run.h"

namespace mk {

inline bool is_computed(const mx::array& x) {
  return x.has_primitive() && x.status() == mx::array::Status::unscheduled;
}

// One array for each node that is still to be computed, with a node's inputs ahead of it.
inline Arrays nodes_of(const Arrays& outputs) {
  Arrays order;
  std::unordered_set<std::uintptr_t> seen;
  std::vector<std::pair<mx::array, size_t>> stack;
  const auto visit = [&](const mx::array& x) {
    if (!is_computed(x) || !seen.insert(x.id()).second) return;
    for (const mx::array& sibling : x.siblings()) seen.insert(sibling.id());
    stack.emplace_back(x, 0);
  };
  for (const mx::array& output : outputs) {
    for (visit(output); !stack.empty();) {
      const mx::array node = stack.back().first;
      if (const size_t next = stack.back().second++; next < node.inputs().size()) {
        visit(node.inputs()[next]);
      } else {
        order.push_back(node);
        stack.pop_back();
      }
    }
  }
  return order;
}

inline std::vector<std::string> primitives_of(const Arrays& outputs) {
  std::vector<std::string> names;
  for (const mx::array& node : nodes_of(outputs)) names.push_back(node.primitive().name());
  return names;
}

class Lowering {
 public:
  Lowering(Tape& tape, const Arrays& placeholders, const Arrays& inputs)
      : tape_(tape), run_(tape, inputs, inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const size_t value = add_value(add_slot({Slot::kInput, i}), inputs[i], 0);
      tape_.values[value].is_whole = true;
      values_[placeholders[i].id()] = value;
    }
  }

  Arrays lower(const Arrays& outputs, const std::vector<bool>& replaced) {
    for (const mx::array& node : varying_nodes(outputs)) add_node(node);
    for (const mx::array& output : outputs) tape_.outputs.push_back(values_.at(output.id()));
    Arrays results;
    for (const size_t value : tape_.outputs) results.push_back(run_.array_of(value));
    find_last_uses();
    update_states_in_place(replaced);
    share_scratch();
    number_results();
    write_programs();
    return results;
  }

 private:
  static constexpr size_t kOutlivesRun = SIZE_MAX;

  static constexpr size_t kMostSourceBytes = 8 << 20;  // which every run compares

  struct Folded {
    mx::array result, input;
    bool is_leaf;
  };

  // A view follows the memory of its weight by itself, and so needs no source.
  void keep_sources(const std::vector<Folded>& folded) {
    std::unordered_map<const void*, mx::array> leaves;
    for (const Folded& x : folded) {
      if (x.is_leaf && x.input.size() > 0) leaves.emplace(x.input.data_shared_ptr().get(), x.input);
    }
    size_t total = 0;
    for (const Folded& x : folded) {
      if (x.result.data_shared_ptr() == x.input.data_shared_ptr()) continue;
      auto leaf = leaves.extract(x.input.data_shared_ptr().get());
      if (leaf.empty()) continue;
      const std::string_view bytes = Source::bytes_of(leaf.mapped());
      if ((total += bytes.size()) > kMostSourceBytes) {
        throw std::invalid_argument("it computes from over 8 MiB of its weights alone");
      }
      tape_.sources.push_back({leaf.mapped(), std::string(bytes)});
    }
  }

  // Those that depend on a placeholder. Whatever else they read becomes a constant.
  Arrays varying_nodes(const Arrays& outputs) {
    std::unordered_set<std::uintptr_t> varying;
    for (const auto& [id, value] : values_) varying.insert(id);
    const auto varies = [&](const mx::array& x) { return varying.contains(x.id()); };
    Arrays nodes, constants = outputs;
    std::vector<Folded> folded;
    for (const mx::array& node : nodes_of(outputs)) {
      if (std::none_of(node.inputs().begin(), node.inputs().end(), varies)) {
        for (const mx::array& x : node.inputs()) {
          folded.push_back({node, x, !is_computed(x) || x.inputs().empty()});
        }
        continue;
      }
      if (node.primitive().stream() != tape_.stream) {
        throw std::invalid_argument("it names a stream of its own");
      }
      for (const mx::array& result : node.outputs()) varying.insert(result.id());
      constants.insert(constants.end(), node.inputs().begin(), node.inputs().end());
      nodes.push_back(node);
    }
    std::erase_if(constants, varies);
    mx::eval(constants);
    keep_sources(folded);
    for (const mx::array& x : constants) {
      if (values_.contains(x.id())) continue;
      values_[x.id()] = add_value(add_slot({Slot::kConstant, tape_.constants.size()}), x, 0);
      tape_.constants.push_back(x);
    }
    return nodes;
  }

  void add_node(const mx::array& node) {
    Step step{Step::kMlx, node.primitive_ptr(), {}, node.inputs().size()};
    for (const mx::array& x : node.inputs()) step.values.push_back(values_.at(x.id()));
    step.kind = kind_of(step);
    Arrays results;
    for (const mx::array& x : node.outputs()) {
      results.emplace_back(x.shape(), x.dtype(), nullptr, Arrays{});
    }
    const std::vector<size_t> values = step.kind == Step::kMlx     ? add_mlx(step, results)
                                       : step.kind == Step::kWrite ? add_write(step)
                                                                   : add_own(step, results);
    const Arrays outputs = node.outputs();
    for (size_t i = 0; i < outputs.size(); ++i) values_[outputs[i].id()] = values[i];
  }

  Step::Kind kind_of(const Step& step) const {
    const mx::Primitive& primitive = *step.primitive;
    if (dynamic_cast<const KernelNode*>(&primitive)) return Step::kKernel;
    if (dynamic_cast<const Write*>(&primitive)) return Step::kWrite;
    const auto is_plain = [&](size_t index) {
      const Value& value = tape_.values[index];
      return value.flags.row_contiguous && value.tensor.dtype != Dtype::kOther &&
             value.data_size > 0;
    };
    if (!std::all_of(step.values.begin(), step.values.end(), is_plain)) return Step::kMlx;
    const std::string_view name = primitive.name();
    return name == "Add" ? Step::kAdd : name == "Multiply" ? Step::kMultiply : Step::kMlx;
  }

  std::vector<size_t> add_own(Step& step, Arrays& results) {
    for (mx::array& result : results) {
      allocate(result);
      const size_t slot = add_slot({Slot::kOwn, run_.memory.results.size(), result.nbytes()});
      run_.memory.results.push_back(result);
      step.values.push_back(add_value(slot, result, 0));
    }
    return run_and_keep(step);
  }

  // Its row lies past the cache's end, or is one that expires. So this run may write it too.
  std::vector<size_t> add_write(Step& step) {
    Value value = tape_.values[step.values[0]];
    const Slot& buffer = tape_.slots[value.slot];
    if (buffer.kind != Slot::kInput) throw std::invalid_argument("it writes to a cache twice");
    tape_.inputs[buffer.index].access = Input::kWritten;
    value.slot = add_slot({Slot::kInPlace, buffer.index});
    tape_.values.push_back(value);
    step.values.push_back(tape_.values.size() - 1);
    return run_and_keep(step);
  }

  std::vector<size_t> add_mlx(Step& step, const Arrays& like) {
    const Arrays results = run_.submit(step, like);
    std::vector<size_t> views;
    for (const mx::array& result : results) {
      if (const auto view = view_of(step, result)) views.push_back(*view);
    }
    if (views.size() == results.size()) return views;
    mx::synchronize(tape_.stream);
    if (!views.empty())
      throw std::invalid_argument("one of MLX's ops gives a view and a new array");
    for (const mx::array& result : results) {
      const size_t slot = add_slot({Slot::kFromMlx, run_.memory.from_mlx.size()});
      run_.memory.from_mlx.push_back(result);
      step.values.push_back(add_value(slot, result, 0));
    }
    return keep(step);
  }

  std::optional<size_t> view_of(const Step& step, const mx::array& result) {
    for (size_t i = 0; i < step.inputs && result.size() > 0; ++i) {
      const mx::array input = run_.array_of(step.values[i]);
      if (input.data_shared_ptr() != result.data_shared_ptr()) continue;
      const Value& source = tape_.values[step.values[i]];
      return add_value(source.slot, result, source.offset + result.offset() - input.offset());
    }
    return std::nullopt;
  }

  std::vector<size_t> run_and_keep(const Step& step) {
    Program program;
    program.add(tape_, step);
    program.point_at(run_.memory);
    program.run();
    return keep(step);
  }

  std::vector<size_t> keep(const Step& step) {
    tape_.steps.push_back(step);
    return {step.values.begin() + step.inputs, step.values.end()};
  }

  size_t add_slot(Slot slot) {
    tape_.slots.push_back(slot);
    return tape_.slots.size() - 1;
  }

  size_t add_value(size_t slot, const mx::array& x, int64_t offset) {
    const Tensor tensor = x.ndim() <= 4 ? tensor_of(x) : Tensor{nullptr, Dtype::kOther};
    const size_t data_size = x.size() == 0 ? 0 : x.data_size();
    tape_.values.push_back(
        {slot, offset, x.shape(), x.strides(), x.dtype(), x.flags(), data_size, false, tensor});
    return tape_.values.size() - 1;
  }

  size_t slot_of(size_t value) const { return tape_.values[value].slot; }

  void find_last_uses() {
    last_use_.resize(tape_.slots.size());
    for (size_t i = 0; i < tape_.steps.size(); ++i) {
      for (const size_t value : tape_.steps[i].values) last_use_[slot_of(value)] = i;
    }
    for (const size_t value : tape_.outputs) last_use_[slot_of(value)] = kOutlivesRun;
  }

  // A kernel may overwrite a state that nothing reads after it.
  void update_states_in_place(const std::vector<bool>& replaced) {
    for (size_t i = 0; i < tape_.steps.size(); ++i) {
      const Step& step = tape_.steps[i];
      if (step.kind != Step::kKernel) continue;
      const std::vector<int>& donors = static_cast<KernelNode&>(*step.primitive).binding->donors;
      for (size_t j = 0; j < donors.size(); ++j) {
        if (donors[j] < 0) continue;
        const Value& old = tape_.values[step.values[donors[j]]];
        Value& next = tape_.values[step.values[step.inputs + j]];
        const Slot& slot = tape_.slots[old.slot];
        const auto reads_it = [&](size_t value) { return slot_of(value) == old.slot; };
        if (old.is_whole && slot.kind == Slot::kInput && replaced[slot.index] &&
            last_use_[old.slot] == i && old.shape == next.shape && old.dtype == next.dtype &&
            std::count_if(step.values.begin(), step.values.end(), reads_it) == 1) {
          tape_.slots[next.slot] = {Slot::kInPlace, slot.index};
          tape_.inputs[slot.index].access = Input::kReplaced;
          next.is_whole = true;
        }
      }
    }
  }

  // Results that die within the run lie in one arena, and each takes the place of a dead one.
  void share_scratch() {
    std::map<size_t, std::vector<size_t>> free_offsets;  // by size
    for (size_t i = 0; i < tape_.steps.size(); ++i) {
      const Step& step = tape_.steps[i];
      for (size_t j = step.inputs; j < step.values.size(); ++j) {
        Slot& slot = tape_.slots[slot_of(step.values[j])];
        if (slot.kind != Slot::kOwn || last_use_[slot_of(step.values[j])] == kOutlivesRun) continue;
        slot = {Slot::kScratch, 0, (slot.bytes / 64 + 2) * 64};  // threads share no cache line
        std::vector<size_t>& offsets = free_offsets[slot.bytes];
        if (offsets.empty()) {
          offsets.push_back(std::exchange(tape_.arena_bytes, tape_.arena_bytes + slot.bytes));
        }
        slot.index = offsets.back();
        offsets.pop_back();
      }
      for (const size_t value : step.values) {
        const Slot& slot = tape_.slots[slot_of(value)];
        if (slot.kind != Slot::kScratch || last_use_[slot_of(value)] != i) continue;
        free_offsets[slot.bytes].push_back(slot.index);
        last_use_[slot_of(value)] = kOutlivesRun;  // so that it is freed once
      }
    }
  }

  void number_results() {
    for (Slot& slot : tape_.slots) {
      if (slot.kind != Slot::kOwn) continue;
      slot.index = tape_.result_bytes.size();
      tape_.result_bytes.push_back(slot.bytes);
    }
  }

  void write_programs() {
    tape_.programs.emplace_back();
    for (size_t i = 0; i < tape_.steps.size(); ++i) {
      if (tape_.steps[i].kind == Step::kMlx) {
        tape_.mlx_steps.push_back(i);
        tape_.programs.emplace_back();
      } else {
        tape_.programs.back().add(tape_, tape_.steps[i]);
      }
    }
  }

  Tape& tape_;
  Run run_;
  std::unordered_map<std::uintptr_t, size_t> values_;  // by the id of an array of the graph
  std::vector<size_t> last_use_;                       // the step, for each slot
};

}  // namespace mk
