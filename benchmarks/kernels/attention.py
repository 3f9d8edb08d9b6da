"""Attention over a prompt, and for one new position."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import masking_utils as masks
from transformers.integrations.sdpa_attention import repeat_kv

from fxinject.triton_kernels.attention_step import attention_step

from ..accuracy import Output
from ..cases import OURS
from ..models import DEVICE, padding_mask
from .cases import Attention
from .problem import Problem, Route, compiled, plainly, random

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION}
if DEVICE == "cuda":
    _BACKENDS |= {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}


def _heads_of(shape: Attention, dtype: torch.dtype, heads: int, length: int) -> Tensor:
    """Laid out as a projection leaves them."""
    return random(dtype, shape.batch, length, heads, shape.size).transpose(1, 2)


def _sdpa(backend: str, q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
    with sdpa_kernel(_BACKENDS[backend]):
        return F.scaled_dot_product_attention(q, k, v, **settings)


def _pattern(shape: Attention) -> Callable[..., Tensor]:
    if shape.window:
        return masks.sliding_window_causal_mask_function(shape.window)
    return masks.causal_mask_function if shape.is_causal else masks.bidirectional_mask_function


def _dense_mask(shape: Attention, is_real: Tensor) -> Any:
    if not (shape.is_causal or shape.is_padded):
        return None
    return masks.sdpa_mask(
        batch_size=shape.batch,
        q_length=shape.length,
        kv_length=shape.length,
        mask_function=_pattern(shape),
        attention_mask=is_real if shape.is_padded else None,
        allow_is_causal_skip=False,
        device=is_real.device,
    )


def _by_sdpa(shape: Attention, backend: str, q: Tensor, k: Tensor, v: Tensor, is_real: Tensor) -> Any:
    """At its best: the mask is additive and ready, or left out if a flag can say it."""
    group, settings = shape.heads // shape.key_heads, dict[str, Any](is_causal=shape.is_causal)
    if shape.is_padded or shape.window:
        allowed = _dense_mask(shape, is_real)[:, :, : None if shape.is_causal else 1]
        # Rows of an odd length would be padded in each call.
        bias = q.new_zeros((*allowed.shape[:3], -(-shape.length // 16) * 16))[..., : shape.length]
        settings = {"attn_mask": bias.masked_fill_(~allowed, -torch.inf)}
    if backend == "efficient":  # It takes no grouped keys.
        return lambda: _sdpa(backend, q, repeat_kv(k, group), repeat_kv(v, group), **settings)
    return partial(_sdpa, backend, q, k, v, enable_gqa=group > 1, **settings)


def _by_flex(shape: Attention) -> Route:
    attend, window = compiled(flex_attention), shape.window

    def route(q: Tensor, k: Tensor, v: Tensor, is_real: Tensor) -> Any:
        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            allowed = key <= query if shape.is_causal else key >= 0
            allowed = allowed & (query - key < window) if window else allowed
            return allowed & is_real[batch, key] if shape.is_padded else allowed

        blocks = None
        if shape.is_causal or shape.is_padded:
            blocks = create_block_mask(sees, shape.batch, None, shape.length, shape.length, device=DEVICE)
        return partial(attend, q, k, v, block_mask=blocks, enable_gqa=shape.heads > shape.key_heads)

    return route


def attention(shape: Attention, dtype: torch.dtype) -> Problem:
    group, heads = shape.heads // shape.key_heads, (shape.heads, shape.key_heads, shape.key_heads)
    is_real = padding_mask(shape.batch, shape.length, shape.is_padded).bool()
    is_real = is_real if shape.is_causal else is_real.flip(1)

    def inputs() -> tuple:
        return *(_heads_of(shape, dtype, each, shape.length) for each in heads), is_real.to(DEVICE, copy=True)

    def function(q: Tensor, k: Tensor, v: Tensor, is_real: Tensor) -> Tensor:
        k, v, mask = repeat_kv(k, group), repeat_kv(v, group), _dense_mask(shape, is_real)
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).contiguous().transpose(1, 2)

    def outputs(result: Tensor, q: Tensor, k: Tensor, v: Tensor, is_real: Tensor) -> list[Output]:
        return [Output(result.transpose(1, 2).flatten(2), is_real)]

    takes_masks = [name for name in _BACKENDS if name != "flash" or DEVICE != "cuda"]
    backends = takes_masks if shape.is_padded or shape.window else _BACKENDS
    routes: dict[str, Route] = {name: partial(_by_sdpa, shape, name) for name in backends}
    routes |= {"flex": _by_flex(shape), OURS: plainly(compiled(function, backend=OURS))}
    mask = _dense_mask(shape, is_real)
    pairs = shape.batch * shape.length**2 if mask is None else int(mask.sum())
    moved = 2 * (shape.heads + shape.key_heads) * shape.batch * shape.length * shape.size * dtype.itemsize
    return Problem(inputs, function, routes, moved, 4 * pairs * shape.heads * shape.size, outputs)


def _stepping(attend: Callable[..., Tensor]) -> Route:
    """Over a cache in PyTorch's usual layout, which has exactly the live length and so needs no mask."""

    def route(q: Tensor, *whole: Tensor) -> Any:
        caches = [each.clone(memory_format=torch.contiguous_format) for each in whole]
        slots, new = [each[:, :, -1:].zero_() for each in caches], [each[:, :, -1:].clone() for each in whole]

        def call() -> Tensor:
            for slot, entry in zip(slots, new, strict=True):
                slot.copy_(entry)
            return attend(q, *caches)

        return call

    return route


def _step_by_operator(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Only the decode loop leads to this operator, so it is called directly."""
    _, key_heads, length, size = k.shape
    caches = [each.permute(2, 0, 1, 3).clone(memory_format=torch.contiguous_format) for each in (k, v)]
    for cache in caches:
        cache[-1] = 0
    new, capacity = [each[:, :, -1:].clone() for each in (k, v)], max(256, 1 << (length - 1).bit_length())
    place = torch.tensor([*(each.data_ptr() for each in caches), length], device=DEVICE)
    seen = torch.tensor(length - 1, device=DEVICE)

    def call(kept_alive: list[Tensor] = caches) -> Tensor:
        scoring: tuple = ([], f"x0 * {size**-0.5}", False, [], [], 0, False)
        return attention_step(q, new, *scoring, place, seen, None, 0, capacity, key_heads, size, [])[0]

    return call


def step(shape: Attention, dtype: torch.dtype) -> Problem:
    is_grouped = shape.heads > shape.key_heads

    def inputs() -> tuple:
        cache = (_heads_of(shape, dtype, shape.key_heads, shape.length) for _ in range(2))
        return _heads_of(shape, dtype, shape.heads, 1), *cache

    def folded(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The heads of a group become the rows of one, which any backend takes."""
        return attend(q.reshape(shape.batch, shape.key_heads, -1, shape.size), k, v).reshape(q.shape)

    peers: dict[str, Any] = {name: partial(_sdpa, name, enable_gqa=is_grouped) for name in _BACKENDS}
    if "efficient" in peers:
        peers["efficient"] = partial(folded, partial(_sdpa, "efficient"))
    peers["flex"] = partial(compiled(flex_attention), enable_gqa=is_grouped)
    routes = {name: _stepping(attend) for name, attend in peers.items()} | {OURS: _step_by_operator}
    entries = shape.batch * shape.length * shape.size
    moved, function = (
        2 * shape.key_heads * entries * dtype.itemsize,
        partial(folded, F.scaled_dot_product_attention),
    )
    return Problem(inputs, function, routes, moved, 4 * shape.heads * entries)
