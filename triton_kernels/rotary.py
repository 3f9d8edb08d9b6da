"""`fxinject::rotary`: rotary position embedding of the first `width` lanes of a 4-D tensor.

    result = x * cos + turned(x) * sin,  where turned maps each pair of lanes (a, b) to (-b, a)

Pairs are neighbouring lanes if `interleaved`, and otherwise half of `width` apart. The tables broadcast
over x's first three axes, and have an entry per lane or an entry per pair.
"""

import torch
from torch import Tensor

from .formula import widened
from .registry import define_operator


def reference(x: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> Tensor:
    pairs, side = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)

    def paired(tensor: Tensor) -> Tensor:
        tensor = widened(tensor)
        return tensor.unflatten(-1, pairs) if tensor.shape[-1] == width else tensor.unsqueeze(side)

    lanes = paired(x[..., :width])
    first, second = lanes.unbind(side)
    rotated = lanes * paired(cos) + torch.stack([-second, first], side) * paired(sin)
    return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., width:]], -1).contiguous()


def _fake(x: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> Tensor:
    return x.new_empty(x.shape)


rotary = define_operator(
    "rotary(Tensor x, Tensor cos, Tensor sin, int width, bool interleaved) -> Tensor", reference, _fake
)
