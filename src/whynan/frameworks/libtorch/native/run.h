// What all threads share: the count of updates, the history, the weights' names, and the way to a diagnosis.
#pragma once

#include <torch/version.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <set>

#include "diagnoser.h"
#include "history.h"
#include "step_file.h"

namespace whynan {

// Something that must be finite and is not. `detect.py` has the sentence for each `symptom`.
struct Trip {
  const char* symptom;
  Site* site = nullptr;
  std::vector<Id> suspects{};  // the losses, or what the program was looking at
  std::vector<Id> gradients{};
  std::vector<Id> weights{};
  std::vector<Id> written{};  // weights and running statistics whose new values are suspect
  std::optional<StepStats> stats{};
  bool can_skip = false;
  bool is_partly_updated = false;  // another optimizer has already stepped on these gradients' backward pass
  bool follows_bad_trial = false;
  int64_t repeats = 1;  // the batches that it stands for
  bool is_ending = false;
};

enum class Answer { kIgnore, kContinue, kSkip, kEnded };

class Run {
 public:
  // `spool` is the folder that `whynan run` reads reports from. It is empty in a program that watches itself.
  Run(std::string spool, std::string diagnoser) : spool_(std::move(spool)), diagnoser_(std::move(diagnoser)) {}

  void start_of_work() {
    std::lock_guard lock(mutex_);
    if (!std::exchange(has_worked_, true)) publish();
  }

  void step_done(StepStats stats) {
    std::lock_guard lock(mutex_);
    stats.step = steps++;
    history_.add(std::move(stats));
    origins.step_ended();
    // So that the report of a killed run is nearly up to date.
    if (std::chrono::steady_clock::now() - published_at_ > std::chrono::seconds(2)) publish();
  }

  void name(const at::Tensor& tensor, const std::string& name, bool is_buffer) {
    std::lock_guard lock(mutex_);
    if (!tensor.defined() || names_.size() >= kMaxNames) return;
    auto& entry =
        names_.try_emplace(tensor.unsafeGetTensorImpl(), Name{WeakTensor(tensor.getIntrusivePtr()), name, is_buffer})
            .first->second;
    if (name.size() > entry.path.size()) entry.path = name;  // the outermost module knows the whole path
  }

  // Returns only if the program is to go on.
  Answer submit(const Trip& trip, const Tape& tape, const std::vector<std::string>& layers) {
    std::lock_guard lock(mutex_);
    publish();
    const auto answer = [&] {
      const Folder folder(spool_.empty() ? std::filesystem::temp_directory_path() : spool_);
      StepFile file(folder.path / "tensors", origins);
      auto step = Json::object({{"folder", folder.path.string()},
                                {"version", TORCH_VERSION},
                                {"symptom", trip.symptom},
                                {"site", file.site(trip.site)},
                                {"suspects", Json::array(trip.suspects)},
                                {"gradients", Json::array(trip.gradients)},
                                {"weights", Json::array(trip.weights)},
                                {"written", Json::array(trip.written)},
                                {"can_skip", trip.can_skip},
                                {"is_partly_updated", trip.is_partly_updated},
                                {"follows_bad_trial", trip.follows_bad_trial},
                                {"history", history_.to_json()},
                                {"stats", trip.stats ? trip.stats->to_json() : Json()},
                                {"layers", Json::array(layers)},
                                {"names", names_in(tape)},
                                {"tape", file.tape(tape)},
                                {"tables", file.tables()}});
      return ask(trip, std::move(step));
    }();
    return obey(answer);
  }

  // Notes the trip's symptom and site, and returns whether they have come up together before.
  bool has_seen(const Trip& trip) {
    std::lock_guard lock(mutex_);
    return !seen_.emplace(trip.symptom, trip.site).second;
  }

  // Has the diagnoser count the trip as a repeat of an earlier one, which saves sending the step.
  Answer repeat(const Trip& trip) {
    std::lock_guard lock(mutex_);
    return obey(ask(trip));
  }

