"""What the recorder must know about a PyTorch function, worked out once from its name."""

from __future__ import annotations

import re
from typing import Any

ORDINARY = 1 << 0  # none of the flags below
IGNORED = 1 << 1  # tells a fact about a tensor, and computes nothing
WRITES = 1 << 2  # changes its first argument
OVERWRITES = 1 << 3  # and does not read it first
RANDOM = 1 << 4
VIEW = 1 << 5  # may return an alias of its first argument
BACKWARD = 1 << 6
READS_OUT = 1 << 7  # hands a tensor's value to Python
NORMALIZES = 1 << 8  # updates running statistics
LOSS = 1 << 9
ALLOCATES = 1 << 10
TESTS = 1 << 11  # asks whether a tensor is finite
ENABLES_GRAD = 1 << 12
OPAQUE = 1 << 13  # runs Python that is not recorded, and is run again as a whole
SWAPS_DATA = 1 << 14
COLLECTIVE = 1 << 15
SHARES_MEMORY = 1 << 16  # with a NumPy array, or with a kernel that is given its pointer
RECEIVES = 1 << 17  # a collective that fills its first argument from other processes
CLEARS = 1 << 18  # a `zero_grad`
FUSED = 1 << 19  # an opaque call that takes another path under any function mode
WHOLE = 1 << 20  # a model's call, which is recorded op by op only after a trip
ASSERTS = 1 << 21  # on a GPU, its kernel meets a NaN with an assert that ends the CUDA context
COMPILED = 1 << 22  # an opaque call of `torch.compile`'s, whose source is what runs again
PICKS = 1 << 23  # reads or writes only some elements of its first argument, however large that is
LAUNCH = 1 << 24  # an opaque call of a Triton kernel, which puts its results into its arguments
CHECKPOINT = 1 << 25  # opens an activation checkpoint, which the next call of the same function closes

_BY_NAME = {
    IGNORED: (
        "size dim ndim shape dtype device layout numel nelement stride element_size storage_offset names requires_grad "
        "grad_fn grad_dtype retains_grad output_nr itemsize nbytes get_device untyped_storage storage _typed_storage "
        "_version _base _cdata _backward_hooks _grad_fn _post_accumulate_grad_hooks ndimension has_names __len__ "
        "__hash__ __repr__ __reduce_ex__ __dir__ __dlpack__ __dlpack_device__ __cuda_array_interface__ "
        "_set_grad_enabled result_type share_memory_ record_stream register_post_accumulate_grad_hook _is_view "
        "_has_compatible_shallow_copy_type _parse_to _record_function_enter_new _record_function_exit"
    ),
    VIEW: (
        "data detach view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t T mT H mH transpose permute "
        "movedim swapaxes expand expand_as narrow select __getitem__ split chunk unbind diagonal as_strided unfold "
        "contiguous real imag view_as_real ravel"
    ),
    OVERWRITES: "copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ constant_ kaiming_uniform_",
    PICKS: (
        "__getitem__ __setitem__ index_select gather take take_along_dim embedding index_put_ index_copy_ index_add_ "
        "index_fill_ index_reduce_ scatter_ scatter_add_ scatter_reduce_ put_ fill_diagonal_"
    ),
    BACKWARD: "backward",
    READS_OUT: "item tolist numpy __array__ __bool__ __float__ __int__ __index__ __format__ is_nonzero equal allclose",
    SHARES_MEMORY: "numpy data_ptr",
    NORMALIZES: "batch_norm instance_norm",
    ALLOCATES: "empty empty_like new_empty empty_strided new_empty_strided",
    ASSERTS: "binary_cross_entropy multinomial bernoulli",
    TESTS: "isnan isinf isfinite",
    ENABLES_GRAD: "requires_grad_",
    LOSS: "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div",
}
_RANDOM = re.compile(
    "rand|dropout|normal(?!ize)|uniform|bernoulli|nomial|poisson$|gumbel|rrelu|lstm|gru|rnn_|attention|exponential"
    "|cauchy|geometric|standard_gamma|dirichlet|fractional"
)
_IN_PLACE_OPERATOR = re.compile("__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|matmul))__")
_SETTERS = {"data": SWAPS_DATA, "requires_grad": ENABLES_GRAD, "grad": 0}


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        return getattr(descriptor, "__name__", None) or getattr(getattr(descriptor, "fget", None), "__name__", "")
    return name.partition(".")[0]


def classify(func: Any) -> int:
    name, module = name_of(func), getattr(func, "__module__", None) or ""
    if getattr(func, "__name__", "") == "__set__":
        return _SETTERS.get(name, IGNORED)
    if module.startswith("torch.distributed") or "c10d" in module or "c10d" in getattr(func, "namespace", ""):
        return COLLECTIVE | (RECEIVES if re.search("all_reduce|gather|scatter|recv|broadcast|all_to_all", name) else 0)
    if name == "grad" and module == "torch.autograd":
        return BACKWARD
    flags = sum(flag for flag, names in _BY_NAME.items() if name in names.split())
    if name.startswith("is_") and not flags:
        return IGNORED
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    if in_place or _IN_PLACE_OPERATOR.fullmatch(name):
        flags |= WRITES
    if _RANDOM.search(name):
        flags |= RANDOM
    return flags | LOSS if name.endswith("_loss") else flags
