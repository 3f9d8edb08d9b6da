"""Attention that cuDNN computes, as a step of a plan.

On an H200 it takes two thirds of our time for large heads without a mask, as images have them. It gains a
fifth on a long causal prompt too, but prompts differ in length, and each new one costs it 75 ms to plan.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .card import Card
from .plan import Plan, Slot
from .sdpa import scale_of

_HEAD_SIZE = 128
_LEAST_OPERATIONS = 2**37
_LEAST_LENGTH = 1024


def suits_cudnn(card: Card, q: Slot, keys: Slot, values: Slot, score: str) -> bool:
    return (
        card.is_hopper
        and q.dtype.itemsize == 2
        and q.shape[1] == keys.shape[1]  # The caller may allow only SDPA backends that refuse grouped heads.
        and min(q.shape[2], keys.shape[2]) >= _LEAST_LENGTH
        and 4 * math.prod(q.shape) * keys.shape[2] >= _LEAST_OPERATIONS
        and all(each.shape[3] == _HEAD_SIZE and each.allows_descriptor for each in (q, keys, values))
        and bool(scale_of(score))
    )


def _attend_into(scale: float | None, result: Tensor, q: Tensor, keys: Tensor, values: Tensor) -> None:
    """cuDNN is PyTorch's first choice on Hopper."""
    with torch.no_grad():
        result.copy_(F.scaled_dot_product_attention(q, keys, values, scale=scale))


def plan_cudnn(plan: Plan, result: Slot, q: Slot, keys: Slot, values: Slot, score: str) -> None:
    plan.call(functools.partial(_attend_into, scale_of(score)), result, q, keys, values)
