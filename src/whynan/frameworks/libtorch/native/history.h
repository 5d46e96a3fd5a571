// The run's loss and norms: every recent step, and ever fewer of the older ones.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "json.h"

namespace whynan {

struct StepStats {
  int64_t step = 0;
  std::optional<double> loss{}, gradient_norm{}, weight_norm{}, learning_rate{};
  std::vector<double> layer_norms{};

  Json to_json() const {
    const auto number = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
    return Json::object({{"step", step},
                         {"loss", number(loss)},
                         {"gradient_norm", number(gradient_norm)},
                         {"weight_norm", number(weight_norm)},
                         {"learning_rate", number(learning_rate)},
                         {"layer_norms", Json::array(layer_norms)}});
  }
};

class History {
 public:
  void add(StepStats stats) {
    recent_.push_back(std::move(stats));
    if (recent_.size() <= kRecent) return;
    if (recent_.front().step % stride_ == 0) older_.push_back(std::move(recent_.front()));
    recent_.pop_front();
    if (older_.size() == kThinned) {
      stride_ *= 2;
      std::erase_if(older_, [&](const auto& old) { return old.step % stride_ != 0; });
    }
  }

  Json to_json() const {
    auto json = Json::array(older_, [](const auto& stats) { return stats.to_json(); });
    for (const auto& stats : recent_) json.push(stats.to_json());
    return json;
  }

 private:
  static constexpr size_t kRecent = 192;
  static constexpr size_t kThinned = 128;

  std::deque<StepStats> recent_;
  std::vector<StepStats> older_;
  int64_t stride_ = 1;
};

}  // namespace whynan
