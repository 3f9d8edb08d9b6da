"""The entry point, and how a call of `torch.compile` comes to use the compiler."""

import contextvars
import dataclasses
import functools
import logging
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .compiler import Compiler
from .frames import module_behind, with_own_frame
from .garbage import no_collection
from .head_start import compile_with_head_start
from .hollow_models import release
from .memory import raise_if_out_of_memory
from .module import CompiledModule, take_over_generate
from .narrow_weights import enter_compiled_call, prepare_model, require_format
from .options import parse_options
from .parallel.agreement import in_step
from .parallel.joining import place
from .parallel.shards import part_of
from .progress import stage
from .report import Report, combined, record
from .tally import Tally
from .torch_internals import (
    CompileCall,
    DynamoFailure,
    OptimizedModule,
    TracedCallFailure,
    dynamo_settings,
    eagerly_this_once,
    intercept_compile,
    let_any_thread_trace,
    module_of_call,
    original_module,
    skip_causal_mask_detection,
    unaffected_by_other_threads_traces,
)

log = logging.getLogger(__name__)

_DYNAMO_SETTINGS = {
    # Past the stock limit of 8, which a few generate() calls reach, new shapes would run unfused.
    "recompile_limit": 256,
    # Epsilons and scales belong in formulas; otherwise Dynamo may pass them in as tensors.
    "specialize_float": True,
    # Without these, a hook added later or a weight replaced through `.data` goes unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
}


_TRACING = contextvars.ContextVar("tracing", default=False)


def _is_tracing() -> bool:
    return _TRACING.get()


def _compile_frame(
    compiler: Compiler, fullgraph: bool, code: types.CodeType, compile_it: Callable[[], Any]
) -> Any:
    let_any_thread_trace()
    compiler.tally.frames.add(id(code))
    may_run_eagerly = not (fullgraph or compiler.team)  # Split weights cannot be read eagerly.
    # Compiled by itself, it may call itself, or take the getter of one property for another's.
    if code.co_name == "__torch_function__" and not fullgraph:
        return eagerly_this_once()
    token = _TRACING.set(True)
    try:
        # A trace keeps nearly all that it makes, so collecting garbage meanwhile costs a fifth of its time.
        with dynamo_settings(_DYNAMO_SETTINGS), no_collection(), stage("tracing the model"):
            return compile_with_head_start(compile_it)
    except TracedCallFailure as error:  # Nearly always bad input, for which eager's error is the clear one.
        if not may_run_eagerly:
            raise
        log.warning("An operator refused its inputs during tracing, so this call runs eagerly.")
        log.debug("the trace's error: %s", error)
        return eagerly_this_once()
    except DynamoFailure as error:
        raise_if_out_of_memory(error)
        raise
    finally:
        _TRACING.reset(token)


def _compiler_for(mode: str | None = None, options: Any = None) -> Compiler:
    return Compiler(parse_options(mode, options), mode=mode)


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any], **arguments: Any) -> Callable[..., Any]:
    """What the name "fxinject" stands for."""
    return _compiler_for(**arguments)(graph, inputs)


def _prepare(model: torch.nn.Module, compiler: Compiler) -> None:
    """For the options under which weights become hollow."""
    options = compiler.options
    require_format(model, options.weights, part_of)
    if options.weights and not compiler.team:  # A single layer leaves nothing for Inductor or a replay.
        for_layers = dataclasses.replace(options, inductor=False, replay=False)
        prepare_model(model, dataclasses.replace(compiler, options=for_layers, tally=Tally(warns=False)))
    elif not compiler.team:
        release(model)
    if options.tensor_parallel is not False:
        place(model, options.tensor_parallel, compiler)


def _on_compile(call: CompileCall, target: Any, stock: Callable[[Any], Any]) -> Any:
    if call.backend is compile_graph:
        compiler = _compiler_for(**call.backend_arguments)
    elif isinstance(call.backend, Compiler):
        compiler = call.backend
    else:
        return stock(target)
    around_compiling = functools.partial(_compile_frame, compiler, call.flags["fullgraph"])
    call.adopt(compiler, around_compiling, compiler.tally.after_call)
    if compiler.options.weights:
        call.around_each_call(enter_compiled_call)
    if isinstance(target, OptimizedModule):  # Compiled before, as when a notebook cell runs again.
        target = original_module(target)
    with unaffected_by_other_threads_traces():
        compiled = stock(target)
    model = target if isinstance(target, torch.nn.Module) else module_of_call(target)
    owner = getattr(target, "__self__", model)  # As for `torch.compile(model.forward)`.
    if isinstance(owner, torch.nn.Module):
        _prepare(owner, compiler)
    if model is target:
        return CompiledModule.take_over(compiled, compiler, call.flags)
    if compiler.team and not compiler.generates:  # `generate` checks once, for all of its calls.
        compiled = in_step(compiled, compiler.team, module_behind(target) if model is None else model)
    if model is not None:  # `model.compile()`
        take_over_generate(model, compiled, compiler, call.flags)
    return compiled


intercept_compile(_on_compile)
skip_causal_mask_detection(_is_tracing)


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Compiles and runs one call of `model`, and reports what was fused and what was left."""
    with record() as reports, torch.no_grad():
        torch.compile(with_own_frame(model), backend=compile_graph)(*args, **kwargs)
    return combined(reports)
