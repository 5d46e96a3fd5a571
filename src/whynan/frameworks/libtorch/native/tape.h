// The calls of one step. It holds the tensors that came from outside, and none that the step computed.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ops.h"
#include "sites.h"
#include "tensors.h"

namespace whynan {

using Id = int64_t;  // a tensor's number on its tape
constexpr Id kNoTensor = -1;

// A weak pointer keeps an address from being given to another object, and holds none of the tensor's memory.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// A tensor's place in memory at one moment. The program can move the tensor itself, as `set_data` does.
struct Window {
  explicit Window(const at::Tensor& tensor)
      : storage(tensor.storage()),
        dtype(tensor.scalar_type()),
        sizes(tensor.sizes()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()) {}

  c10::Storage storage;
  at::ScalarType dtype;
  c10::DimVector sizes, strides;
  int64_t offset;
};

struct Outside {
  at::Tensor tensor;
  Window window;
  bool requires_grad;
  Id carried;  // its number on the previous tape, if that computed it
};

struct Argument {
  Argument(c10::IValue value) : value(std::move(value)) {}
  Argument(std::vector<Argument> items) : items(std::move(items)), is_list(true) {}
  static Argument tensor(Id id) {
    Argument argument{c10::IValue()};
    argument.id = id;
    return argument;
  }

  c10::IValue value;
  std::vector<Argument> items;
  Id id = kNoTensor;
  bool is_list = false;
};

struct Call {
  const Op* op = nullptr;
  const Site* site = nullptr;
  std::vector<Argument> arguments{};
  c10::SmallVector<Id, 2> results{};
  bool grad_enabled = false;
  std::optional<at::ScalarType> autocast{};
  std::optional<Window> random_state{};
  const char* optimizer = nullptr;  // the library optimizer that it is part of
};

// An outside tensor that the step wrote to. `before` is undefined where a copy would have cost too much.
struct Undo {
  at::Tensor target, before;
  bool is_statistic;
};

// Has the ops in the backward pass of a program's own `torch::autograd::Function` recorded. It is in hooks.cpp.
void watch_custom_backward(torch::autograd::Node& node);

class Tape {
 public:
  struct Memory {
    WeakStorage pin;
    Id maker = kNoTensor;    // the first result that used it
    bool is_buffer = false;  // created in this step, for the program to fill
    bool is_weight = false;
    bool is_written = false;
    bool is_saved = false;
  };

  explicit Tape(int64_t step) : step(step) {}

  // The tensor's number. One that no recorded call returned becomes an outside tensor.
  Id id_of(const at::Tensor& tensor) {
    const auto* known = find(tensor);
    if (known && !known->node && is_from_custom_function(tensor)) return add_custom_function(tensor, known->id);
    if (known && !(is_new_leaf(*known, tensor) || has_moved(*known, tensor))) return known->id;
    if (!is_plain(tensor)) return remember(tensor);  // calls that take it are left out of the replay
    const Id maker = memory_of(tensor).maker;
    return maker == kNoTensor || is_trainable(tensor) ? add_outside(tensor) : add_alias(tensor, maker);
  }

  Argument pack(const c10::IValue& value) {
    if (value.isTensor()) return value.toTensor().defined() ? Argument::tensor(id_of(value.toTensor())) : c10::IValue();
    if (!value.isList() || value.isIntList()) return value;
    return pack(Values(value.toListRef()));
  }

  std::vector<Argument> pack(Values values) {
    std::vector<Argument> packed;
    packed.reserve(values.size());
    for (const auto& value : values) packed.push_back(pack(value));
    return packed;
  }

  Id add_result(const at::Tensor& tensor) {
    if (auto found = known_.find(tensor.unsafeGetTensorImpl());
        found != known_.end() && !has_moved(found->second, tensor)) {
      found->second.update(tensor);
      return found->second.id;
    }
    const Id id = remember(tensor);
    if (is_plain(tensor) && !find_memory(tensor)) memory_of(tensor).maker = id;
    return id;
  }

  void forget(const at::Tensor& tensor) { known_.erase(tensor.unsafeGetTensorImpl()); }

  bool has_computed(const at::Tensor& tensor) const {
    const auto* known = find(tensor);
    return known && !outside.count(known->id);
  }

  // Whether this is a weight that the program has pointed at other memory.
  bool was_replaced(const at::Tensor& tensor) const {
    const auto* known = find(tensor);
    return known && known->requires_grad && has_moved(*known, tensor) && is_trainable(tensor);
  }

  Memory& memory_of(const at::Tensor& tensor) {
    const auto found = memory_.find(storage_of(tensor));
    if (found != memory_.end()) return found->second;
    return memory_.emplace(storage_of(tensor), Memory{tensor.storage().getWeakStorageImpl()}).first->second;
  }

  const Memory* find_memory(const at::Tensor& tensor) const {
    const auto found = memory_.find(storage_of(tensor));
    return found == memory_.end() ? nullptr : &found->second;
  }

