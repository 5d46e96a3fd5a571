"""Every use of JAX's private API.

Whatever JAX computes outside a trace, it computes by running a compiled jaxpr: a jitted function, a `jnp` function or
a single primitive. `tap` reports those runs. It leaves their arithmetic alone, so that results keep their bits.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, Protocol

import jax
from jax._src import api, config, core, distributed, mesh, pjit, source_info_util, stages, tree_util
from jax._src.array import ArrayImpl
from jax._src.export import _export
from jax._src.interpreters import pxla
from jax._src.lib import _jax, jax_jit, xla_client
from jax.extend.core import ClosedJaxpr  # since JAX 0.12, another name for Jaxpr

from whynan.runtime.adapter import Adapter

Program = Any  # a ClosedJaxpr
Frame = tuple[CodeType, int]

__all__ = ["ArrayImpl"]

_ANNOUNCED = " (announced)"  # a name of its own gives a run its own entry in the C++ cache
_TRACING = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")
_ARGUMENTS = getattr(tree_util, "tracing_registry", tree_util.default_registry)  # it has its own since JAX 0.10

current_source = source_info_util.current  # gives the traceback and name stack that an equation made now would get
no_source = source_info_util.new_source_info

Copies = dict[
    int, Any
]  # of the inputs that a run consumes, by the id of each: its values, or a function that gives them
Run = Callable[..., Sequence[Any]]  # a compiled program, from flat inputs to flat outputs


class Listener(Protocol):
    def before_donation(
        self, program: Program, run: Run, inputs: Sequence[Any], donated: Sequence[bool]
    ) -> Copies | None:
        """A run is about to consume some of its inputs. With None, its later runs may not be announced."""

    def on_call(self, program: Program, inputs: Sequence[Any], outputs: Sequence[Any], copies: Copies | None) -> None:
        """A run has been dispatched."""

    def before_read(self, array: Any) -> None:
        """An array is about to be pickled or fetched. NumPy reads one that is on a CPU without this."""


class _Latest(threading.local):
    """What one hook leaves for the next, within a single call."""

    compiled: tuple[Any, Callable[[], Program]] | None = None
    result: tuple[Program, Sequence[Any]] | None = None


_latest = _Latest()
# What was exported, by its StableHLO, since that is all that survives serialization.
_exports: collections.deque[tuple[int, Program]] = collections.deque(maxlen=16)


class _Tagged:
    """Wraps a function's result tree in JAX's C++ cache, which is the only way to learn there which jaxpr ran."""

    def __init__(self, tag: tuple[Callable[[], Program], Any], leaves: Sequence[Any]) -> None:
        self.tag = tag
        self.leaves = leaves


def _untag(tag: tuple[Callable[[], Program], Any], leaves: Sequence[Any]) -> Any:
    program, tree = tag
    _latest.result = program(), leaves
    return tree.unflatten(leaves)


jax.tree_util.register_pytree_node(_Tagged, lambda tagged: (tagged.leaves, tagged.tag), _untag)


def tap(adapter: Adapter, listener: Listener) -> None:
    """Report every run to `listener`, until the adapter is removed."""
    _check_layout()
    listen = listener.on_call
    run_slowly, fast_path = pjit._pjit_call_impl_python, pjit._get_fastpath_data
    programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()

    def first_run(*inputs: Any, jaxpr: Program, **params: Any) -> Any:
        donated, name = params["donated_invars"], params["name"]
        if name.endswith(_ANNOUNCED):
            return run_slowly(*inputs, jaxpr=jaxpr, **params | {"name": name.removesuffix(_ANNOUNCED)})
        run = functools.partial(pjit._pjit_call_impl, jaxpr=jaxpr, **params | {"name": name + _ANNOUNCED})
        copies = listener.before_donation(jaxpr, run, inputs, donated) if any(donated) else None
        if copies is not None:
            outputs = run(*inputs)
            listen(jaxpr, inputs, outputs, copies)
            return outputs, None, None, []  # with no executable to cache, JAX comes here for every call
        result = run_slowly(*inputs, jaxpr=jaxpr, **params)
        listen(jaxpr, inputs, result[0], None)
        # A jaxpr that is bound as a primitive is the weak key of its own cache entry.
        is_key = sys._getframe(1).f_code.co_name == "call_impl_cache_miss"
        _latest.compiled = result[1], weakref.ref(jaxpr) if is_key else lambda: jaxpr
        return result

    def tagged_fast_path(executable: Any, tree: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        data = fast_path(executable, tree, inputs, outputs, *rest)
        compiled, _latest.compiled = _latest.compiled, None
        if data is None or compiled is None or compiled[0] is not executable:
            return data
        _, tagged = tree_util.dispatch_registry.flatten(_Tagged((compiled[1], tree), outputs), None)
        return data._replace(out_pytree_def=tagged)

    def later_run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any) -> None:
        result, _latest.result = _latest.result, None
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
            api._nan_check_posthook(function, args, kwargs, returned)
        if result is not None:
            listen(result[0], _flatten(function, args, kwargs), result[1], None)

    def lower_ahead(lower: Callable[..., Any], traced: Any, *args: Any, **kwargs: Any) -> Any:
        lowered = lower(traced, *args, **kwargs)
        programs[lowered] = traced.jaxpr
        return lowered

    def compile_ahead(compile_lowered: Callable[..., Any], lowered: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_lowered(lowered, *args, **kwargs)
        if lowered in programs:
            programs[compiled] = programs[lowered]
        return compiled

    def run_ahead(call_compiled: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiled not in programs:
            return call_compiled(compiled, *args, **kwargs)
        program, inputs = programs[compiled], jax.tree.leaves((args, kwargs))
        donated = [info.donated for info in jax.tree.leaves(compiled.args_info)]
        run = functools.partial(_run_compiled, compiled)
        copies = listener.before_donation(program, run, inputs, donated) if any(donated) else None
        returned = call_compiled(compiled, *args, **kwargs)
        listen(program, inputs, jax.tree.leaves(returned), copies)
        return returned

    def export(export_lowered: Callable[..., Any], lowered: Any, *args: Any, **kwargs: Any) -> Any:
        exported = export_lowered(lowered, *args, **kwargs)
        if lowered in programs:
            _exports.append((hash(bytes(exported.mlir_module_serialized)), programs[lowered]))
        return exported

    def read(original: Callable[..., Any], array: Any, *args: Any, **kwargs: Any) -> Any:
        listener.before_read(array)
        return original(array, *args, **kwargs)

    for name in ("__array__", "__reduce__", "tolist"):
        adapter.wrap(ArrayImpl, name, read)
    hook = api._post_hook_state
    adapter.wrap(_export, "_export_lowered", export)
    adapter.on_remove(_forget_fast_paths)
    adapter.patch(config, "no_tracing", _OnlyRealTracing(config.no_tracing))
    adapter.patch(pjit, "_pjit_call_impl_python", first_run)
    adapter.patch(pjit, "_get_fastpath_data", tagged_fast_path)
    adapter.wrap(stages.Traced, "lower", lower_ahead)
    adapter.wrap(stages.Lowered, "compile", compile_ahead)
    adapter.wrap(stages.Compiled, "__call__", run_ahead)
    # JAX has one hook, and sets it whenever jax_debug_nans changes. It now gets ours whatever it asks for.
    adapter.on_remove(_give_hook_back)
    adapter.patch(api, "_post_hook_state", _FixedHook())
    hook.set_global(later_run)
    hook.set_local(config.config_ext.unset)  # `jnp.var` and others leave a None behind, which would hide ours
    _forget_fast_paths()


def _run_compiled(compiled: Any, *inputs: Any) -> Sequence[Any]:
    """It leaves out the program's own pytree classes."""
    return compiled._params.executable.call(*compiled._params.const_args, *inputs)


