"""Every use of a private PyTorch name. `tests/test_internals.py` fails clearly when one moves."""

import contextlib
import datetime
import functools
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
import torch._dynamo.eval_frame as eval_frame
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import TorchDynamoException, TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._guards import TracingContext
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.exc import OperatorIssue
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import _symbolic_trace
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.weak import WeakIdKeyDictionary

from .memory import raise_if_out_of_memory

OptimizedModule = eval_frame.OptimizedModule
DynamoFailure = TorchDynamoException
TracedCallFailure = TorchRuntimeError
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
COMPILED_CALL = "_compiled_call_impl"
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
NATIVE_ATTENTION = torch._native_multi_head_attention
NATIVE_ENCODER_LAYER = torch._transformer_encoder_layer_fwd
flash_attention_on_cpu = torch._scaled_dot_product_flash_attention_for_cpu
autocast_disabled = torch._C._DisableAutocast
dynamo_settings = torch._dynamo.config.patch  # type: ignore[attr-defined]
real_tensors = _disable_current_modes
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
_NO_ADDRESS = 256
_WRAPPING = threading.RLock()
_KEPT = threading.local()
_WRAPPED_WEIGHTS = WeakIdKeyDictionary()

# Cheap forms of what each launch does. Inductor's generated code uses the same ones.

_guards: Any = torch._C._dynamo.guards
profiler_range = torch._C._profiler._RecordFunctionFast
is_profiling = torch._C._autograd._profiler_enabled
restrided = _guards._reinterpret_tensor
empty_strided_on_current_gpu = _guards._empty_strided_cuda
empty_strided_on_cpu = _guards._empty_strided_cpu
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # CPU builds lack it.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch, where the dtypes and layouts allow."""
    if targets:
        torch._foreach_copy_(targets, sources)


def is_weight(example: object) -> bool:
    """Whether Dynamo has found one of a graph's inputs among a module's parameters and buffers."""
    is_found = isinstance(example, torch.nn.Parameter) or hasattr(example, "_dynamo_static_input_type")
    return is_found or (isinstance(example, Tensor) and example in _WRAPPED_WEIGHTS)


