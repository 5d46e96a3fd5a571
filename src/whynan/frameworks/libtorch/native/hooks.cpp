// Every hook into libtorch. This is the one file to compile.
//
// Ops are seen through libtorch's profiler callbacks. Backward passes, updates and the names of weights are seen by
// standing in for the functions themselves: as a preloaded library, or with WHYNAN_LINKED through the linker's --wrap.

// libtorch is a release build, and its RecordFunction has another layout without this.
#ifndef NDEBUG
#define NDEBUG
#endif

#include <c10/util/ParallelGuard.h>
#include <pthread.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include <csignal>

#include "recorder.h"

#ifdef WHYNAN_LINKED
#include <whynan/guard.h>
#define WHYNAN_HOOK(hook, symbol, Result, parameters)  \
  Result real_##hook parameters asm("__real_" symbol); \
  Result hook parameters asm("__wrap_" symbol);        \
  Result hook parameters
#else
#define WHYNAN_HOOK(hook, symbol, Result, parameters)                                          \
  [[gnu::visibility("default")]] Result hook parameters asm(symbol);                           \
  template <typename... Arguments>                                                             \
  Result real_##hook(Arguments&&... arguments) {                                               \
    static const auto real = reinterpret_cast<Result(*) parameters>(dlsym(RTLD_NEXT, symbol)); \
    return real(std::forward<Arguments>(arguments)...);                                        \
  }                                                                                            \
  Result hook parameters
#endif

#if _GLIBCXX_USE_CXX11_ABI
#define WHYNAN_STRING_TAG "B5cxx11"
#else
#define WHYNAN_STRING_TAG ""
#endif

namespace whynan {

using Closure = torch::optim::Optimizer::LossClosure;
using Named = torch::OrderedDict<std::string, at::Tensor>;
Named named_parameters(const void* module,
                       bool recurse) asm("_ZNK5torch2nn6Module16named_parameters" WHYNAN_STRING_TAG "Eb");
Named named_buffers(const void* module, bool recurse) asm("_ZNK5torch2nn6Module13named_buffers" WHYNAN_STRING_TAG "Eb");

namespace {

// These are never destroyed with the program's statics, as the last check comes after that.
Run* run = nullptr;
pthread_key_t recorder_key;
thread_local Recorder* this_recorder = nullptr;
thread_local const at::RecordFunction* outermost = nullptr;
thread_local bool paused = false;
thread_local bool in_custom_backward = false;
struct sigaction previous_abort;

Recorder* recorder() {
  if (!run || !run->active || paused || outermost) return nullptr;
  if (!this_recorder) pthread_setspecific(recorder_key, this_recorder = new Recorder(*run));
  return this_recorder;
}

template <typename Value>
class Setting {
 public:
  Setting(Value& place, Value value) : place_(place), before_(std::exchange(place, value)) {}
  ~Setting() { place_ = before_; }

 private:
  Value& place_;
  Value before_;
};

// Ops inside it are not recorded. Unless the program is profiling itself, libtorch does not even announce them.
struct Pause {
  Setting<bool> setting{paused, true};
  at::RecordFunctionGuard announcing{at::hasThreadLocalCallbacks() && at::isRecordFunctionEnabled()};
};

void quietly(const char* doing, const auto& work) {
  Setting pause(paused, true);
  if (run->active) run->guard(doing, work);
}

std::unique_ptr<at::ObserverContext> on_op_start(const at::RecordFunction& call) {
  if (outermost || c10::ParallelGuard::is_enabled()) return nullptr;
  if (auto* own = recorder()) {
    quietly("recording an op", [&] {
      const auto* op = op_of(call);
      if (!op || call.inputs().size() < op->arguments) return;
      own->begin(*op, call.inputs());
      outermost = &call;
    });
  }
  return nullptr;
}

void on_op_end(const at::RecordFunction& call, at::ObserverContext*) {
  if (outermost != &call) return;
  quietly("recording an op", [&] { this_recorder->end(call.outputs()); });
  outermost = nullptr;
}

void watch_backward(const Tensors& roots, const Tensors& seeds, const Tensors& inputs, bool create_graph,
                    const auto& real) {
  auto* own = recorder();
  if (!own) return real();
  Pause pause;
  quietly("recording a backward pass", [&] { own->before_backward(roots, seeds, inputs, create_graph); });
  real();
  quietly("recording a backward pass", [&] { own->after_backward(); });
}

// The backward pass is not recorded, as autograd can do it again. But Python cannot run the program's own `backward`.
struct CustomBackwardBegins : torch::autograd::FunctionPreHook {
  explicit CustomBackwardBegins(const torch::autograd::Node& node) : node(reinterpret_cast<int64_t>(&node)) {}

  Tensors operator()(const Tensors& given) override {
    if (this_recorder && paused && !outermost && run->active) {
      quietly("recording a backward pass", [&] { this_recorder->add_call(kCustomBackwardBegins, {node}, given); });
      at::enableRecordFunction(true);  // the engine puts this back after the node
      paused = false;
      in_custom_backward = true;
    }
    return given;
  }