  // The program is over. A diagnoser that it has started may still have notes to print.
  void finish() {
    std::lock_guard lock(mutex_);
    if (diagnoser_.is_running()) ask({.symptom = "finish", .is_ending = true});
  }

  std::string name_of(const at::Tensor& tensor) {
    std::lock_guard lock(mutex_);
    const auto found = names_.find(tensor.unsafeGetTensorImpl());
    return found == names_.end() ? "" : found->second.path;
  }

  // Run whynan's own work. A failure in it ends the watching, and never reaches the program.
  void guard(const char* doing, const auto& work) noexcept {
    try {
      work();
    } catch (const std::exception& error) {
      std::lock_guard lock(mutex_);
      const std::string what = error.what();
      active = false;
      warning_ = std::string("whynan failed while ") + doing +
                 ", and the program went on unwatched: " + what.substr(0, what.find('\n'));
      if (spool_.empty()) std::fprintf(stderr, "whynan: %s\n", warning_.c_str());
      publish();
    }
  }

  void publish() noexcept {
    std::lock_guard lock(mutex_);
    published_at_ = std::chrono::steady_clock::now();
    if (spool_.empty()) return;
    const auto report = Json::object({{"schema", 1},
                                      {"steps", steps.load()},
                                      {"findings", Json::array()},
                                      {"watched", Json::array(std::vector<std::string>(has_worked_, "libtorch"))},
                                      {"warnings", Json::array(std::vector(!warning_.empty(), warning_))}});
    const auto name = std::to_string(getpid()) + "-libtorch.json";
    std::ofstream(spool_ / ("." + name)) << report.text();
    std::error_code ignored;  // a full disk must not end the run
    std::filesystem::rename(spool_ / ("." + name), spool_ / name, ignored);
  }

  std::atomic<bool> active = true;
  std::atomic<int64_t> steps = 0;
  Origins origins;

 private:
  static constexpr int kFound = 3;
  static constexpr size_t kMaxNames = 100'000;

  struct Name {
    WeakTensor pin;
    std::string path;
    bool is_buffer;
  };

  struct Folder {
    explicit Folder(const std::filesystem::path& parent) {
      auto pattern = (std::filesystem::absolute(parent) / "whynan-step-XXXXXX").string();
      if (!mkdtemp(pattern.data())) throw std::system_error(errno, std::generic_category(), pattern);
      path = pattern;
    }
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }

    std::filesystem::path path;
  };

  std::string ask(const Trip& trip, Json step = {}) {
    const auto message = Json::object({{"steps", steps.load()},
                                       {"symptom", trip.symptom},
                                       {"site", reinterpret_cast<int64_t>(trip.site)},
                                       {"repeats", trip.repeats},
                                       {"is_ending", trip.is_ending},
                                       {"step", std::move(step)}});
    std::cout.flush();  // what the program has printed comes before the finding
    std::fflush(nullptr);
    return diagnoser_.ask(message.text());
  }

  static Answer obey(const std::string& answer) {
    if (answer == "stop") std::_Exit(kFound);
    if (answer == "skip") return Answer::kSkip;
    return answer == "continue" ? Answer::kContinue : answer == "ended" ? Answer::kEnded : Answer::kIgnore;
  }

  Json names_in(const Tape& tape) const {
    auto names = Json::array();
    for (const auto& [id, given] : tape.outside) {
      if (const auto found = names_.find(given.tensor.unsafeGetTensorImpl()); found != names_.end()) {
        names.push(Json::object({{"id", id}, {"path", found->second.path}, {"is_buffer", found->second.is_buffer}}));
      }
    }
    return names;
  }

  const std::filesystem::path spool_;
  std::recursive_mutex mutex_;
  Diagnoser diagnoser_;
  History history_;
  std::set<std::pair<std::string, const Site*>> seen_;
  std::unordered_map<const c10::TensorImpl*, Name> names_;
  std::chrono::steady_clock::time_point published_at_;
  std::string warning_;
  bool has_worked_ = false;
};

}  // namespace whynan
