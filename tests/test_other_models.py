"""Models that are not from transformers: PyTorch's own layers, timm's, and those with no transformer."""

import pytest
import torch
from torch import nn

import fxinject
from fxinject import stock
from fxinject.report import combined
from tests.models import compiled
from tests.passes.harness import randn
from tests.support import DEVICE, needs_gpu, operators_run

PADDING = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]], dtype=torch.bool, device=DEVICE)
HOLES = PADDING.roll(-1, 1)
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5, DEVICE)
# On a GPU, the native encoder layer approximates GELU, and convolutions use TF32.
TOLERANCE = dict.fromkeys(("atol", "rtol"), 1e-4 if DEVICE == "cpu" else 5e-3)


def randomised(model):
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.05))
    return model.to(DEVICE).eval()


def check(model, *args, attentions, part=lambda result: result, **kwargs):
    fast = compiled(model, options={"inductor": False})
    with torch.no_grad():
        fast(*args, **kwargs)
        with operators_run() as operators:
            ours = fast(*args, **kwargs)
        torch.testing.assert_close(part(ours), part(model(*args, **kwargs)), **TOLERANCE)
    assert operators["fxinject::attention"] == attentions
    assert operators["fxinject::linear"] and not operators["aten::layer_norm"]


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", [{}, {"key_padding_mask": HOLES, "attn_mask": CAUSAL < 0}], ids=len)
def test_multihead_attention(masks, need_weights):
    model, x = randomised(nn.MultiheadAttention(32, 4, batch_first=True)), randn(2, 5, 32)
    check(model, x, x, x, **masks, need_weights=need_weights, attentions=not need_weights)


@pytest.mark.parametrize(("need_weights", "average"), [(False, True), (True, True), (True, False)])
@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
def test_the_native_attention_operator(need_weights, average):
    weights, x = [*randomised(nn.MultiheadAttention(32, 4)).parameters()], randn(2, 5, 32)

    def attend(x):
        settings = (HOLES, need_weights, average, 1)
        return torch._native_multi_head_attention(x, x, x, 32, 4, *weights, *settings)[: 1 + need_weights]

    check(attend, x, attentions=not need_weights)


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **settings)
    return randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=not settings))


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}], ids=len)
@pytest.mark.parametrize(
    "masks",
    [{}, {"src_key_padding_mask": HOLES}, {"mask": CAUSAL < 0, "src_key_padding_mask": PADDING}],
    ids=len,
)
def test_the_encoders_fast_path(masks, settings):
    check(encoder(**settings), randn(2, 5, 32), **masks, attentions=2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_eager_runs_on_nested_tensors():
    """Eager then zeroes the padding, which it does not with gradients on or under any compiler."""
    check(encoder(), randn(2, 5, 32), src_key_padding_mask=PADDING, attentions=2, part=lambda x: x[~PADDING])


@pytest.mark.parametrize("mask", [CAUSAL, CAUSAL.T.clamp(min=-1)], ids=["causal", "a bias"])
def test_a_whole_transformer_with_a_mask_and_no_hint(mask):
    model = randomised(nn.Transformer(32, 4, 1, 1, 48, batch_first=True))
    padding = {"src_key_padding_mask": HOLES, "memory_key_padding_mask": HOLES}
    check(model, randn(2, 5, 32), randn(2, 5, 32), tgt_mask=mask, **padding, attentions=3)


_WINDOWS = {"img_size": 32, "window_size": 4, "depths": (2, 1), "num_heads": (3, 6)}
TIMM = {
    "vit_tiny_patch16_224": ({"img_size": 32, "depth": 1}, 1),
    "deit_tiny_distilled_patch16_224": ({"img_size": 32, "depth": 1}, 1),
    "eva02_tiny_patch14_224": ({"img_size": 32, "patch_size": 8, "depth": 1}, 1),
    "swin_tiny_patch4_window7_224": (_WINDOWS, 3),
    "swinv2_tiny_window8_256": (_WINDOWS, 3),
    "convnext_tiny": ({"depths": (1, 1, 1, 1), "dims": (16, 24, 32, 40)}, 0),
}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    settings, attentions = TIMM[name]
    model = randomised(pytest.importorskip("timm").create_model(name, **settings))
    check(model, randn(2, 3, 32, 32), attentions=attentions)


def convolutions():
    layers = (
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.LayerNorm(16),
        nn.Linear(16, 3),
    )
    return randomised(nn.Sequential(*layers))


@pytest.fixture
def handed_over(monkeypatch):
    """The modes in which graphs go to Inductor, which is left out."""
    modes = []
    monkeypatch.setattr(stock, "compile_as_stock", lambda graph, _, mode: modes.append(mode) or graph.forward)
    return modes


def with_a_break(x):
    x = x + 1
    torch._dynamo.graph_break()
    return nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize(
    ("make", "arguments", "modes"),
    [
        (convolutions, {"mode": "reduce-overhead"}, ["reduce-overhead"]),
        (lambda: convolutions().train(), {}, [None]),
        (lambda: randomised(nn.Linear(4, 4)), {}, [None]),
        (convolutions, {"options": {"inductor": False}}, []),
        (lambda: with_a_break, {}, []),
    ],
    ids=["convolutions", "in training", "nothing to fuse", "switched off", "part of a transformer"],
)
def test_what_goes_to_inductor_whole(make, arguments, modes, handed_over):
    model, x = make(), randn(2, 3, 4, 4)
    torch.testing.assert_close(compiled(model, **arguments)(x), model(x), **TOLERANCE)
    assert handed_over == modes


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=needs_gpu)])
def test_inductor_runs_it_and_leaves_earlier_results_alone(mode):
    model, inputs = convolutions(), randn(4, 2, 3, 4, 4)
    fast = compiled(model, mode=mode)
    with torch.no_grad():
        results = [fast(x.clone()) for x in inputs]
        with operators_run() as operators:
            fast(inputs[0].clone())
        torch.testing.assert_close(results, [*map(model, inputs)], **TOLERANCE)
    assert not any(
        name.startswith(("fxinject", "aten::batch_norm", "aten::layer_norm")) for name in operators
    )
    assert not mode or not operators["aten::convolution"]


def test_without_a_working_inductor_the_rules_still_apply(monkeypatch):
    def fail(*args):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(stock, "compile_as_stock", fail)
    model, x = convolutions(), randn(2, 3, 4, 4)
    with fxinject.record() as reports:
        torch.testing.assert_close(compiled(model)(x), model(x), **TOLERANCE)
    assert reports[0].fused == {"norm": 1} and "no C++ compiler" in str(combined(reports))
