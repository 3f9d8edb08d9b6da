"""Spells out the operators in which PyTorch runs a whole attention or encoder layer."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..torch_internals import NATIVE_ATTENTION, NATIVE_ENCODER_LAYER

_BY_KEY, _BY_SCORE = 1, 2
"""The types of a [batch, keys] mask and of a [batch, heads, queries, keys] one."""


def _is_unusual(x: Tensor, mask: Tensor | None, mask_type: int | None) -> bool:
    """Whether it is a call that PyTorch's own layers never make, or one for which the operator is special."""
    has_known_mask = mask is None or (mask_type, mask.ndim) in ((_BY_KEY, 2), (_BY_SCORE, 4))
    return not has_known_mask or x.ndim != 3 or any(size == 0 for size in x.shape)


def _mixed(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    scores = (q / math.sqrt(int(q.shape[-1]))) @ k.mT
    if mask is not None:  # These operators do not add a float mask: any entry but zero hides its key.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _BY_KEY else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2), weights


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if _is_unusual(query, mask, mask_type):
        return NotImplemented
    q, k, v = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    mixed, weights = _mixed(q, k, v, heads, mask, mask_type)
    if not need_weights:
        return F.linear(mixed, weight, bias), None
    return F.linear(mixed, weight, bias), weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    src: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_gain: Tensor,
    first_bias: Tensor,
    second_gain: Tensor,
    second_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    def attend(x: Tensor) -> Tensor:
        projections = (qkv_weight, qkv_bias, out_weight, out_bias)
        return _attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)[0]

    def mlp(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    if _is_unusual(src, mask, mask_type):
        return NotImplemented
    x = src
    for half, gain, bias in ((attend, first_gain, first_bias), (mlp, second_gain, second_bias)):
        if norm_first:
            x = x + half(F.layer_norm(x, (width,), gain, bias, epsilon))
        else:
            x = F.layer_norm(x + half(x), (width,), gain, bias, epsilon)
    return x


SPELLED_OUT: dict[Any, Any] = {NATIVE_ATTENTION: _attention, NATIVE_ENCODER_LAYER: _encoder_layer}
"""By the function that Dynamo's graph calls."""