  int64_t node;
};

struct CustomBackwardEnds : torch::autograd::FunctionPostHook {
  Tensors operator()(const Tensors& gradients, const Tensors&) override {
    if (std::exchange(in_custom_backward, false)) {
      paused = true;
      quietly("recording a backward pass", [&] { this_recorder->add_call(kCustomBackwardEnds, {gradients}, {}); });
    }
    return gradients;
  }
};

// Recording an update costs a copy of the weights, so it is done only while a fault in it is plausible.
bool is_worth_recording(const Update& update, const Recorder& own) {
  constexpr double kHuge = 1e15;  // its square is near the end of float32's range
  const auto is_half = [](const at::Tensor& weight) { return weight.scalar_type() == at::kHalf; };
  const double reach = update.stats.gradient_norm.value_or(0) * std::max(1.0, update.learning_rate.value_or(1));
  return !update.has_failed &&
         (run->steps < 2 || own.added_next_to_nothing || reach > kHuge || update.stats.weight_norm > kHuge ||
          std::any_of(update.weights.begin(), update.weights.end(), is_half));
}

at::Tensor watch_step(const char* name, torch::optim::Optimizer* optimizer, Closure closure, const auto& real) {
  auto* own = recorder();
  if (!own) return real(optimizer, std::move(closure));
  Update update{.owner = optimizer, .can_skip = !closure};
  bool goes_ahead = true;
  quietly("checking the step", [&] {
    own->has_optimizer = true;
    own->end_hand_update(/*is_real=*/false);
    update.site = own->here();
    for (const auto& group : optimizer->param_groups()) {
      update.weights.insert(update.weights.end(), group.params().begin(), group.params().end());
      if (!update.learning_rate) update.learning_rate = group.options().get_lr();
    }
    if (!closure) goes_ahead = own->checks.before(update);
    update.is_recorded = !closure && is_worth_recording(update, *own);
  });
  if (!goes_ahead) return {};

  at::Tensor loss;
  if (update.is_recorded) {
    Setting part_of(own->optimizer, name);
    loss = real(optimizer, nullptr);
  } else if (closure) {
    Setting pause(paused, true);
    bool is_first = true;
    loss = real(optimizer, [&] {
      update.is_trial = !std::exchange(is_first, false);
      if (update.is_trial) own->checks.cut(/*keep=*/false);  // L-BFGS has moved the weights
      Setting resume(paused, false);
      auto result = closure();
      quietly("checking the step", [&] { own->checks.before(update); });
      return result;
    });
  } else {
    Pause pause;
    loss = real(optimizer, nullptr);
  }
  quietly("checking the new weights", [&] { own->checks.after(update); });
  return loss;
}

// Returns whether the program ends on a non-finite value.
bool finish(bool has_failed) {
  bool is_to_blame = false;
  if (this_recorder && !paused) {
    quietly("checking the last step", [&] {
      // An exception that nothing catches does not unwind the stack, so its op never ends.
      if (outermost && std::current_exception()) this_recorder->rejected();
      is_to_blame = this_recorder->checks.at_end(has_failed);
      if (!is_to_blame && !has_failed) run->finish();
    });
  }
  return is_to_blame;
}

// A failed assert and an uncaught exception both end in `abort`. So does a corrupt heap, so nothing is allocated
// unless the program has just looked at a non-finite value.
void on_abort(int number) {
  sigaction(SIGABRT, &previous_abort, nullptr);
  finish(/*has_failed=*/true);
  raise(number);
}

void start(const char* diagnoser) {
  const char* spool = std::getenv("WHYNAN_SPOOL");
  run = new Run(spool ? spool : "", diagnoser);
  pthread_key_create(&recorder_key, [](void* own) {
    paused = true;
    delete static_cast<Recorder*>(own);
  });
  at::addGlobalCallback(at::RecordFunctionCallback(on_op_start, on_op_end)
                            .needsInputs(true)
                            .needsOutputs(true)
                            .scopes({at::RecordScope::FUNCTION}));
  struct sigaction action = {};
  action.sa_handler = on_abort;
  sigaction(SIGABRT, &action, &previous_abort);
  on_exit(
      [](int status, void*) {
        finish(status != 0);
        run->publish();
      },
      nullptr);
}

}  // namespace

void watch_custom_backward(torch::autograd::Node& node) {
  node.add_pre_hook(std::make_unique<CustomBackwardBegins>(node));
  node.add_post_hook(std::make_unique<CustomBackwardEnds>());
}

#ifdef WHYNAN_LINKED

// `whynan run` looks for this, and then preloads nothing.
[[gnu::used, gnu::retain]] static const char kMarker[] = "whynan::Guard is linked in";

Guard::Guard() {
  const char* diagnoser = std::getenv("WHYNAN_DIAGNOSER");
  if (!run) start(diagnoser ? diagnoser : "exec '" WHYNAN_PYTHON "' -m whynan.frameworks.libtorch");
  run->active = true;
}

Guard::~Guard() {
  if (finish(/*has_failed=*/std::uncaught_exceptions() > 0) && !std::uncaught_exceptions()) std::_Exit(3);
  run->active = false;
}

#else

[[gnu::constructor]] static void on_load() {
  const char* diagnoser = std::getenv("WHYNAN_DIAGNOSER");
  const char* program = std::getenv("WHYNAN_PROGRAM");
  std::error_code ignored;
  if (!diagnoser || !program || !std::filesystem::equivalent(program, "/proc/self/exe", ignored)) return;  // a launcher
  // What the program starts in turn has no use for libtorch, and may have another version of it.
  const char* own_preload = std::getenv("WHYNAN_USER_PRELOAD");
  own_preload ? setenv("LD_PRELOAD", own_preload, 1) : unsetenv("LD_PRELOAD");
  start(diagnoser);
}

#endif

// whynan-config.cmake reads the symbols from the lines below.

WHYNAN_HOOK(tensor_backward, "_ZNK2at6Tensor9_backwardEN3c108ArrayRefIS0_EERKSt8optionalIS0_ES4_IbEb", void,
            (const at::Tensor* loss, at::TensorList inputs, const std::optional<at::Tensor>& seed,
             std::optional<bool> retain_graph, bool create_graph)) {
  watch_backward({*loss}, {seed.value_or(at::Tensor())}, inputs.vec(), create_graph,
                 [&] { real_tensor_backward(loss, inputs, seed, retain_graph, create_graph); });
}

WHYNAN_HOOK(backward, "_ZN5torch8autograd8backwardERKSt6vectorIN2at6TensorESaIS3_EES7_St8optionalIbEbS7_", void,
            (const Tensors& roots, const Tensors& seeds, std::optional<bool> retain_graph, bool create_graph,
             const Tensors& inputs)) {
  watch_backward(roots, seeds, inputs, create_graph,
                 [&] { real_backward(roots, seeds, retain_graph, create_graph, inputs); });
}

WHYNAN_HOOK(grad, "_ZN5torch8autograd4gradERKSt6vectorIN2at6TensorESaIS3_EES7_S7_St8optionalIbEbb", Tensors,
            (const Tensors& roots, const Tensors& inputs, const Tensors& seeds, std::optional<bool> retain_graph,
             bool create_graph, bool allow_unused)) {
  auto* own = recorder();
  if (!own) return real_grad(roots, inputs, seeds, retain_graph, create_graph, allow_unused);
  Pause pause;
  auto gradients = real_grad(roots, inputs, seeds, retain_graph, create_graph, allow_unused);
  quietly("recording a backward pass", [&] { own->after_grad(roots, seeds, inputs, create_graph, gradients); });
  return gradients;
}

// An optimizer is given `model.parameters()`, and that is the one moment when the whole model is in sight.
WHYNAN_HOOK(parameters, "_ZNK5torch2nn6Module10parametersEb", Tensors, (const void* module, bool recurse)) {
  auto weights = real_parameters(module, recurse);
  if (recorder() && !weights.empty() && (run->steps == 0 || run->name_of(weights[0]).empty())) {
    quietly("naming the weights", [&] {
      for (const auto& item : named_parameters(module, recurse))
        run->name(item.value(), item.key(), /*is_buffer=*/false);
      for (const auto& item : named_buffers(module, recurse)) run->name(item.value(), item.key(), /*is_buffer=*/true);
    });
  }
  return weights;
}

#define WHYNAN_OPTIMIZER(name, symbol)                                                                   \
  WHYNAN_HOOK(step_##name, symbol, at::Tensor, (torch::optim::Optimizer * optimizer, Closure closure)) { \
    return watch_step(#name, optimizer, std::move(closure),                                              \
                      [](auto* own, Closure given) { return real_step_##name(own, std::move(given)); }); \
  }

WHYNAN_OPTIMIZER(SGD, "_ZN5torch5optim3SGD4stepESt8functionIFN2at6TensorEvEE")
WHYNAN_OPTIMIZER(Adam, "_ZN5torch5optim4Adam4stepESt8functionIFN2at6TensorEvEE")
WHYNAN_OPTIMIZER(AdamW, "_ZN5torch5optim5AdamW4stepESt8functionIFN2at6TensorEvEE")
WHYNAN_OPTIMIZER(LBFGS, "_ZN5torch5optim5LBFGS4stepESt8functionIFN2at6TensorEvEE")
WHYNAN_OPTIMIZER(Adagrad, "_ZN5torch5optim7Adagrad4stepESt8functionIFN2at6TensorEvEE")
WHYNAN_OPTIMIZER(RMSprop, "_ZN5torch5optim7RMSprop4stepESt8functionIFN2at6TensorEvEE")

}  // namespace whynan