def _check_layout() -> None:
    """A hook that does not fit would break the program, so refuse before setting any."""
    expected = {
        pjit._pjit_call_impl_python: ("jaxpr", "donated_invars", "name"),
        pjit._get_fastpath_data: ("executable", "out_tree", "args_flat", "out_flat", "const_args"),
    }
    for function, names in expected.items():
        if missing := set(names) - set(inspect.signature(function).parameters):
            raise TypeError(f"{function.__name__} takes no {min(missing)}")


class _OnlyRealTracing:
    """JAX takes a miss in its C++ cache for tracing, and `tap` causes such misses. It tests again where it traces."""

    def __init__(self, option: Any) -> None:
        self._option = option

    @property
    def value(self) -> bool:
        return self._option.value and sys._getframe(1).f_code.co_name != "cache_miss"

    def __call__(self, *args: Any) -> Any:
        return self._option(*args)


class _FixedHook:
    def set_global(self, hook: object) -> None:
        pass

    set_local = set_global


def _give_hook_back() -> None:
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        api._post_hook_state.set_local(api._nan_check_posthook)
    api._update_debug_special_global(None)


def _forget_fast_paths() -> None:
    """The next call of each function goes through Python again. Nothing is traced or compiled again for this."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()
    _jax.PjitFunctionCache.clear_all()


def _flatten(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    info = getattr(function, "_jit_info", None)
    if info is None:
        return args
    statics = info.static_argnums, info.static_argnames
    return jax_jit.parse_arguments(args, tuple(kwargs.values()), tuple(kwargs), *statics, _ARGUMENTS)[1]


def replace_contents(array: Any, values: Any) -> None:
    """Make an array that the program already holds stand for the values of a NumPy array: this process's part of it."""
    array = getattr(array, "_base_array", array)  # of random keys
    values = values.astype(array.dtype)  # always a copy, which JAX may use in place
    if not array.is_fully_addressable:  # `device_put` would compare the processes' values
        fitted = jax.make_array_from_process_local_data(array.sharding, values, array.shape)
    else:
        fitted = jax.device_put(values, array.sharding if array.committed else None)
    if fitted.weak_type != array.weak_type:
        fitted = jax.lax.convert_element_type_p.bind(fitted, new_dtype=array.dtype, weak_type=True, sharding=None)
    array._replace_with(fitted)


