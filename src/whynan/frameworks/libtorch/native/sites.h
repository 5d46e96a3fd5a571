// Where a call comes from, as a stack of return addresses. Python turns them into lines after a trip.
#pragma once

#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace whynan {

// One for each distinct stack, for the life of the process.
struct Site {
  std::vector<uintptr_t> addresses;  // the innermost first
  int64_t first_step = 0;
};

// Unwinding costs as much as a small op. So each stack is unwound once, and is known again by finding the same return
// addresses in the same stack slots. It belongs to one thread.
class Sites {
 public:
  [[gnu::noinline]] Site* here(int64_t step) {
    if (remembered_ >= kMaxRemembered) {
      by_depth_.clear();
      remembered_ = 0;
    }
    auto& candidates = by_depth_[__builtin_frame_address(0)];
    for (const auto& candidate : candidates) {
      if (candidate.is_current()) return candidate.site;
    }
    Stack stack;
    _Unwind_Backtrace(add_frame, &stack);
    stack.frames.erase(stack.frames.begin());  // this function's call of the unwinder
    stack.site = intern(stack, step);
    if (stack.is_current()) {  // it is not where return addresses are kept elsewhere, as on ARM
      candidates.push_back(stack);
      ++remembered_;
    }
    return stack.site;
  }

 private:
  static constexpr size_t kMaxFrames = 48;
  static constexpr size_t kMaxRemembered = 4096;
  static constexpr size_t kMaxSites = 100'000;

  struct Frame {
    const uintptr_t* slot;
    uintptr_t address;
  };

  struct Stack {
    std::vector<Frame> frames;
    Site* site = nullptr;

    [[gnu::no_sanitize_address]] bool is_current() const {
      for (const auto& frame : frames) {
        if (*frame.slot != frame.address) return false;
      }
      return true;
    }
  };

  static _Unwind_Reason_Code add_frame(_Unwind_Context* context, void* stack) {
    auto& frames = static_cast<Stack*>(stack)->frames;
    const uintptr_t address = _Unwind_GetIP(context);
    if (address) frames.push_back({reinterpret_cast<const uintptr_t*>(_Unwind_GetCFA(context)) - 1, address});
    return address && frames.size() < kMaxFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
  }

  static Site* intern(const Stack& stack, int64_t step) {
    static auto& mutex = *new std::mutex;
    static auto& all = *new std::map<std::vector<uintptr_t>, Site>;
    std::vector<uintptr_t> addresses;
    for (const auto& frame : stack.frames) addresses.push_back(frame.address);
    std::lock_guard lock(mutex);
    if (all.size() >= kMaxSites && !all.count(addresses)) addresses.clear();
    const auto [entry, is_new] = all.try_emplace(addresses);
    if (is_new) {
      entry->second.addresses = addresses;
      entry->second.first_step = step;
    }
    return &entry->second;
  }

  std::unordered_map<const void*, std::vector<Stack>> by_depth_;
  size_t remembered_ = 0;
};

}  // namespace whynan
