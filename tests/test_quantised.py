"""Models whose weights are quantised, or are tensor subclasses for another reason."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import fxinject
from tests.models import assert_generates_as_eager, build, compiled, padded_batch
from tests.support import DEVICE, operators_run


class Int8(torch.Tensor):
    """A wrapper of the kind that torchao makes. Every operator sees its values, multiplied out."""

    def __new__(cls, codes, scales):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    def __repr__(self):
        return "Int8"

    @classmethod
    def of(cls, weight):
        scales = weight.abs().amax(1, keepdim=True) / 127
        return cls((weight / scales).round().to(torch.int8), scales)

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, context, shape, strides):
        return cls(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scales)
        return function(*tree_map_only(cls, lambda each: each.codes * each.scales, args), **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


class Int8WithOwnLinear(Int8):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            x, weight, bias = args
            return F.linear(x, weight.codes.to(x.dtype)) * weight.scales.T + (0 if bias is None else bias)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class Doubled(nn.Parameter):
    """Plain memory with a meaning of its own, of the kind that bitsandbytes makes."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result * 2 if function is F.linear else result


def with_weights(model, convert):
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = convert(layer.weight.detach())
    return model


def int8(kind):
    return lambda weight: nn.Parameter(kind.of(weight), requires_grad=False)


def test_wrapped_weights_reach_the_loop_and_new_ones_take_effect():
    model = with_weights(build("llama"), int8(Int8WithOwnLinear))
    fast = compiled(model)
    assert_generates_as_eager(fast, model, **padded_batch())
    weight = model.model.layers[0].mlp.down_proj.weight
    _old, weight.scales = weight.scales, -weight.scales
    assert_generates_as_eager(fast, model, **padded_batch())


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize(
    ("convert", "attentions"), [(int8(Int8WithOwnLinear), 1), (Doubled, 1), (int8(Int8), 0)]
)
def test_results_and_gradients_are_eagers(convert, attentions):
    model, batch = with_weights(build("llama", num_hidden_layers=1), convert), padded_batch(side="right")
    with fxinject.record() as reports, operators_run() as operators:
        losses = [each(**batch, labels=batch["input_ids"]).loss for each in (compiled(model), model)]
    gradients = [torch.autograd.grad(loss, model.model.embed_tokens.weight) for loss in losses]
    torch.testing.assert_close(*zip(losses, gradients, strict=True), atol=1e-4, rtol=1e-4)
    assert bool(operators["fxinject::attention"]) == attentions
    assert attentions or reports[0].missed


@pytest.mark.skipif(DEVICE != "cpu", reason="PyTorch's dynamic quantisation is for CPUs")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_dynamic_quantisation(request):
    request.addfinalizer(torch.compiler.reset)  # Dynamo remembers graph breaks for all models of a class.
    quantization = pytest.importorskip("torch.ao.quantization")
    model, batch = quantization.quantize_dynamic(build("llama", num_hidden_layers=1)), padded_batch()
    with torch.no_grad(), operators_run() as operators:
        ours = compiled(model)(**batch).logits
    torch.testing.assert_close(ours, model(**batch).logits, atol=0.05, rtol=0)  # A code may flip.
    assert (operators["fxinject::attention"], operators["fxinject::norm"]) >= (1, 3)
