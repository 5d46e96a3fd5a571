// The hot path: puts each of one thread's outermost ops on the tape.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <exception>
#include <unordered_set>

#include "checks.h"

namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device);  // its header would double the time to compile
}

namespace whynan {

class Recorder {
 public:
  explicit Recorder(Run& run) : checks(run), run_(run) {}

  Site* here() { return sites_.here(run_.steps); }

  void begin(const Op& op, Values arguments) {
    arguments_.assign(arguments.end() - op.arguments, arguments.end());  // TorchScript passes its whole stack
    site_ = here();
    call_ = {.op = &op, .site = site_, .grad_enabled = c10::GradMode::is_enabled(), .optimizer = optimizer};
    exceptions_ = std::uncaught_exceptions();
    const bool computes = !op.creates && !op.views && !op.reshapes && !op.reads_out && !op.tests;
    const bool uses_weights = computes && any_tensor(given(), [](auto& tensor) { return tensor.requires_grad(); });
    if (uses_weights) checks.weights_are_used();
    if (in_setup_ && uses_weights && op.written.empty()) leave_setup();
    if (!in_setup_ && !optimizer) follow_hand_update(uses_weights);

    is_checked_ = !optimizer && !op.reads_out && !op.reshapes && !(uses_weights && call_.grad_enabled) &&
                  run_.origins.is_worth_checking(op, given(), *site_, run_.steps, !in_setup_);
    if (is_checked_ && !op.written.empty() && arguments_[op.written[0]].isTensor()) {
      const auto& target = arguments_[op.written[0]].toTensor();
      if (is_readable(target) && target.nbytes() <= Origins::kMaxCopyBytes) overwritten_ = copy_of(target);
    }
    is_recorded_ = !in_setup_ && !op.creates && !op.reads_out && !op.tests;
    if (!is_recorded_) return;
    if (op.random) save_random_state();
    save_autocast();
    if (op.reshapes && is_data(arguments_[0])) {
      tape().forget(arguments_[0].toTensor());
      is_recorded_ = false;
    } else if (!op.views && !op.gathers) {
      call_.arguments = tape().pack(given());  // now, as a write can change what an argument is
      save_what_is_written();
    }
  }

  void end(Values results) {
    const Op& op = *call_.op;
    if (std::uncaught_exceptions() > exceptions_) {
      rejected();
    } else if (results.size() >= op.results) {
      results = results.subspan(results.size() - op.results);
      if (is_checked_) check_origins(results);
      if (is_recorded_ && !is_batch(results)) record(results);
      if (!in_setup_) follow_up(op, results);
    }
    arguments_.clear();
    overwritten_.reset();
    call_ = {};
  }

  // The op that is running has thrown an exception.
  void rejected() {
    if (!in_setup_) checks.rejected(given());
  }

  // Put `backward` on the tape, with the weights whose gradient it starts afresh.
  void before_backward(const Tensors& roots, const Tensors& seeds, const Tensors& inputs, bool create_graph) {
    Tensors cleared;
    for (const auto& leaf : tape().leaves) {
      if (!leaf.grad().defined()) cleared.push_back(leaf);
    }
    add_call(kBackward, {roots, seeds, inputs, cleared, create_graph}, {});
    start_backward(roots);
  }

  void after_backward() {
    for (const auto& leaf : Tensors(tape().leaves)) {
      if (leaf.grad().defined()) add_call(kGradientOf, {leaf}, {leaf.grad()});
    }
  }

  void after_grad(const Tensors& roots, const Tensors& seeds, const Tensors& inputs, bool create_graph,
                  const Tensors& gradients) {
    add_call(kGrad, {roots, seeds, inputs, create_graph}, gradients);
    if (create_graph) return;  // a part of the loss, such as a gradient penalty
    start_backward(roots);
    checks.set_gradients(gradients);
  }

