// Reading tensors: is one finite, and how large is it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <limits>
#include <span>
#include <vector>

namespace whynan {

using Tensors = std::vector<at::Tensor>;
using Values = std::span<const c10::IValue>;

// A dense tensor with real memory behind it.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_meta() &&
         !tensor.is_nested() && !tensor.is_quantized() && !tensor._is_zerotensor();
}

inline bool is_readable(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.is_floating_point();
}

inline bool is_trainable(const at::Tensor& tensor) {
  return tensor.requires_grad() && !tensor.is_view() && tensor.is_leaf();
}

inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Made by `from_blob`, so the program may free or refill the memory at any time.
inline bool is_borrowed(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.numel() && !tensor.storage().data_ptr().get_context();
}

inline at::Tensor copy_of(const at::Tensor& tensor) {
  c10::NoGradGuard no_grad;
  return tensor.clone();
}

template <typename Visit>
void for_each_tensor(Values values, const Visit& visit) {
  for (const auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      visit(value.toTensor());
    } else if (value.isList() && !value.isIntList()) {
      for_each_tensor(Values(value.toListRef()), visit);
    }
  }
}

template <typename Test>
bool any_tensor(Values values, const Test& test) {
  bool found = false;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found = found || test(tensor); });
  return found;
}

// For a small tensor, a trip through the dispatcher would cost more than the sum itself.
inline double small_norm(const at::Tensor& tensor) {
  constexpr int64_t kLanes = 16;  // independent sums, which the compiler turns into vector instructions
  const auto* values = static_cast<const float*>(tensor.const_data_ptr());
  const int64_t count = tensor.numel();
  float sums[kLanes] = {};
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += values[done + lane] * values[done + lane];
  }
  double total = 0;
  for (; done < count; ++done) total += values[done] * values[done];
  for (float sum : sums) total += sum;
  return std::sqrt(total);
}

// A sum of squares overflows long before the values do.
inline double exact_norm(const at::Tensor& tensor) {
  if (!at::isfinite(tensor).all().item<bool>()) return std::numeric_limits<double>::quiet_NaN();
  return std::min(tensor.to(at::kDouble).norm().item<double>(), std::numeric_limits<double>::max());
}

// Each tensor's norm, with one read from an accelerator. It is finite exactly when the tensor is.
inline std::vector<double> norms(const Tensors& tensors) {
  constexpr int64_t kSmall = 1 << 16;
  c10::NoGradGuard no_grad;
  std::vector<double> found(tensors.size());
  Tensors pending;
  std::vector<size_t> positions;
  const auto values = [&](size_t i) { return tensors[i].is_sparse() ? tensors[i]._values() : tensors[i]; };
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto tensor = values(i);
    if (!is_readable(tensor)) continue;
    if (tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.numel() <= kSmall &&
        tensor.is_non_overlapping_and_dense()) {
      found[i] = small_norm(tensor);
    } else {
      const auto norm = (tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor).norm();
      pending.push_back(pending.empty() ? norm : norm.to(pending[0].device()));
      positions.push_back(i);
    }
  }
  if (!pending.empty()) {
    const auto read = at::stack(pending).cpu().to(at::kDouble);
    for (size_t i = 0; i < positions.size(); ++i) found[positions[i]] = read.const_data_ptr<double>()[i];
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!std::isfinite(found[i])) found[i] = exact_norm(values(i));
  }
  return found;
}

inline bool is_finite(const at::Tensor& tensor) {
  return !is_readable(tensor) || std::isfinite(norms({tensor})[0]);
}

inline double total_norm(const std::vector<double>& norms) {
  double total = 0;
  for (double norm : norms) total = std::hypot(total, norm);
  return total;
}

}  // namespace whynan
