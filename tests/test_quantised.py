"""Models whose weights are quantised, or are tensor subclasses for another reason."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import fxinject
from fxinject.quantising import narrowed
from fxinject.triton_kernels.widen import widened
from tests.models import assert_generates_as_eager, build, compiled, padded_batch
from tests.narrow import form_of, weights_read
from tests.support import DEVICE, assert_as_accurate, needs_gpu, operators_run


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


@pytest.fixture
def ao():
    return pytest.importorskip("torchao.quantization")


def by_torchao(ao, model, config, **settings):
    """Without the changes that it would make to Inductor's settings for the whole process."""
    ao.quantize_(model, getattr(ao, config)(set_inductor_config=False, **settings))
    return model


def mlp(dtype=torch.float32, depth=64, width=40):
    layers = nn.LayerNorm(depth), nn.Linear(depth, 96), nn.GELU(), nn.Linear(96, width)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def test_torchaos_weights_are_read_in_place_by_the_loop(ao):
    model = by_torchao(ao, build("llama", attention_bias=True), "Int8WeightOnlyConfig")
    with weights_read() as read, fxinject.record() as reports:
        assert_generates_as_eager(compiled(model), model, **padded_batch())
    assert +read == {"narrow": 2 * 15, "products": 2 * 9}  # As few launches as for whole weights.
    assert all((each.fused["weights"], each.fused["mlp"]) == (15, 2) for each in reports)


@pytest.mark.parametrize("granularity", ["PerRow", "PerTensor"])
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_torchaos_byte_formats(ao, config, granularity):
    model = by_torchao(ao, mlp(torch.bfloat16), config, granularity=getattr(ao, granularity)())
    x = torch.randn(2, 3, 64, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad(), weights_read() as read:
        result = compiled(model, dynamic=True, options={"weights": "int4"})(x)
        torch.testing.assert_close(result, model(x), atol=0.02, rtol=0.02)
    assert +read == {"narrow": 2, "products": 2} and not any(map(form_of, model.parameters()))


@pytest.mark.parametrize(
    ("config", "group"), [("Int8WeightOnlyConfig", 32), ("Int8DynamicActivationInt8WeightConfig", None)]
)
def test_torchaos_other_formats_keep_their_operators(ao, config, group):
    settings = {"granularity": ao.PerGroup(group)} if group else {}
    model, x = by_torchao(ao, mlp(), config, **settings), torch.randn(32, 64, device=DEVICE)
    with torch.no_grad(), weights_read() as read:
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.01, rtol=0)  # A code may flip.
    assert not read["narrow"]


@needs_gpu
@pytest.mark.parametrize("group", [32, 128, 256])
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1024, 40), (5, 320, 43), (70, 64, 48)])
def test_torchaos_int4(ao, group, rows, depth, width):
    model, exact = mlp(torch.bfloat16, depth, width), mlp(torch.float64, depth, width)
    exact.load_state_dict(model.state_dict())
    for layer, twin in zip(model[1::2], exact[1::2], strict=True):
        # `quantize_` passes over a layer whose depth is no multiple of the group.
        weight = ao.Int4TilePackedTo4dTensor.from_hp(layer.weight.detach(), [1, group])
        layer.weight = nn.Parameter(weight, requires_grad=False)
        values = widened(weight.qdata, weight.scale_and_zero, layer.in_features, torch.float64)
        twin.weight.data = values[: layer.out_features]
    x = torch.randn(rows, depth, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad(), weights_read() as read:
        result, eager = compiled(model)(x), model(x)
        torch.testing.assert_close(result, eager, atol=0.03, rtol=0.03)
        assert_as_accurate(result, eager, exact(x.double()))
    assert +read == {"narrow": 2, "products": 2}


@pytest.mark.skipif(DEVICE != "cpu", reason="it stands in for the operator of a GPU")
@pytest.mark.parametrize("has_our_tiles", [True, False])
def test_torchaos_int4_with_a_stand_in(ao, monkeypatch, has_our_tiles):
    def product(x, codes, group, scales):
        return F.linear(x, widened(codes, scales, x.shape[1], x.dtype))

    model, x = mlp(torch.bfloat16, width=43), torch.randn(2, 3, 64, dtype=torch.bfloat16)
    for layer in model[1::2]:
        width, depth = layer.weight.shape
        pair = narrowed(F.pad(layer.weight, (0, -depth % 1024, 0, -width % 8)), "int4")
        weight = ao.Int4TilePackedTo4dTensor(*pair, [1, 1024 // len(pair[1])], layer.weight.shape)
        layer.weight = nn.Parameter(weight, requires_grad=False)
    if has_our_tiles:
        monkeypatch.setattr("fxinject.passes.quantised.has_our_tiles", lambda device: True)
    library = torch.library.Library("aten", "IMPL")  # Its registration ends with this variable.
    library.impl("_weight_int4pack_mm", product, "CPU")
    with torch.no_grad(), weights_read() as read:
        torch.testing.assert_close(compiled(model, dynamic=True)(x), model(x), atol=0.02, rtol=0.02)
    assert +read == ({"narrow": 2, "products": 2} if has_our_tiles else {})