  void save_before_write(const at::Tensor& target, bool is_statistic, size_t budget) {
    constexpr size_t kAlwaysAffordable = 1 << 16;
    if (!is_plain(target) || is_borrowed(target)) return;
    auto& memory = memory_of(target);
    memory.is_written = true;
    if (memory.maker != kNoTensor || memory.is_saved) return;
    memory.is_saved = target.nbytes() == target.storage().nbytes();
    const bool affordable = target.nbytes() <= kAlwaysAffordable || undo_bytes_ + target.nbytes() <= budget;
    undo_bytes_ += affordable ? target.nbytes() : 0;
    undo.push_back({target.tensor_data(), affordable ? copy_of(target) : at::Tensor(), is_statistic});
  }

  // About how much memory would be free without this tape.
  size_t retained_bytes() const {
    size_t bytes = undo_bytes_;
    for (const auto& [id, given] : outside) bytes += given.tensor.use_count() == 1 ? given.tensor.nbytes() : 0;
    return bytes;
  }

  const int64_t step;
  std::unique_ptr<Tape> previous;  // kept for a step, as its results may live on
  std::vector<Call> calls;
  std::map<Id, Outside> outside;
  Tensors leaves;  // the outside tensors that gather a gradient
  std::vector<Undo> undo;
  int backwards = 0;
  bool has_graph = false;
  bool is_truncated = false;  // it begins in the middle of a step

 private:
  struct Known {
    WeakTensor pin;
    const c10::StorageImpl* storage;
    Id id;
    bool requires_grad = false;
    const torch::autograd::Node* node = nullptr;  // only ever compared, as it may be gone
    int64_t output = 0;

    void update(const at::Tensor& tensor) {
      requires_grad = tensor.requires_grad();
      node = torch::autograd::impl::grad_fn_unsafe(tensor);
      output = node ? tensor.output_nr() : 0;
    }
  };

  const Known* find(const at::Tensor& tensor) const {
    const auto found = known_.find(tensor.unsafeGetTensorImpl());
    return found == known_.end() ? nullptr : &found->second;
  }

  static bool is_new_leaf(const Known& known, const at::Tensor& tensor) {
    return !known.requires_grad && is_trainable(tensor);
  }

  static bool has_moved(const Known& known, const at::Tensor& tensor) { return known.storage != storage_of(tensor); }

  Id remember(const at::Tensor& tensor) {
    Known known{WeakTensor(tensor.getIntrusivePtr()), storage_of(tensor), next_id_};
    known.update(tensor);
    known_.insert_or_assign(tensor.unsafeGetTensorImpl(), std::move(known));
    return next_id_++;
  }

  Id add_outside(const at::Tensor& tensor) {
    const Id id = remember(tensor);
    const auto kept = is_borrowed(tensor) && !tensor.requires_grad() ? copy_of(tensor) : tensor;
    const bool is_carried = previous && tensor.requires_grad() && previous->has_computed(tensor);
    outside.emplace(
        id, Outside{kept, Window(kept), tensor.requires_grad(), is_carried ? previous->find(tensor)->id : kNoTensor});
    if (is_trainable(tensor)) {
      leaves.push_back(tensor);
      auto& memory = memory_of(tensor);
      memory.is_weight = true;
      memory.maker = kNoTensor;
    }
    return id;
  }

  // `Tensor::data()` makes a second tensor on the same memory, and no op is seen.
  Id add_alias(const at::Tensor& tensor, Id maker) {
    const Id id = remember(tensor);
    calls.push_back({.op = &kAlias,
                     .arguments = {Argument::tensor(maker), c10::IValue(tensor.sizes()), c10::IValue(tensor.strides()),
                                   c10::IValue(tensor.storage_offset())},
                     .results = {id}});
    return id;
  }

  // Its `forward` was recorded as ops with no gradient, and then the result was given a node. One result is handled.
  static bool is_from_custom_function(const at::Tensor& tensor) {
    const auto* node = torch::autograd::impl::grad_fn_unsafe(tensor);
    return node && node->num_inputs() == 1 && node->name().find("CppNode") != std::string::npos;
  }

  Id add_custom_function(const at::Tensor& result, Id without_graph) {
    auto& node = *torch::autograd::impl::grad_fn_unsafe(result);
    std::vector<Argument> inputs;
    for (const auto& edge : node.next_edges()) inputs.push_back(Argument::tensor(id_at(edge)));
    const Id id = remember(result);
    calls.push_back({.op = &kCustomFunction,
                     .site = calls.empty() ? nullptr : calls.back().site,
                     .arguments = {c10::IValue(reinterpret_cast<int64_t>(&node)), Argument::tensor(without_graph),
                                   std::move(inputs)},
                     .results = {id},
                     .grad_enabled = true});
    watch_custom_backward(node);
    return id;
  }

  // The tensor whose gradient goes along this edge.
  Id id_at(const torch::autograd::Edge& edge) const {
    if (!edge.is_valid()) return kNoTensor;
    for (const auto& leaf : leaves) {
      const auto* known = find(leaf);
      if (known && torch::autograd::impl::try_get_grad_accumulator(leaf) == edge.function) return known->id;
    }
    Id latest = kNoTensor;  // an earlier node may have had the same address
    for (const auto& [address, known] : known_) {
      if (known.node == edge.function.get() && known.output == edge.input_nr) latest = std::max(latest, known.id);
    }
    return latest;
  }

  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::unordered_map<const c10::StorageImpl*, Memory> memory_;
  Id next_id_ = 0;
  size_t undo_bytes_ = 0;
};

}  // namespace whynan
