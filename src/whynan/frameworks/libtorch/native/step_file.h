// Writes a tape for the Python side: the calls as JSON, and the tensors' bytes in a file of their own.
//
// Each storage has a stretch of that file, and only the parts that a tensor covers are written. The rest stays a hole,
// so a batch that is a view of a dataset does not bring the dataset along. On the CPU no op is run here, as this also
// has to work while the program exits.
#pragma once

#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <unordered_map>

#include "json.h"
#include "origins.h"
#include "tape.h"

namespace whynan {

// Numbers things in the order in which they are first seen.
template <typename Key>
struct Numbering {
  size_t operator()(Key key) {
    const auto [entry, is_new] = numbers.try_emplace(key, keys.size());
    if (is_new) keys.push_back(key);
    return entry->second;
  }

  std::unordered_map<Key, size_t> numbers;
  std::vector<Key> keys;
};

class StepFile {
 public:
  StepFile(const std::filesystem::path& path, Origins& origins) : origins_(origins) {
    data_.exceptions(std::ios::failbit | std::ios::badbit);
    data_.open(path, std::ios::binary);
  }

  Json site(const Site* site) { return site ? Json(sites_(site)) : Json(); }

  Json tape(const Tape& tape) {
    const bool needs_previous =
        std::any_of(tape.outside.begin(), tape.outside.end(), [](auto& entry) { return entry.second.carried >= 0; });
    return Json::object(
        {{"step", tape.step},
         {"truncated", tape.is_truncated},
         {"previous", needs_previous && tape.previous ? this->tape(*tape.previous) : Json()},
         {"outside", Json::array(tape.outside, [&](auto& entry) { return outside(entry.first, entry.second); })},
         {"undo", Json::array(tape.undo, [&](auto& entry) { return undo(entry); })},
         {"calls", Json::array(tape.calls, [&](auto& entry) { return call(entry); })}});
  }

  // What the tapes refer to by number. Call it last.
  Json tables() {
    auto births = Json::array();
    for (size_t i = 0; i < births_.keys.size(); ++i) births.push(tape(*births_.keys[i]));  // one can add another
    data_.seekp(size_).put('\0').flush();
    return Json::object(
        {{"births", births}, {"storages", storages_}, {"sites", Json::array(sites_.keys, [](auto* site) {
                                                         return Json::array(site->addresses, frame);
                                                       })}});
  }

 private:
  static constexpr int64_t kAlignment = 64;

  static Json frame(uintptr_t address) {
    Dl_info info;
    link_map* object = nullptr;
    if (!dladdr1(reinterpret_cast<void*>(address), &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP)) {
      return Json::object({{"binary", executable()}, {"address", address - 1}});  // a fully static program
    }
    const auto binary = *object->l_name ? std::filesystem::absolute(object->l_name).string() : executable();
    return Json::object({{"binary", binary}, {"address", address - object->l_addr - 1}});  // inside the call
  }

  static std::string executable() { return "/proc/" + std::to_string(getpid()) + "/exe"; }

  Json outside(Id id, const Outside& given) {
    return Json::object({{"id", id},
                         {"identity", reinterpret_cast<uintptr_t>(given.tensor.unsafeGetTensorImpl())},
                         {"window", window(given.window)},
                         {"requires_grad", given.requires_grad},
                         {"carried", given.carried == kNoTensor ? Json() : Json(given.carried)}});
  }

  Json undo(const Undo& undo) {
    return Json::object({{"target", window(Window(undo.target))},
                         {"before", undo.before.defined() ? window(Window(undo.before)) : Json()}});
  }

  Json call(const Call& call) {
    return Json::object({{"op", call.op->name},
                         {"site", site(call.site)},
                         {"arguments", Json::array(call.arguments, argument)},
                         {"results", Json::array(call.results)},
                         {"grad_enabled", call.grad_enabled},
                         {"autocast", call.autocast ? Json(c10::toString(*call.autocast)) : Json()},
                         {"random_state", call.random_state ? window(*call.random_state) : Json()},
                         {"optimizer", call.optimizer}});
  }

  static Json argument(const Argument& argument) {
    if (argument.id != kNoTensor) return Json::object({{"tensor", argument.id}});
    if (argument.is_list) return Json::array(argument.items, StepFile::argument);
    const auto& value = argument.value;
    if (value.isBool()) return value.toBool();
    if (value.isInt()) return value.toInt();
    if (value.isDouble()) return value.toDouble();
    if (value.isString()) return value.toStringRef();
    if (value.isIntList()) return Json::array(value.toIntVector());
    if (value.isDevice()) return Json::object({{"device", value.toDevice().str()}});
    if (value.isComplexDouble()) {
      return Json::object({{"real", value.toComplexDouble().real()}, {"imag", value.toComplexDouble().imag()}});
    }
    return {};  // None, or a generator, whose state the call holds
  }

  Json window(const Window& window) {
    const auto* storage = window.storage.unsafeGetStorageImpl();
    const size_t number = storage_numbers_(storage);
    if (number == starts_.size()) add_storage(*storage);
    const auto element = static_cast<int64_t>(c10::elementSize(window.dtype));
    int64_t reach = 1;
    for (size_t axis = 0; axis < window.sizes.size() && reach; ++axis) {
      reach = window.sizes[axis] ? reach + (window.sizes[axis] - 1) * window.strides[axis] : 0;
    }
    const int64_t first = window.offset * element;
    const int64_t count = std::min<int64_t>(reach * element, storage->nbytes() - first);
    if (count > 0) write_bytes(window.storage, first, count, starts_[number] + first);
    return Json::object({{"storage", number},
                         {"dtype", c10::toString(window.dtype)},
                         {"sizes", Json::array(window.sizes)},
                         {"strides", Json::array(window.strides)},
                         {"offset", window.offset}});
  }

  void add_storage(const c10::StorageImpl& storage) {
    Json note;
    if (const auto found = origins_.note_on(&storage)) {
      note = Json::object({{"site", site(found->site)},
                           {"deliberate", found->kind == Note::kDeliberate},
                           {"unwritten", found->kind == Note::kUnwritten},
                           {"birth", found->birth ? Json(births_(found->birth.get())) : Json()}});
    }
    storages_.push(Json::object(
        {{"start", size_}, {"size", storage.nbytes()}, {"device", storage.device().str()}, {"note", note}}));
    starts_.push_back(size_);
    size_ += (storage.nbytes() / kAlignment + 1) * kAlignment;
  }

  void write_bytes(const c10::Storage& storage, int64_t first, int64_t count, int64_t position) {
    data_.seekp(position);
    if (storage.device().is_cpu()) {
      data_.write(static_cast<const char*>(storage.data()) + first, count);
      return;
    }
    const auto options = at::TensorOptions(storage.device()).dtype(at::kByte);
    const auto bytes = at::empty({0}, options).set_(storage, first, {count}, {1}).cpu();
    data_.write(static_cast<const char*>(bytes.const_data_ptr()), count);
  }

  Origins& origins_;
  std::ofstream data_;
  Numbering<const Site*> sites_;
  Numbering<const Tape*> births_;
  Numbering<const c10::StorageImpl*> storage_numbers_;
  Json storages_ = Json::array();
  std::vector<int64_t> starts_;
  int64_t size_ = 0;
};

}  // namespace whynan
