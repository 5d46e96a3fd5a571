// Where the non-finite values in long-lived tensors came from.
//
// A dataset or an embedding table is prepared long before the step that trips over it. So results that autograd does
// not follow are checked during the first step in which their line runs, and what is spoiled is remembered by storage.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "tape.h"

namespace whynan {

struct Note {
  enum Kind { kSet, kDeliberate, kUnwritten };

  const Site* site;
  Kind kind = kSet;
  std::shared_ptr<const Tape> birth{};  // the one call that computed the values, with its arguments
};

inline bool is_non_finite_number(const c10::IValue& value) {
  return value.isDouble() && !std::isfinite(value.toDouble());
}

class Origins {
 public:
  std::optional<Note> note_on(const c10::StorageImpl* storage) {
    if (!has_notes_) return std::nullopt;
    std::lock_guard lock(mutex_);
    const auto found = notes_.find(storage);
    return found == notes_.end() ? std::nullopt : std::optional(found->second.note);
  }

  // `is_recorded` says that a replay can find a birth in this call, as it cannot in a data loader's thread.
  bool is_worth_checking(const Op& op, Values arguments, const Site& site, int64_t step, bool is_recorded) {
    if (op.allocates || (op.partial && !is_recorded)) return true;
    if (site.first_step == step && checks_left_-- > 0) return true;
    return std::any_of(arguments.begin(), arguments.end(), is_non_finite_number) ||
           (has_notes_ && any_tensor(arguments, [&](const auto& tensor) { return note_on(storage_of(tensor)); }));
  }

  void step_ended() { checks_left_ = kChecksAStep; }

  // Look at a tensor that a call returned or wrote to. `before` is a copy from before the write.
  void check(const Call& call, Values arguments, const at::Tensor& result, const at::Tensor& before, int64_t step) {
    if (!is_readable(result) || (call.op->allocates && (!result.is_cpu() || result.nbytes() > kMaxCopyBytes))) return;
    if (!is_finite(result)) {
      remember(result, explain(call, arguments, result, before, step));
    } else if (has_notes_ && result.nbytes() == result.storage().nbytes()) {
      std::lock_guard lock(mutex_);
      notes_.erase(storage_of(result));
    }
  }

  static constexpr size_t kMaxCopyBytes = 64 << 20;

 private:
  static constexpr int64_t kChecksAStep = 200'000;
  static constexpr size_t kMaxBirths = 16;

  struct Entry {
    WeakStorage pin;
    Note note;
  };

  Note explain(const Call& call, Values arguments, const at::Tensor& result, const at::Tensor& before, int64_t step) {
    // The program can fill an `empty` tensor through a pointer, so only a NaN that is there at the start is leftover.
    if (call.op->allocates) return {call.site, Note::kUnwritten};
    const bool in_place = !call.op->written.empty();
    bool from_infinity = std::any_of(arguments.begin(), arguments.end(), is_non_finite_number);
    bool given = call.op->creates || (in_place && !before.defined());
    given |= std::any_of(arguments.begin(), arguments.end(),
                         [](auto& a) { return a.isDouble() && std::isnan(a.toDouble()); });
    std::optional<Note> accident;
    for_each_tensor(call.op->creates ? Values() : arguments, [&](const at::Tensor& tensor) {
      if (accident || is_finite(tensor.is_same(result) ? before : tensor)) return;
      const auto note = note_on(storage_of(tensor)).value_or(Note{call.site});
      from_infinity = true;
      if (note.kind != Note::kDeliberate) accident = note;
    });
    if (accident) {
      const bool sets_weights = in_place && !accident->birth && accident->kind == Note::kSet && result.requires_grad();
      return sets_weights ? Note{call.site} : *accident;
    }
    if (from_infinity && !result.isnan().any().item<bool>()) return {call.site, Note::kDeliberate};
    return {call.site, Note::kSet, given ? nullptr : birth_of(call, arguments, result, before, step)};
  }

  std::shared_ptr<const Tape> birth_of(Call call, Values arguments, const at::Tensor& result, const at::Tensor& before,
                                       int64_t step) {
    std::lock_guard lock(mutex_);
    if (const auto found = births_.find(call.site); found != births_.end()) return found->second;
    if (births_.size() >= kMaxBirths ||
        any_tensor(arguments, [](const auto& t) { return t.nbytes() > kMaxCopyBytes; })) {
      return nullptr;
    }
    auto tape = std::make_shared<Tape>(step);
    call.arguments.clear();
    for (const auto& argument : arguments) {
      const bool is_overwritten = argument.isTensor() && argument.toTensor().is_same(result);
      call.arguments.push_back(tape->pack(is_overwritten ? c10::IValue(before) : argument));
    }
    call.results = {tape->add_result(before.defined() ? before : result)};
    call.grad_enabled = false;
    tape->calls.push_back(std::move(call));
    return births_[tape->calls[0].site] = tape;
  }

  void remember(const at::Tensor& tensor, Note note) {
    std::lock_guard lock(mutex_);
    notes_.insert_or_assign(storage_of(tensor), Entry{tensor.storage().getWeakStorageImpl(), std::move(note)});
    has_notes_ = true;
    if (notes_.size() >= purge_at_) {
      std::erase_if(notes_, [](const auto& entry) { return entry.second.pin.expired(); });
      purge_at_ = std::max<size_t>(256, 2 * notes_.size());
    }
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> notes_;
  std::unordered_map<const Site*, std::shared_ptr<const Tape>> births_;
  std::atomic<bool> has_notes_ = false;
  std::atomic<int64_t> checks_left_ = kChecksAStep;
  size_t purge_at_ = 256;
};

}  // namespace whynan
