// What the recorder must know about an ATen op, worked out once from its schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace whynan {

struct Op {
  std::string name;  // as in "aten::add.Tensor"
  size_t arguments = 0;
  size_t results = 0;
  std::vector<size_t> written{};  // the positions of the arguments that it changes
  bool views = false;             // may return an alias of its first argument
  bool reshapes = false;          // changes the geometry of its first argument, and none of its values
  bool gathers = false;           // picks a batch out of a dataset
  bool creates = false;           // reads no tensor's values
  bool allocates = false;         // and writes none
  bool random = false;
  bool reads_out = false;   // hands a value to the program
  bool tests = false;       // asks whether a tensor is finite
  bool normalizes = false;  // updates running statistics, though its schema does not say so
  bool partial = false;     // has finite arguments with no finite result
  bool is_loss = false;
};

// Steps of the program that pass through no dispatcher. The Python side has a function for each.
inline const Op kBackward{"whynan::backward"};
inline const Op kGrad{"whynan::grad"};
inline const Op kGradientOf{"whynan::gradient_of"};
inline const Op kAlias{"whynan::alias"};
inline const Op kCustomFunction{"whynan::custom_function"};
inline const Op kCustomBackwardBegins{"whynan::custom_backward_begins"};
inline const Op kCustomBackwardEnds{"whynan::custom_backward_ends"};

inline bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

inline void describe(const c10::OperatorHandle& handle, Op& op) {
  const auto& schema = handle.schema();
  const auto& arguments = schema.arguments();
  op.name = schema.name() + "." + schema.overload_name();
  op.arguments = arguments.size();
  op.results = schema.returns().size();
  const std::string name = schema.name().substr(schema.name().rfind(':') + 1);
  const std::string stem = name.ends_with('_') ? name.substr(0, name.size() - 1) : name;

  op.reshapes = handle.hasTag(at::Tag::inplace_view);
  bool takes_tensors = false;
  for (size_t position = 0; position < arguments.size(); ++position) {
    const auto* alias = arguments[position].alias_info();
    takes_tensors |= arguments[position].type()->str().find("Tensor") != std::string::npos;
    if (alias && alias->isWrite() && !op.reshapes) op.written.push_back(position);
  }
  op.views = op.written.empty() && !arguments.empty() && arguments[0].alias_info();
  op.gathers = op.written.empty() && is_among(name, {"index", "index_select", "stack", "cat", "clone"});
  op.creates = op.written.empty() && (!takes_tensors || name.ends_with("_like") || name.starts_with("new_"));
  op.allocates = op.creates && name.find("empty") != std::string::npos;
  op.random = handle.hasTag(at::Tag::nondeterministic_seeded);
  op.reads_out = is_among(name, {"item", "_local_scalar_dense"});
  op.tests = is_among(name, {"isnan", "isinf", "isfinite"});
  op.normalizes = is_among(name, {"batch_norm", "instance_norm"});
  op.partial = is_among(stem, {"div", "reciprocal", "log", "log2", "log10", "log1p", "logit", "sqrt", "rsqrt", "pow",
                               "exp", "acos", "asin", "atanh", "mean", "std", "var"});
  op.is_loss = name.find("_loss") != std::string::npos || name.find("cross_entropy") != std::string::npos;
}

// Null for a profiler's range, which is no op.
inline const Op* op_of(const at::RecordFunction& call) {
  // Each overload owns its name, so the address tells them apart. Tapes outlive threads, so nothing is freed.
  static auto& mutex = *new std::mutex;
  static auto& all = *new std::unordered_map<const char*, Op>;
  std::lock_guard lock(mutex);
  if (auto found = all.find(call.name()); found != all.end()) return &found->second;
  const auto name = call.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (handle) describe(*handle, all[call.name()]);
  return handle ? &all[call.name()] : nullptr;
}

}  // namespace whynan
