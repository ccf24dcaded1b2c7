// Consecutive steps of a tape as calls of kernels, whose arguments are filled in beforehand.
//
// A token streams all weights through the caches, so whatever else it reads comes from memory too.
// A program is therefore a few arrays that are read in order, and fetched one call ahead.
#pragma once

#include <functional>

#include "tape/small_kernels.h"
#include "tape/steps.h"

namespace mk {

class Program {
 public:
  void add(const Steps& graph, const Step& step) {
    const size_t start = words_.size();
    if (step.kind == Step::kKernel) {
      const auto& node = static_cast<const KernelNode&>(*step.primitive);
      words_.insert(words_.end(), node.words.begin(), node.words.end());
      for (size_t i = 0; i < step.values.size(); ++i) {
        add_tensor(graph, step.values[i], start + node.binding->offsets[i] / sizeof(int64_t));
      }
      return finish_call(node.binding->entry, start);
    }
    const Value& second = graph.values[step.values[1]];
    Entry entry = run_cache_write;
    if (step.kind == Step::kWrite) {
      const mx::Shape& rows = second.shape;
      append(CacheWrite{{}, {}, {}, 0, 0, rows[0], rows[1], rows[2], rows[3], second.dtype.size()});
      writes_.push_back({start, graph.slots[graph.values[step.values[0]].slot]});
    } else {
      append(Elementwise{{}, {}, {}, int64_t(second.data_size)});
      entry = step.kind == Step::kAdd ? run_elementwise<std::plus<float>>
                                      : run_elementwise<std::multiplies<float>>;
    }
    for (size_t i = 0; i < 3; ++i) {
      add_tensor(graph, step.values[i], start + i * sizeof(Tensor) / sizeof(int64_t));
    }
    finish_call(entry, start);
  }

  bool is_empty() const { return calls_.empty(); }

  // Fills in what differs from run to run. An allocator mostly gives the same arena again.
  void point_at(const Memory& memory) {
    if (char* arena = memory.arena_address(); std::exchange(arena_, arena) != arena) {
      for (const Use& use : scratch_uses_) {
        at<Tensor>(use.word).data = arena + use.slot.index + use.offset;
      }
    }
    for (const Use& use : other_uses_) {
      const mx::array& array = memory.of(use.slot);
      if (use.is_whole) {
        at<Tensor>(use.word) = tensor_of(array);
      } else {
        at<Tensor>(use.word).data = const_cast<char*>(array.data<char>()) + use.offset;
      }
    }
    for (const Use& use : writes_) {
      const mx::Shape& room = memory.of(use.slot).shape();
      at<CacheWrite>(use.word).pages = room[0], at<CacheWrite>(use.word).slots = room[2];
    }
  }

  void run() const {
    for (size_t i = 0; i < calls_.size(); ++i) {
      if (i + 1 < calls_.size()) prefetch(calls_[i + 1]);
      if (!calls_[i].entry(&words_[calls_[i].first_word], nullptr)) throw std::bad_alloc();
    }
  }

 private:
  static constexpr size_t kLine = 64;
  // So much is fetched of a small constant, such as a norm's weight, and of a large one.
  static constexpr size_t kSmallBytes = 4096, kFirstBytes = 256;

  struct Call {
    Entry entry;
    uint32_t first_word, end_word, first_constant, end_constant;
  };

  // A tensor among the arguments that does not lie in a constant.
  struct Use {
    size_t word;
    Slot slot;
    int64_t offset;
    bool is_whole;
  };

  template <typename Arguments>
  Arguments& at(size_t word) {
    return *reinterpret_cast<Arguments*>(&words_[word]);
  }

  template <typename Arguments>
  void append(const Arguments& arguments) {
    const auto* words = reinterpret_cast<const int64_t*>(&arguments);
    words_.insert(words_.end(), words, words + sizeof arguments / sizeof(int64_t));
  }

  void add_tensor(const Steps& graph, size_t index, size_t word) {
    const Value& value = graph.values[index];
    const Slot& slot = graph.slots[value.slot];
    Tensor& tensor = at<Tensor>(word) = value.tensor;
    tensor.data = nullptr;
    if (value.data_size == 0 && !value.is_whole) return;
    if (slot.kind != Slot::kConstant) {
      auto& uses = slot.kind == Slot::kScratch ? scratch_uses_ : other_uses_;
      return uses.push_back({word, slot, value.offset, value.is_whole});
    }
    tensor.data = const_cast<char*>(graph.constants[slot.index].data<char>()) + value.offset;
    const size_t bytes = value.data_size * value.dtype.size();
    constants_.emplace_back(tensor.data, bytes <= kSmallBytes ? bytes : kFirstBytes);
  }

  void finish_call(Entry entry, size_t first_word) {
    const uint32_t first_constant = calls_.empty() ? 0 : calls_.back().end_constant;
    calls_.push_back({entry, uint32_t(first_word), uint32_t(words_.size()), first_constant,
                      uint32_t(constants_.size())});
  }

  MK_INLINE static void prefetch(const void* start, size_t bytes) {
    for (size_t i = 0; i < bytes + kLine - 1; i += kLine) {
      __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
    }
  }

  MK_INLINE void prefetch(const Call& call) const {
    prefetch(&call, 2 * kLine);
    prefetch(constants_.data() + call.end_constant, kLine);
    prefetch(&words_[call.first_word], (call.end_word - call.first_word) * sizeof(int64_t));
    for (size_t i = call.first_constant; i < call.end_constant; ++i) {
      prefetch(constants_[i].data(), constants_[i].size());
    }
  }

  std::vector<Call> calls_;
  Words words_;                              // the arguments of one call after another
  std::vector<std::string_view> constants_;  // what is prefetched of them
  std::vector<Use> scratch_uses_, other_uses_, writes_;
  char* arena_ = nullptr;  // at which the scratch tensors point
};

}  // namespace mk