def count_as_weights(parts: Sequence[Tensor]) -> None:
    """For the tensors that a weight wraps, which Dynamo does not mark."""
    _WRAPPED_WEIGHTS.update((each, True) for each in parts)


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether other tensors have the same sizes, strides, dtypes and devices as these."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def leave_pool(device: torch.device, pool: Any) -> None:
    """After a capture has failed, some versions' allocator still takes it to be under way."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


# Several ranks.


def group_timeout(group: Any) -> datetime.timedelta:
    return min(group._get_backend(device).options._timeout for device in group._device_types)


def symmetric_buffer(size: int, device: torch.device) -> Tensor:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.empty(size, dtype=torch.uint8, device=device)


def symmetric_peers(buffer: Tensor, group: Any) -> list[int]:
    """Where this process sees each rank's `symmetric_buffer`. All ranks must ask together."""
    from torch.distributed import _symmetric_memory

    peers: Any = _symmetric_memory.rendezvous(buffer, group)
    # The buffer may be part of a larger allocation, which is the one that is shared.
    return [address + peers.offset for address in peers.buffer_ptrs]


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """From a tensor's first element to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def without_memory(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, message: str
) -> Tensor:
    """A tensor that Dynamo takes for an ordinary one. Any access to its values raises `message`."""
    extent = elements_spanned(shape, strides)
    storage = torch._C._construct_storage_from_data_pointer(
        _NO_ADDRESS, device, max(0, extent) * dtype.itemsize
    )
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
    return tensor


def intercept_conversion(model: torch.nn.Module, convert: Callable[..., Any]) -> None:
    """Makes `.to()` and its relatives call `convert(stock conversion, tensor)` for each tensor."""
    vars(model)["_apply"] = functools.partial(_converted, model, convert)


def _converted(
    model: torch.nn.Module, convert: Callable[..., Any], stock: Any, *args: Any, **kwargs: Any
) -> Any:
    return type(model)._apply(model, functools.partial(convert, stock), *args, **kwargs)


# Operators.


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def has_autocast_rule(target: Any, device_type: str) -> bool:
    key = "AutocastCUDA" if device_type == "cuda" else "AutocastCPU"
    return torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in target._schema.arguments}


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator call's arguments by name, in the schema's order, with defaults filled in."""
    defaults = _defaults(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def parameter_types(target: Any) -> list[str]:
    return [str(parameter.type) for parameter in target._schema.arguments]


def written_arguments(node: fx.Node) -> list[fx.Node]:
    target: Any = node.target
    if not is_operator(target) or not target._schema.is_mutable:
        return []
    written: list[fx.Node] = []
    for parameter, value in zip(target._schema.arguments, arguments(node).values(), strict=True):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            fx.map_arg(value, written.append)
    return written


# Tracing.


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Enters the fake mode that belongs to the graph being compiled."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    with mode, enable_python_dispatcher():
        yield


@functools.cache
def let_any_thread_trace() -> None:
    """Without a GPU, the first thread to use fake tensors lends the process a stand-in for CUDA. Once that
    thread has ended, the next trace crashes. So the first is one that never ends."""
    if threading.current_thread() is threading.main_thread() or torch.cuda.is_available():
        return

    def lend() -> None:
        try:
            with FakeTensorMode():
                pass
        finally:
            lent.set()
        threading.Event().wait()

    lent = threading.Event()
    threading.Thread(target=lend, name="fxinject-idle", daemon=True).start()
    lent.wait()


def without_layout_notes() -> contextlib.AbstractContextManager[Any]:
    """`make_fx` notes each tensor's memory format, which is slow and makes it assume that sizes are not 1."""
    return mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *args, **kwargs: None)


def vmap_depth_change(target: Any) -> int | None:
    """For the calls with which a trace enters and leaves `torch.vmap`."""
    changes = {"lazy_load_decompositions": 0, "_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
    is_functorch = str(getattr(target, "__module__", "")).startswith(
        ("torch._functorch", "torch._C._functorch")
    )
    return changes.get(target.__name__) if is_functorch else None


def as_fake(inputs: Sequence[Any]) -> list[Any]:
    """Fake twins of Dynamo's example inputs, with the symbolic sizes that Dynamo gave them."""
    context: Any = TracingContext.get()

    def convert(tensor: Tensor) -> Tensor:
        symbols = context.tensor_to_context.get(tensor)
        source = symbols and symbols.tensor_source
        return context.fake_mode.from_tensor(tensor, symbolic_context=symbols, source=source, trace=False)

    return [convert(each) if isinstance(each, Tensor) else each for each in inputs]


def compute_size(expression: sympy.Expr, known: dict[sympy.Expr, fx.Proxy]) -> Any:
    """Adds the nodes that compute a symbolic size from its symbols."""
    return sympy_interp(PythonReferenceAnalysis, known, expression)


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor)


