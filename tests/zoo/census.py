"""Counts the attentions, norms and MLPs that an eager call runs, without any of fxinject's passes."""

import contextlib
import re
from collections import Counter

import torch
from torch.nn.modules import module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_ACTIVATIONS = (aten.gelu, aten.silu, aten.relu, aten.tanh, aten.erf, aten.sigmoid, aten.expm1, aten.mish)
_SOFTMAXES = (aten._softmax, aten._safe_softmax, aten.logsumexp)
_COPIES = (aten.clone, aten._to_copy, aten._unsafe_view)
_NORM = r"(?!No|Group|Batch|Instance|Parametrized|_Weight).*(Norm(?!ed|Attention)|Norm.*Gated$)"


def _is_norm(layer):
    is_leaf = not any(map(_is_norm, layer.children()))
    return is_leaf and re.match(_NORM, type(layer).__name__) and not any(map(_has_matrix, layer.children()))


def _has_matrix(layer):
    return any(each.ndim > 1 for each in layer.parameters())


def _is_experts(layer):
    return "Experts" in type(layer).__name__ and any(
        each.ndim == 3 for each in layer.parameters(recurse=False)
    )


class _Census(TorchDispatchMode):
    """Goes by modules' class names, except for an MLP, which is followed from product to product."""

    def __init__(self, model):
        super().__init__()
        self.counts, self.stack, self.softmaxes = Counter(), [], [0, 0]
        self.marks = WeakIdKeyDictionary(
            {each.untyped_storage(): "weight" for each in model.state_dict().values()}
        )

    def enter(self, layer, inputs):
        self.counts.update(norm=bool(_is_norm(layer)), experts=_is_experts(layer))
        self.stack.append(layer)

    def leave(self, layer, inputs, result):
        self.stack.pop()

    def _mark_for(self, operator, marks):
        packet = operator.overloadpacket
        if "scaled_dot_product" in operator.name():
            self.counts["attention"] += 1
        elif packet in _PRODUCTS:
            self.counts["mlp"] += "activated" in marks and "weight" in marks
            return "product" if "weight" in marks else None
        elif packet in _SOFTMAXES and re.search("Attention|Attn", type(self.stack[-1]).__name__):
            self.softmaxes[packet is aten.logsumexp] += 1
        elif packet in _COPIES or torch.Tag.pointwise in operator.tags:
            if None not in marks and "activated" in marks:
                return "activated"
            if None not in marks and "product" in marks:
                return "activated" if packet in _ACTIVATIONS else "product"
            return "weight" if set(marks) == {"weight"} else None
        return None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor) and each.ndim]
        if not operator.is_view and not any(_is_norm(each) or _is_experts(each) for each in self.stack):
            mark = self._mark_for(operator, [self.marks.get(each.untyped_storage()) for each in tensors])
            if isinstance(result, torch.Tensor):
                self.marks[result.untyped_storage()] = mark
        return result


@contextlib.contextmanager
def census(model):
    counter = _Census(model)
    with (
        module.register_module_forward_pre_hook(counter.enter),
        module.register_module_forward_hook(counter.leave),
        counter,
    ):
        yield counter.counts
    counter.counts["attention"] += max(counter.softmaxes)
