"""Weights that exist only as codes and scales, which hang on the model's hollow parameters.

Dynamo reuses a graph for any weights of the same shapes, and cannot tell whether they are narrow. So each
call brings its weights into the forms that its graph was compiled for.
"""

import contextvars
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from . import hollow_models
from .hollow import Held, Waiting, changing, held_by, hollow_out, is_matrix_weight, stop_waiting, values_of
from .passes.narrowing import LEAST_SIDE, Form, Narrowing, format_for_tied_tables
from .quantising import narrowed
from .torch_internals import as_fake
from .triton_kernels.widen import widen

_LOCK = threading.RLock()
_IS_IN_CALL = contextvars.ContextVar("is_in_call", default=False)
_READ_WHOLE = WeakIdKeyDictionary()
"""The weights that a graph takes whole, and that later graphs therefore leave so."""
_SHARED = WeakIdKeyDictionary()


@dataclasses.dataclass
class Narrow(Held):
    codes: Tensor
    scales: Tensor
    form: Form

    @property
    def error(self) -> str:
        return (
            f"fxinject: this weight is now held only as {self.form.kind}, so it has no gradients, and only"
            " a graph compiled with the same 'weights' option or its own layer's call can use it. To read,"
            " change, copy, train or save weights, do so before the first compiled call, or load the"
            " checkpoint again."
        )

    def widened(self, weight: Tensor) -> Tensor:
        depth = weight.shape[-2 if self.form.is_transposed else -1]
        return self.form.oriented(widen(self.codes, self.scales, None, depth, weight.dtype)[0])

    def converted(self, tensor: Tensor, like: Tensor) -> Held:
        if self.form.kind == "lossless" and like.dtype != tensor.dtype:
            return Waiting(self.widened(tensor))
        scales_dtype = self.form.empty(torch.empty_like(tensor, dtype=like.dtype, device="meta"))[1].dtype
        return Narrow(self.codes.to(like.device), self.scales.to(like.device, scales_dtype), self.form)


def _made(weight: Tensor, form: Form) -> Narrow | None:
    with changing(weight):
        values = form.oriented(values_of(weight).detach().to(weight.dtype))
        pair = narrowed(values, form.kind, weight.device)
    return Narrow(*pair, form) if pair else None


def can_take(weight: Tensor, form: Form) -> bool:
    return _made(weight, form) is not None


def _narrow(weight: Tensor, form: Form) -> Narrow:
    with _LOCK:
        if not (narrow := held_by(weight, Narrow)):
            if not (narrow := _made(weight, form)):
                raise RuntimeError(
                    "fxinject: this graph was compiled for a weight that fits 'lossless', and now meets one"
                    " that does not. Call torch.compile again, or leave the option 'weights' out."
                )
            if weight.is_cuda:  # Other streams may read the codes, or reuse the weight's memory.
                torch.cuda.current_stream(weight.device).synchronize()
            with changing(weight):
                hollow_out(weight, narrow)
    if narrow.form != form:
        raise RuntimeError(
            f"fxinject: a weight is held as {narrow.form.described()}, but this graph was compiled for"
            f" {form.described()}. Load the checkpoint again."
        )
    return narrow


def _whole(weight: Tensor) -> Tensor:
    """For one call, if another graph has made it narrow."""
    if narrow := held_by(weight, Narrow):
        with changing(weight):
            return weight.new_empty_strided(weight.shape, weight.stride()).copy_(narrow.widened(weight))
    stop_waiting(weight)
    return weight


# Graphs.


def _is_in_format(narrow: Narrow, kind: str | None) -> bool:
    return narrow.form.kind == (format_for_tied_tables(kind) if kind and narrow.form.is_tied else kind)


def narrowing_for(kind: str, inputs: Sequence[Any], part_of: Callable[[Tensor], Tensor]) -> Narrowing:
    weights = {place: each for place, each in enumerate(inputs) if is_matrix_weight(each)}
    parts = {place: part_of(each) for place, each in weights.items()}
    held = {place: held_by(each, Narrow) for place, each in parts.items()}
    # A weight in another format stays undecided, so that no other model gets that format from this graph.
    forms = {place: each.form for place, each in held.items() if each and _is_in_format(each, kind)}
    read_whole = [place for place, each in parts.items() if each in _READ_WHOLE]
    shapes = {place: tuple(each.shape) for place, each in weights.items()}
    shared = [place for place, each in weights.items() if each in _SHARED]
    return Narrowing(kind, len(inputs), shapes, read_whole, shared, forms)