def has_own_dispatch(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def wrapped_tensors(wrapper: Any) -> list[Tensor]:
    """Those that a tensor subclass says it is made of. Anything else has none."""
    if not is_traceable_wrapper_subclass(wrapper):
        return []
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def wrapper_maker(example: Any) -> Callable[[list[Tensor]], Tensor]:
    """The inverse of `wrapped_tensors`, for tensors that pass Dynamo's guards on `example`."""
    kind, (names, context), layout = (
        type(example),
        example.__tensor_flatten__(),
        (example.shape, example.stride()),
    )
    return lambda parts: kind.__tensor_unflatten__(dict(zip(names, parts, strict=True)), context, *layout)


# The disk.


def cache_folder() -> Path | None:
    """Where PyTorch keeps compiled work; None if that is switched off."""
    return None if torch.compiler.config.force_disable_caches else Path(cache_dir())


def write_atomically(path: Path, data: bytes) -> None:
    from torch._inductor.codecache import write_atomic  # Slow to import, and only a first run needs it.

    write_atomic(str(path), data, make_dirs=True)


def torch_settings() -> str:
    """The global state that Dynamo guards on: gradient mode, autocast, default dtype, TF32 and so on."""
    return _guards.GlobalStateGuard().__getstate__() + str(torch.get_default_device())


# Inductor.


class InductorFailure(Exception):
    """Its own errors have no common type: a missing Triton or C compiler each raise another."""


def compile_with_inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any]
) -> Callable[..., Any]:
    # On meeting an operator that it has no lowering for, Inductor words a log line that prints the arguments
    # recursively. Behind a run of fused operators with residuals, that takes time exponential in the layers.
    with mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target))):
        try:
            return torch._inductor.compile(graph, list(inputs), options=config)
        except Exception as error:
            raise_if_out_of_memory(error)
            raise InductorFailure(f"{type(error).__name__}: {error}") from error


def compile_as_stock(graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None) -> Callable[..., Any]:
    return torch._TorchCompileInductorWrapper(mode, None, None)(graph, list(inputs))


def write_calls_in_inductor(operator: Any, write: Callable[[str, list[str]], list[str]]) -> None:
    """Makes Inductor's code for a call of `operator` the lines `write(result's name, arguments)`.

    That also keeps the call from a debug check which would object to a cache sharing memory with its past.
    """

    def write_call(node: Any, write_line: Callable[[str], None]) -> None:
        for line in write(node.get_name(), [*node.codegen_args(), *node.codegen_kwargs()]):
            write_line(line)

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=write_call)


# Dynamo.


