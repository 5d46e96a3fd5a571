// The symptoms: what is checked before and after an update, when a value is read out, and when the program ends.
#pragma once

#include <map>
#include <memory>

#include "run.h"

namespace whynan {

// One update of some weights, by a library optimizer or by the program's own code.
struct Update {
  const void* owner = nullptr;
  Site* site = nullptr;
  Tensors weights{};
  std::optional<double> learning_rate{};
  bool can_skip = false;
  StepStats stats{};
  bool has_gradients = false;
  bool has_failed = false;  // and was let through
  bool is_recorded = true;
  bool is_trial = false;  // a later call of the closure, whose result a line search may reject
  bool had_bad_trial = false;
  size_t first_undo = 0;
};

// It belongs to one thread.
class Checks {
 public:
  explicit Checks(Run& run) : run_(run), tape_(std::make_unique<Tape>(run.steps)) {}

  Tape& tape() { return *tape_; }

  void cut(bool keep) {
    auto old = std::exchange(tape_, std::make_unique<Tape>(run_.steps));
    tape_->calls.reserve(std::min(old->calls.size(), kReservedCalls));
    old->previous.reset();
    if (keep) tape_->previous = std::move(old);
    losses_.clear();
    gradients_.clear();
    noticed_.reset();
    is_reported_ = false;
  }

  void add_loss(const at::Tensor& loss) {
    if (loss.numel() != 1 || !is_readable(loss)) return;
    losses_.push_back({tape_->id_of(loss), loss.tensor_data()});
    // The program may never get to an update. On an accelerator, to look would be a second wait in each step.
    if (loss.is_cpu() && !is_finite(loss)) notice({losses_.back().id}, /*is_loss=*/true, nullptr);
  }

  void set_gradients(const Tensors& gradients) {
    gradients_.clear();
    for (const auto& gradient : gradients) {
      if (gradient.defined()) gradients_.push_back({tape_->id_of(gradient), gradient.tensor_data()});
    }
  }

  // Returns whether the update is to go ahead.
  bool before(Update& update) {
    Tensors gradients, statistics;
    for (const auto& weight : update.weights) {
      if (weight.grad().defined()) gradients.push_back(weight.grad());
    }
    const bool from_grad_call = gradients.empty();
    for (size_t i = 0; from_grad_call && i < gradients_.size(); ++i) gradients.push_back(gradients_[i].value);
    for (const auto& undo : tape_->undo) {
      if (undo.is_statistic) statistics.push_back(undo.target);
    }
    if (!weight_norms_.count(update.owner)) learn_weights(update);
    update.has_gradients = !gradients.empty();
    update.first_undo = tape_->undo.size();
    auto& stats = update.stats = {.step = run_.steps, .learning_rate = update.learning_rate};
    if (update.has_gradients) stats.gradient_norm = total_norm(norms(gradients));
    if (!losses_.empty()) stats.loss = losses_.back().value.item<double>();  // the program may have dropped the others
    for (const auto& [owner, own] : weight_norms_)
      stats.layer_norms.insert(stats.layer_norms.end(), own.norms.begin(), own.norms.end());
    stats.weight_norm = total_norm(stats.layer_norms);

    const char* lasting = !std::isfinite(total_norm(norms(statistics)))     ? "statistic"
                          : !std::isfinite(stats.gradient_norm.value_or(0)) ? "gradient"
                                                                            : nullptr;
    const bool has_bad_loss = !std::isfinite(stats.loss.value_or(0));
    if (!lasting && !has_bad_loss) {
      if (has_dropped_steps()) submit_once(dropped_steps());
      return true;
    }
    if (is_ruined()) {
      if (!std::exchange(update.has_failed, true)) run_.repeat({.symptom = "started-spoiled"});
      return true;
    }
    if (update.is_trial && (update.has_failed || std::exchange(update.had_bad_trial, true))) return true;
    Trip trip = trip_for(update.is_trial ? "trial" : !lasting ? "loss-only" : has_bad_loss ? "loss" : lasting, update);
    trip.written = spoiled_statistics();
    for (const auto& gradient : gradients_) trip.gradients.push_back(gradient.id);
    update.has_failed = lasting && !update.is_trial;
    if ((lasting || update.is_trial ? submit(trip) : submit_once(trip)) == Answer::kSkip) {
      drop_step(update);
      return false;
    }
    has_continued_ |= update.has_failed;
    return true;
  }