def narrow_inputs(narrowing: Narrowing, inputs: Iterable[Any]) -> list[Any]:
    """What the graph takes. A weight becomes narrow when a graph first does, before the next is fetched."""
    taken, scales, forms, matrices = [], [], narrowing.forms, narrowing.matrices
    for place, each in enumerate(inputs):
        if form := forms.get(place):
            narrow = held_by(each, Narrow)
            narrow = narrow if narrow and narrow.form == form else _narrow(each, form)
            taken.append(narrow.codes)
            scales.append(narrow.scales)
        elif place in matrices:
            if place in narrowing.written and (narrow := held_by(each, Narrow)):
                _refuse(narrow)
            _READ_WHOLE[each] = True
            taken.append(_whole(each))
        else:
            taken.append(each)
    return taken + scales


def narrow_examples(narrowing: Narrowing, inputs: Sequence[Any]) -> list[Any]:
    """Like `narrow_inputs`, but with fake codes and scales. Needs the graph's fake mode."""
    taken, scales = list(inputs), []
    for place, form in sorted(narrowing.forms.items()):
        pair = form.empty(*as_fake([inputs[place]]))
        taken[place], own_scales = (Parameter(each, requires_grad=False) for each in pair)
        scales.append(own_scales)
    return taken + scales


def on_whole_weights(function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """For a graph that no pass has seen. Changes and gradients would reach only copies of its weights."""
    places = [place for place, each in enumerate(inputs) if is_matrix_weight(each)]

    def call(*inputs: Any) -> Any:
        given, copies = list(inputs), []
        for place in places:
            given[place] = whole = _whole(inputs[place])
            if narrow := held_by(inputs[place], Narrow):
                copies.append((whole, inputs[place], narrow))
                if inputs[place].requires_grad:
                    whole.requires_grad_().register_hook(lambda _, narrow=narrow: _refuse(narrow))
        results = function(*given)
        for whole, weight, narrow in copies:  # A write through `.data` shows in nothing but the values.
            before = _whole(weight)
            is_alike = (whole.shape, whole.dtype, whole.device) == (before.shape, before.dtype, before.device)
            if not (is_alike and torch.allclose(whole, before, rtol=0, atol=0, equal_nan=True)):
                _refuse(narrow)
        return results

    return call


def _refuse(narrow: Narrow) -> NoReturn:
    raise RuntimeError(narrow.error)


# Models.


def require_format(model: Module, kind: str | None, part_of: Callable[[Tensor], Tensor]) -> None:
    for weight in hollow_models.hollows_of(model):
        if (narrow := held_by(part_of(weight), Narrow)) and not _is_in_format(narrow, kind):
            raise ValueError(
                f"fxinject: an earlier call has left this model's weights only as {narrow.form.kind}. Compile"
                f" it with the same option, or load the checkpoint again to use weights={kind!r}."
            )


def _may_become_narrow(weight: Tensor) -> bool:
    return min(weight.shape[-2:]) >= LEAST_SIDE and weight not in _READ_WHOLE


def enter_compiled_call() -> Callable[[], None]:
    return functools.partial(_IS_IN_CALL.reset, _IS_IN_CALL.set(True))


def _prepare(layer: Module) -> bool:
    """A call of the original model never makes a weight narrow. One that Dynamo has left to Python does."""
    for weight in hollow_models.stacks_of(layer) if _IS_IN_CALL.get() else hollow_models.hollows_of(layer):
        stop_waiting(weight)
    return _IS_IN_CALL.get() and any(map(_may_become_narrow, filter(is_matrix_weight, layer.parameters())))


def prepare_model(model: Module, backend: Any) -> None:
    """`backend` compiles the layers that are called alone."""
    holders = Counter(each for layer in model.modules() for each in layer.parameters(recurse=False))
    _SHARED.update({each: True for each, count in holders.items() if count > 1})
    hollow_models.guard(model, _may_become_narrow)
    hollow_models.compile_when_called_alone(model, backend, threading.RLock(), _prepare)