def call_without_compiled_form(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def module_of_call(function: Any) -> Any:
    """The module for which `call_without_compiled_form` gives `function`, if there is one."""
    return function.__self__ if getattr(function, "__func__", None) is torch.nn.Module._call_impl else None


def compiled_call_of(module: torch.nn.Module) -> Any:
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """What `Module.compile` does with the call that it compiles."""
    module._compiled_call_impl = call


def leave_out_of_replicas(kind: type) -> None:
    """`DataParallel` copies a module's attributes, among them a compiled call that leads to the original."""
    stock = torch.nn.Module._replicate_for_data_parallel

    def replicate(module: torch.nn.Module) -> torch.nn.Module:
        if isinstance(vars(replica := stock(module)).get(COMPILED_CALL), kind):
            del vars(replica)[COMPILED_CALL]
        return replica

    torch.nn.Module._replicate_for_data_parallel = replicate  # type: ignore[method-assign, assignment]


def hook_identities(model: torch.nn.Module) -> tuple[int, ...]:
    """Differs after any forward hook has been added or removed."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    tables += [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    return tuple(number for table in tables for number in table)


def original_module(compiled: Any) -> torch.nn.Module:
    return compiled._orig_mod


def _within(converter: Any, around: Callable[[Any, Callable[[], Any]], Any]) -> Callable[..., Any]:
    """Compiles a frame through `around(code, compile)`. That happens under Dynamo's lock, so no other thread
    or backend sees its settings, and a call that needs no compile pays nothing."""

    def convert(frame: Any, *args: Any, **kwargs: Any) -> Any:
        return around(frame.f_code, lambda: converter(frame, *args, **kwargs))

    vars(convert).update(vars(converter), _clone_with_backend=converter._clone_with_backend)
    return convert


def input_reader(
    graph: fx.GraphModule, places: Sequence[int]
) -> Callable[[dict[str, Any]], list[Any]] | None:
    """Fetches some of a graph's inputs from its frame's variables. None if that takes more than lookups."""
    placeholders: Any = graph.graph.find_nodes(op="placeholder")
    sources = [getattr(placeholders[place], "_dynamo_source", None) for place in places]
    names = [each.name if each else "" for each in sources]
    if not all(
        re.fullmatch(r"L(\[('\w+'|-?\d+)\]|\.\w+|(?<=\.size)\(\)|(?<=\.stride)\(\))+", each) for each in names
    ):
        return None
    return eval(f"lambda L: [{', '.join(names)}]", {})


def run_before_guards(compiled: Any, action: Callable[[dict[str, Any]], None]) -> None:
    """Each check of this frame's guards calls `action(variables)`, just after those on global state."""

    def guard(variables: dict[str, Any]) -> bool:
        try:
            action(variables)
        except Exception:  # The variables may hold anything.
            pass
        except BaseException as interrupt:  # Dynamo would take it for a failed guard.
            _KEPT.interrupt = interrupt
        return True

    if compiled.guarded_code:
        guards = compiled.guarded_code.guard_manager
        guards.root.add_lambda_guard(guard, ["fxinject's head start"], None)
        guards.populate_diff_guard_manager()  # The copy that `skip_guard_eval_unsafe` checks.


def raise_kept_interrupt() -> None:
    if interrupt := vars(_KEPT).pop("interrupt", None):
        raise interrupt


def drop_guards_on_idle_hooks() -> None:
    """Six empty tables a module take half of the guards' time. For a graph that never turns gradients on."""
    guards = TracingContext.get().guards_context.dynamo_guards.inner
    empty = {each.name: each for each in guards if each.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT"}
    for name, guard in empty.items():
        describes_no_hook = name.endswith("_with_kwargs") and name.removesuffix("_with_kwargs") in empty
        is_backward = name.endswith(("._backward_hooks", "._backward_pre_hooks"))
        if describes_no_hook or (is_backward and not torch.is_grad_enabled()):
            guards.discard(guard)


def ends_in_a_break(graph: fx.GraphModule) -> bool:
    return getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)


def eagerly_this_once() -> Any:
    """In place of a compiled frame: it runs in Python with all that it calls, and is traced next time."""
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


def skip_causal_mask_detection(applies: Callable[[], bool]) -> None:
    """PyTorch's encoder and decoder stacks compare their mask with a causal one on the host, only to pass a
    hint. That breaks the graph, and Dynamo then leaves all of PyTorch's own layers to Python."""
    layers: Any = torch.nn.modules.transformer
    stock, applies = layers._detect_is_causal_mask, torch.compiler.assume_constant_result(applies)

    def detect(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True if applies() else stock(mask, is_causal, size)

    layers._detect_is_causal_mask = detect


def python_side_effects() -> list[tuple[str, str]]:
    """What the frame being compiled changes: each object's expression, with the attribute if it sets one."""
    output: Any = InstructionTranslator.current_tx().output
    effects, found = output.side_effects, []
    for variable in effects._get_modified_vars():
        if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            stores = effects.store_attr_mutations.get(variable, {"": None})
            for name, new in stores.items():
                restored = (
                    new
                    and new.is_python_constant()
                    and new.as_python_constant() is getattr(getattr(variable, "value", None), name, ...)
                )
                found += [] if restored else [(variable.source.name, name)]
    return found + [("the state of `random`", "")] * bool(output.random_calls)


def _shape_environment() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def conditions_on(symbols: Collection[sympy.Symbol]) -> list[sympy.Basic]:
    """What the graph being compiled assumes about these sizes."""
    sizes = _shape_environment()
    guards = (sizes.replace(guard.expr) for guard in sizes.guards)
    ranges = {each: sizes.var_to_range[each] for each in symbols}
    limits = [each >= ends.lower for each, ends in ranges.items()]
    limits += [each <= ends.upper for each, ends in ranges.items() if ends.upper.is_Integer]
    return [*limits, *(each for each in guards if not each.free_symbols.isdisjoint(symbols))]


def as_function(conditions: list[sympy.Basic]) -> Callable[[dict[str, int]], bool]:
    """A test of whether sizes, given by their symbols' names, meet all the conditions."""
    terms = ["True", *(f"({PythonPrinter().doprint(each)})" for each in conditions)]
    code = compile(" and ".join(terms), "<sizes>", "eval")
    return lambda sizes: eval(code, dict(SYMPY_INTERP), sizes)


def size_assumptions() -> str:
    """All that the graph being compiled assumes about its sizes so far."""
    sizes = _shape_environment()
    return repr(([guard.expr for guard in sizes.guards], sizes.replacements, sizes.var_to_range))


def has_usual_stance() -> bool:
    """False under a `torch.compiler.set_stance` that would run a frame eagerly or on another backend."""
    return eval_frame._stance.backend is None and eval_frame._stance.stance in (
        "default",
        "fail_on_recompile",
    )


def size_carrier(size: int, varies: bool) -> Tensor:
    """Brings a size into a frame as its `shape[0]`. If it `varies`, the first trace is already symbolic."""
    carrier = torch.empty(size, device="meta")
    if varies:
        torch._dynamo.maybe_mark_dynamic(carrier, 0)
    return carrier


def _compile_inner_frames_again() -> None:
    """A `fullgraph` call switches that off for the whole process, and then puts back what it found. Two that
    overlap in threads would leave it off, and nothing after a graph break would ever be compiled."""
    frames: Any = eval_frame
    frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)


@contextlib.contextmanager
def unaffected_by_other_threads_traces() -> Iterator[None]:
    """A compiled function refuses to run while any thread is inside an FX trace, as each compile is for a
    while. One that is made in the block refuses only in the tracing thread."""
    with _WRAPPING:
        stock = _symbolic_trace.is_fx_symbolic_tracing

        def is_tracing() -> bool:
            modes = torch.overrides._get_current_function_mode_stack() if stock() else ()
            return any(isinstance(each, proxy_tensor.TorchFunctionMetadataMode) for each in modes)

        with mock.patch.object(_symbolic_trace, "is_fx_symbolic_tracing", is_tracing):
            yield


class CompileCall(NamedTuple):
    """One call of `torch.compile`, caught before it wraps its model or function."""

    context: Any
    wrapper: Any

    @property
    def backend(self) -> Any:
        return self.wrapper.compiler_fn

    @property
    def backend_arguments(self) -> dict[str, Any]:
        return self.wrapper.kwargs

    @property
    def flags(self) -> dict[str, Any]:
        return {"dynamic": self.wrapper.dynamic, "fullgraph": self.context.fullgraph}

    def around_each_call(self, enter: Callable[[], Callable[[], None]]) -> None:
        """`enter` returns what to do when the call ends."""
        self.context.enter_exit_hooks.append(enter)

    def adopt(
        self, backend: Any, around_compiling: Callable[..., Any], after_each_call: Callable[[], None]
    ) -> None:
        self.wrapper.compiler_fn, self.wrapper.kwargs = backend, {}
        callback = self.context.callback
        callback._torchdynamo_orig_backend = _within(callback._torchdynamo_orig_backend, around_compiling)
        self.around_each_call(lambda: after_each_call)
        if self.context.fullgraph and hasattr(eval_frame, "set_eval_frame_override"):
            self.around_each_call(lambda: _compile_inner_frames_again)
        self.around_each_call(lambda: raise_kept_interrupt)


def intercept_compile(handle: Callable[[CompileCall, Any, Callable[[Any], Any]], Any]) -> None:
    """Routes `torch.compile` through `handle(call, target, stock)`; `stock(target)` is the usual result.

    PyTorch shows a backend only graphs, never the module, so there is no supported way to reach `generate`.
    """
    stock = eval_frame._TorchDynamoContext.__call__

    def intercepted(context: Any, target: Any) -> Any:
        wrapper = eval_frame.innermost_backend(context.callback)
        if not isinstance(wrapper, torch._TorchCompileWrapper):
            return stock(context, target)
        return handle(CompileCall(context, wrapper), target, lambda target: stock(context, target))

    eval_frame._TorchDynamoContext.__call__ = intercepted  # type: ignore[method-assign, assignment]