  void after(Update& update) {
    auto& known = weight_norms_[update.owner].norms;
    auto now = norms(update.weights);
    Tensors spoiled;
    for (size_t i = 0; i < std::min(now.size(), known.size()) && !update.has_failed; ++i) {
      if (std::isfinite(known[i]) && !std::isfinite(now[i])) spoiled.push_back(update.weights[i]);
    }
    if (!spoiled.empty()) {
      Trip trip = trip_for(update.is_recorded ? "update" : "unrecorded-update", update);
      trip.follows_bad_trial = update.had_bad_trial;
      for (const auto& weight : spoiled) trip.written.push_back(tape_->id_of(weight));
      trip.can_skip = update.can_skip && update.is_recorded &&
                      std::all_of(tape_->undo.begin() + update.first_undo, tape_->undo.end(),
                                  [](auto& undo) { return undo.before.defined(); });
      if (submit(trip) == Answer::kSkip) {
        for (size_t i = tape_->undo.size(); i-- > update.first_undo;) restore(tape_->undo[i]);
        return drop_step(update);
      }
      has_continued_ = true;
    }
    known = std::move(now);
    if (update.has_gradients || !update.owner) run_.step_done(std::move(update.stats));
    passed_over_ = 0;
    cut(/*keep=*/true);
  }

  // The program has read out or tested a non-finite value. If it has a graph, an update may still follow.
  void looked_at(const at::Tensor& tensor, Site& site, bool is_read_out) {
    if (!tape_->has_computed(tensor)) return notice({tape_->id_of(tensor)}, /*is_loss=*/false, &site);
    const Id id = tape_->id_of(tensor);
    const bool is_loss = tensor.requires_grad() && tensor.numel() == 1;
    notice({id}, is_loss, &site);
    if (is_read_out && !is_loss && !tape_->has_graph)
      in_evaluation(tensor.isnan().any().item<bool>() ? "nan-read" : "infinity-read", id, site);
  }

  // A value is reported once, and not again each time that it is added to a total or read out.
  void in_evaluation(const char* symptom, Id value, Site& site) {
    if (is_reported_ || is_ruined()) return;
    is_reported_ = submit_once({.symptom = symptom, .site = &site, .suspects = {value}}) != Answer::kIgnore;
  }

  // The program computes with its weights, so what it reads next is a new value.
  void weights_are_used() { is_reported_ = false; }

