"""The kernels around attention, each reached through the PyTorch code that models have for it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from ..models import DEVICE
from .cases import Attention, Mixture, Product, Rows
from .problem import Problem, random, usual_routes

_EPILOGUES: dict[str, Callable[..., Tensor]] = {
    "bias": lambda x, weight, bias: F.linear(x, weight, bias),
    "gelu": lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
    "residual": lambda x, weight, bias, residual: F.linear(x, weight, bias) + residual,
    "gate": lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
}


def linear(shape: Product, dtype: torch.dtype) -> Problem:
    weight, bias, result = (shape.width, shape.depth), (shape.width,), (shape.rows, shape.width)
    operands: dict[str, list[tuple[int, ...]]] = {"gate": [weight], "residual": [bias, result]}
    others = operands.get(shape.epilogue, [bias])

    def inputs() -> tuple:
        x = random(dtype, shape.rows, shape.depth)
        return x, *(random(dtype, *each, scale=shape.depth**-0.5) for each in (weight, *others))

    function, weights = _EPILOGUES[shape.epilogue], 1 + (shape.epilogue == "gate")
    moved = sum(torch.Size(each).numel() for each in ((shape.rows, shape.depth), weight, *others, result))
    operations = 2 * weights * shape.rows * shape.width * shape.depth
    routes = usual_routes(function, inductor=False)  # Or a graph of one product would go to Inductor whole.
    return Problem(inputs, function, routes, moved * dtype.itemsize, operations)


def norm(shape: Rows, dtype: torch.dtype) -> Problem:
    adds, is_rms = shape.kind.startswith("add"), shape.kind.endswith("rms")

    def inputs() -> tuple:
        rows = (random(dtype, shape.rows, shape.width) for _ in range(1 + adds))
        return random(dtype, shape.width), random(dtype, shape.width), *rows

    def function(weight: Tensor, bias: Tensor, *rows: Tensor) -> Any:
        x = rows[0] + rows[1] if adds else rows[0]
        if not is_rms:
            return F.layer_norm(x, weight.shape, weight, bias)
        normed = F.rms_norm(x, weight.shape, weight, 1e-6)
        return (normed, x) if adds else normed  # A decoder keeps the sum as its residual.

    moved = (2 + adds + (adds and is_rms)) * shape.rows * shape.width * dtype.itemsize
    return Problem(inputs, function, usual_routes(function), moved)


def rotary(shape: Attention, dtype: torch.dtype) -> Problem:
    def inputs() -> tuple:
        # Contiguous like the kernel's results, which would otherwise be copied into eager's layout.
        q, k = (
            random(dtype, shape.batch, n, shape.length, shape.size) for n in (shape.heads, shape.key_heads)
        )
        angles = random(dtype, 1, shape.length, shape.size // 2, scale=10).repeat(1, 1, 2)
        return q, k, angles.cos(), angles.sin()

    def function(*inputs: Tensor) -> Any:
        return apply_rotary_pos_emb(*inputs)

    moved = 2 * (shape.batch * (shape.heads + shape.key_heads) + 1) * shape.length * shape.size
    return Problem(inputs, function, usual_routes(function), moved * dtype.itemsize)


def mixture(shape: Mixture, dtype: torch.dtype) -> Problem:
    config = hf.MixtralConfig(
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.choices,
        experts_implementation="grouped_mm",
    )

    def inputs() -> tuple:
        with torch.device("meta"):
            block = MixtralSparseMoeBlock(config).eval()
        weights = {
            name: random(dtype, *each.shape, scale=each.shape[-1] ** -0.5)
            for name, each in block.state_dict().items()
        }
        # The router's logits are exact and distinct, so that rounding changes no choice.
        weights["gate.weight"] = torch.eye(shape.experts, shape.width, dtype=dtype, device=DEVICE)
        x = random(dtype, 1, shape.tokens, shape.width)
        x[0, :, : shape.experts] = random(torch.float32, shape.tokens, shape.experts).argsort() / 32
        block.load_state_dict(weights, assign=True)
        return block, x

    def function(block: Any, x: Tensor) -> Tensor:
        return block(x)

    chosen = shape.experts * (1 - (1 - shape.choices / shape.experts) ** shape.tokens)  # On average.
    expert = 3 * shape.width * shape.inner
    moved = (chosen * expert + 2 * shape.tokens * shape.width) * dtype.itemsize
    return Problem(inputs, function, usual_routes(function), moved, 2 * shape.tokens * shape.choices * expert)