  // A step of the program that is no op.
  void add_call(const Op& op, std::vector<c10::IValue> arguments, const Tensors& results) {
    Call call{.op = &op, .site = &op == &kGradientOf ? nullptr : here(), .grad_enabled = true};
    call.arguments = tape().pack(Values(arguments));
    for (const auto& result : results) {
      if (result.defined()) call.results.push_back(tape().add_result(result));
    }
    tape().calls.push_back(std::move(call));
  }

  // The program's own writes to its weights are over. If a library optimizer follows, they were not the update.
  void end_hand_update(bool is_real) {
    if (auto update = std::exchange(hand_update_, std::nullopt); update && is_real) checks.after(*update);
  }

  Checks checks;
  const char* optimizer = nullptr;     // the library optimizer whose ops are being recorded
  bool added_next_to_nothing = false;  // it has used an epsilon that guards against nothing
  bool has_optimizer = false;

 private:
  static constexpr size_t kUndoBytes = 8 << 20;
  static constexpr size_t kOptimizerUndoBytes = 512 << 20;
  static constexpr size_t kSmallStorageBytes = 256 << 10;
  static constexpr size_t kSizeCheckCalls = 1024;
  static constexpr size_t kMaxCalls = 100'000;
  static constexpr size_t kMaxRetainedBytes = 512 << 20;

  Tape& tape() { return checks.tape(); }
  Values given() const { return arguments_; }

  void leave_setup() {
    in_setup_ = false;
    run_.start_of_work();
  }

  // Whether it is data from before this step, so that what is picked out of it can stand as an input.
  bool is_data(const c10::IValue& source) {
    return !any_tensor({&source, 1}, [&](const at::Tensor& tensor) {
      const auto* memory = tape().find_memory(tensor);
      return tensor.requires_grad() || !is_plain(tensor) ||
             (memory && (memory->maker != kNoTensor || memory->is_buffer || memory->is_weight || memory->is_written));
    });
  }

  // A batch is not recorded with the dataset that it comes from, which would then have to be saved too.
  bool is_batch(Values results) {
    const Op& op = *call_.op;
    if (!(op.views || op.gathers) || op.reshapes || !is_data(arguments_[0])) return false;
    if (op.gathers) return true;
    const auto& source = arguments_[0].toTensor();
    // A small one may be a buffer, which activations are about to be written into through this view.
    const bool is_dataset = source.storage().nbytes() > kSmallStorageBytes || is_borrowed(source);
    return is_dataset && !any_tensor(results, [&](const auto& result) { return !result.is_alias_of(source); });
  }

  void record(Values results) {
    if (call_.op->views || call_.op->gathers) {
      if (call_.arguments.empty()) call_.arguments = tape().pack(given());
    }
    for_each_tensor(results, [&](const at::Tensor& result) {
      call_.results.push_back(tape().add_result(result));
      tape().has_graph |= call_.grad_enabled && result.requires_grad() && !call_.op->views;
    });
    if (optimizer && call_.op->name == "aten::add_.Scalar")
      added_next_to_nothing |= arguments_[1].toScalar().toDouble() < 1e-38;
    if (!call_.results.empty() || !call_.op->written.empty()) tape().calls.push_back(std::move(call_));
  }

  void start_backward(const Tensors& roots) {
    ++tape().backwards;
    for (const auto& root : roots) checks.add_loss(root);
  }

  void check_origins(Values results) {
    for_each_tensor(results, [&](const at::Tensor& result) {
      const bool is_view = call_.op->views && result.is_alias_of(arguments_[0].toTensor());
      if (!is_view) run_.origins.check(call_, given(), result, overwritten_, run_.steps);
    });
  }

  void follow_up(const Op& op, Values results) {
    if (op.creates) {
      for_each_tensor(results, [&](const at::Tensor& result) {
        if (is_plain(result)) tape().memory_of(result).is_buffer = true;
      });
    } else if (op.reads_out && is_non_finite_number(results[0])) {
      checks.looked_at(arguments_[0].toTensor(), *site_, /*is_read_out=*/true);
    } else if (op.tests && !is_finite(arguments_[0].toTensor())) {
      checks.looked_at(arguments_[0].toTensor(), *site_, /*is_read_out=*/false);
    } else if (op.is_loss && !tape().has_graph && results[0].isTensor()) {
      const auto& loss = results[0].toTensor();
      if (loss.numel() == 1 && !is_finite(loss)) checks.in_evaluation("evaluation", tape().id_of(loss), *site_);
    }
    if (!optimizer && !hand_update_) limit_size(op.reads_out && !is_non_finite_number(results[0]));
  }