  // An op has thrown an exception.
  void rejected(Values arguments) {
    std::vector<Id> spoiled;
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      if (!is_finite(tensor) && tensor.isnan().any().item<bool>()) spoiled.push_back(tape_->id_of(tensor));
    });
    if (!spoiled.empty()) notice(std::move(spoiled), /*is_loss=*/false, nullptr);
  }

  // Returns whether a non-finite value is to blame. It runs no op, as libtorch may be shutting down.
  bool at_end(bool has_failed) {
    if (!noticed_ || is_ruined()) return false;
    const bool is_recent = tape_->calls.size() - noticed_->position <= kRecentCalls;
    const bool dies_on_it = has_failed && (is_recent || noticed_->is_loss);
    if (!dies_on_it && !has_dropped_steps()) return false;
    Trip trip = dropped_steps();
    if (dies_on_it) trip.symptom = noticed_->is_loss ? "crash-on-loss" : "crash";
    trip.is_ending = true;
    noticed_.reset();
    return submit(trip) == Answer::kEnded;
  }

 private:
  static constexpr size_t kRecentCalls = 24;
  static constexpr size_t kReservedCalls = 1024;
  static constexpr int kFewestSkips = 2;  // the first may be a loss whose update is still to come

  struct Held {
    Id id;
    at::Tensor value;
  };

  struct Noticed {
    std::vector<Id> suspects;
    bool is_loss;
    size_t position;
    Site* site;  // where the program first looked at it
  };

  struct Layers {
    std::vector<std::string> names;
    std::vector<double> norms;
  };

  static int max_failures() {
    const char* setting = std::getenv("WHYNAN_MAX_FAILURES");
    return setting ? std::atoi(setting) : 25;
  }

  void notice(std::vector<Id> suspects, bool is_loss, Site* site) {
    const bool is_new = !noticed_ || noticed_->suspects != suspects;
    if (noticed_ && noticed_->is_loss && !is_loss) {
      noticed_->position = tape_->calls.size();  // such as the norm of that loss's gradients
      return;
    }
    noticed_ =
        Noticed{std::move(suspects), is_loss, tape_->calls.size(), is_new || !noticed_->site ? site : noticed_->site};
    if (is_loss && is_new && !is_ruined() && ++passed_over_ >= max_failures() && passed_over_ >= kFewestSkips) {
      submit(dropped_steps());
    }
  }

  // A step is only known to have been dropped once a sound one, or the end, has followed it.
  bool has_dropped_steps() const { return passed_over_ > 0 && noticed_ && noticed_->is_loss; }

  // Starts the count of dropped steps afresh.
  Trip dropped_steps() {
    return {.symptom = "no-update",
            .site = noticed_->site,
            .suspects = noticed_->suspects,
            .repeats = std::exchange(passed_over_, 0)};
  }

  bool is_ruined() const {
    const auto is_spoiled = [](const auto& entry) { return !std::isfinite(total_norm(entry.second.norms)); };
    return has_continued_ && std::any_of(weight_norms_.begin(), weight_norms_.end(), is_spoiled);
  }

  void learn_weights(const Update& update) {
    constexpr size_t kMaxOptimizers = 16;  // a sweep makes a new one for each trial
    if (weight_norms_.size() >= kMaxOptimizers) weight_norms_.clear();
    auto& layers = weight_norms_[update.owner] = {{}, norms(update.weights)};
    for (const auto& weight : update.weights) layers.names.push_back(run_.name_of(weight));
  }

  Trip trip_for(const char* symptom, const Update& update) {
    Trip trip{.symptom = symptom, .site = update.site, .stats = update.stats, .can_skip = update.can_skip};
    trip.is_partly_updated = !tape_->backwards && tape_->previous;
    for (const auto& loss : losses_) trip.suspects.push_back(loss.id);
    for (const auto& weight : update.weights) trip.weights.push_back(tape_->id_of(weight));
    return trip;
  }

  std::vector<Id> spoiled_statistics() const {
    std::vector<Id> ids;
    for (const auto& [id, given] : tape_->outside) {
      const auto is_this = [&](const Undo& undo) { return undo.is_statistic && undo.target.is_alias_of(given.tensor); };
      if (std::any_of(tape_->undo.begin(), tape_->undo.end(), is_this) && !is_finite(given.tensor)) ids.push_back(id);
    }
    return ids;
  }

  Answer submit(const Trip& trip) {
    std::vector<std::string> names;
    for (const auto& [owner, own] : weight_norms_) names.insert(names.end(), own.names.begin(), own.names.end());
    return run_.submit(trip, *tape_, names);
  }

  // For what the run lives through, and may do again in every step.
  Answer submit_once(const Trip& trip) { return run_.has_seen(trip) ? run_.repeat(trip) : submit(trip); }

  static void restore(const Undo& undo) {
    if (undo.before.defined()) undo.target.copy_(undo.before);
  }

  // Every gradient of the step goes, so that another optimizer of the same step has nothing to apply.
  void drop_step(const Update& update) {
    for (const auto* weights : {&update.weights, &std::as_const(tape_->leaves)}) {
      for (const auto& weight : *weights) weight.mutable_grad().reset();
    }
    for (const auto& undo : tape_->undo) {
      if (undo.is_statistic) restore(undo);
    }
    passed_over_ = 0;
    cut(/*keep=*/false);
  }

  Run& run_;
  std::unique_ptr<Tape> tape_;
  std::vector<Held> losses_;
  std::vector<Held> gradients_;  // the results of the latest `autograd::grad`
  std::optional<Noticed> noticed_;
  std::map<const void*, Layers> weight_norms_;  // by optimizer
  bool is_reported_ = false;                    // the value of the latest forward pass is known already
  int passed_over_ = 0;                         // non-finite losses since the last update
  bool has_continued_ = false;                  // a non-finite value was let through to the weights
};

}  // namespace whynan