@functools.partial(jax.jit, donate_argnums=0)
def free(array: Any) -> Any:
    """Give up an array's memory, by donating it. JAX 0.12 would not replace the contents of one that was deleted."""
    return array + array


def all_processes_reach(name: str, seconds: int) -> bool:
    """Wait for the others at JAX's coordination service, which leaves the program's collectives alone."""
    try:
        distributed.global_state.client.wait_at_barrier(f"whynan/{name}", 1000 * seconds)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def copy_on_device(arrays: Sequence[Any]) -> list[Any]:
    """Buffers of their own with the same placement, made without compiling anything."""
    bits = [array if isinstance(array, ArrayImpl) else array._base_array for array in arrays]  # of random keys
    semantics = [xla_client.ArrayCopySemantics.ALWAYS_COPY] * len(bits)
    with jax.transfer_guard("allow"):
        copies = pxla.shard_args([array.sharding for array in bits], [None] * len(bits), semantics, bits)
    pairs = zip(arrays, copies, strict=True)
    return [copy if isinstance(array, ArrayImpl) else type(array)(array._impl, copy) for array, copy in pairs]


def frames(source: Any) -> tuple[Frame, ...]:
    """Innermost first, and in a jaxpr only as far out as the function that was traced.

    JAX 0.8 keeps more, but a trace is cached, so those belong to whichever call came first.
    """
    kept = zip(*source.traceback.raw_frames(), strict=True) if source.traceback else ()
    return tuple(itertools.takewhile(lambda frame: frame[0].co_name not in _TRACING, kept))


def derivatives(source: Any) -> tuple[str, ...]:
    """The "jvp" and "transpose" transforms in force, outermost first."""
    stack = source.name_stack.stack
    if not stack:
        return ()
    return tuple(e.name for e in stack if type(e) is source_info_util.Transform and e.name in ("jvp", "transpose"))


def scopes(source: Any) -> tuple[str, ...]:
    return tuple(entry.name for entry in source.name_stack.stack if type(entry) is source_info_util.Scope)


def as_if_at(source: Any) -> contextlib.AbstractContextManager[Any]:
    """Give new equations the source of an old one."""
    stack = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=stack)


def defined_in(program: Program) -> str:
    """The file of the function that was traced."""
    return program.jaxpr.debug_info.func_filename or "<unknown>"


def argument_names(program: Program) -> Sequence[str]:
    return program.jaxpr.debug_info.safe_arg_names(len(program.in_avals))


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Step out of the program's transforms, mesh and checks, to do work of our own."""
    with (
        core.eval_context(),
        source_info_util.set_name_stack(source_info_util.NameStack()),
        mesh.use_abstract_mesh(mesh.empty_abstract_mesh),
        pjit._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.log_compiles(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
    ):
        yield


def device_order(array: Any) -> tuple[Any, ...]:
    """Arrays can go into one computation only if this is the same for them all."""
    return array.sharding._device_assignment


def nested(eqn: Any) -> list[Any]:
    """The jaxprs inside an equation."""
    program = exported_by(eqn)
    return [program.jaxpr] if program else list(core.jaxprs_in_params(eqn.params))


def calls_exported(eqn: Any) -> bool:
    return eqn.primitive is _export.call_exported_p


def exported_by(eqn: Any) -> Program | None:
    """What an equation calls, if that was exported while whynan watched."""
    if not calls_exported(eqn):
        return None
    return dict(_exports).get(hash(bytes(eqn.params["exported"].mlir_module_serialized)))


def with_sizes(value: Any, sizes: Mapping[str, int]) -> Any:
    """An equation's parameter, with numbers for the symbolic dimensions in it."""
    if type(value) in (tuple, list):
        return type(value)(with_sizes(item, sizes) for item in value)
    return int(value._evaluate(sizes)) if jax.export.is_symbolic_dim(value) else value


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many it carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def mapped_axes(params: Mapping[str, Any]) -> frozenset[str]:
    """The mesh axes that a `shard_map` splits its operands over."""
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def binder(primitive: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
    """Apply a primitive with an equation's parameters."""
    bound = primitive.get_bind_params(params)
    functions, keywords = bound if isinstance(bound, tuple) else ((), bound)  # a pair in JAX 0.8
    return functools.partial(primitive.bind, *functions, **keywords)


def closed(jaxpr: Any) -> Program:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def is_same_function(one: Program, other: Program) -> bool:
    """JAX traces a function again when a weakly typed argument, such as an initial 0.0, comes back with a dtype."""
    return one is other or one.jaxpr.debug_info.func_src_info == other.jaxpr.debug_info.func_src_info


def call_again(program: Program, inputs: Sequence[Any]) -> Sequence[Any]:
    with core.eval_context(), jax.no_tracing(False):
        return jitted(program)(*inputs)


@functools.lru_cache(maxsize=4)
def jitted(program: Program) -> Callable[..., Any]:
    return jax.jit(core.jaxpr_as_fun(program))