  // With no update to end it, a tape is cut where an evaluation reads out a sound result, or else when it is full.
  void limit_size(bool has_sound_result) {
    const size_t calls = tape().calls.size();
    if (has_sound_result && !tape().has_graph && !tape().backwards && calls >= kSizeCheckCalls)
      return checks.cut(/*keep=*/false);
    if (++ops_since_size_check_ < std::max(kSizeCheckCalls / 4, calls / 8)) return;
    ops_since_size_check_ = 0;
    if (calls > kMaxCalls || tape().retained_bytes() > kMaxRetainedBytes) {
      checks.cut(/*keep=*/false);
      tape().is_truncated = true;
    }
  }

  void save_what_is_written() {
    constexpr size_t kRunningMean = 3, kTraining = 5;
    const auto save = [&](Values targets, bool is_statistic) {
      for_each_tensor(targets, [&](const at::Tensor& target) {
        tape().save_before_write(target, is_statistic, optimizer ? kOptimizerUndoBytes : kUndoBytes);
      });
    };
    for (const size_t position : call_.op->written) save(given().subspan(position, 1), false);
    if (call_.op->normalizes && arguments_[kTraining].toBool()) save(given().subspan(kRunningMean, 2), true);
  }

  void save_random_state() {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    for (const auto& argument : arguments_) {
      if (argument.isGenerator() && argument.toGenerator().device().is_cpu()) generator = argument.toGenerator();
    }
    std::lock_guard lock(generator.mutex());
    call_.random_state.emplace(generator.get_state());
  }

  void save_autocast() {
    if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU)) {
      call_.autocast = at::autocast::get_autocast_dtype(at::kCPU);
    } else if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA)) {
      call_.autocast = at::autocast::get_autocast_dtype(at::kCUDA);
    }
  }

  // An update by hand begins with the first write to a weight after a backward pass. It ends once every weight has
  // been written, or else when the next forward pass begins.
  void follow_hand_update(bool uses_weights) {
    if (!tape().backwards || has_optimizer) return;
    bool writes_weight = false;
    for (const size_t position : call_.op->written) {
      for_each_tensor(given().subspan(position, 1), [&](const at::Tensor& target) {
        const auto* memory = tape().find_memory(target);
        if (!memory || !memory->is_weight) return;
        if (!hand_update_) begin_hand_update();
        unwritten_.erase(storage_of(target));
        writes_weight = true;
      });
    }
    const bool is_forward = uses_weights && call_.grad_enabled;
    if (!hand_update_ && is_forward && any_tensor(given(), [&](auto& tensor) { return tape().was_replaced(tensor); })) {
      begin_hand_update();  // with `set_data`, which is no op
    }
    if (hand_update_ && !writes_weight && (is_forward || unwritten_.empty())) end_hand_update(/*is_real=*/true);
  }

  void begin_hand_update() {
    hand_update_ = Update{.site = site_, .weights = tape().leaves};
    unwritten_.clear();
    for (const auto& weight : hand_update_->weights) unwritten_.insert(storage_of(weight));
    checks.before(*hand_update_);
  }

  Run& run_;
  Sites sites_;
  bool in_setup_ = true;  // no weight has been computed with yet, so there is no step to record
  size_t ops_since_size_check_ = 0;
  std::optional<Update> hand_update_;
  std::unordered_set<const c10::StorageImpl*> unwritten_;

  // The op that is running.
  Call call_;
  Site* site_ = nullptr;
  std::vector<c10::IValue> arguments_;
  at::Tensor overwritten_;
  int exceptions_ = 0;
  bool is_checked_ = false;
  bool is_recorded_ = false;
};

}  // namespace whynan
