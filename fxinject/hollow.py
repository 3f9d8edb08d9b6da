"""Tensors whose values lie elsewhere: split over ranks, in a narrow format, or on their old device.

The model's code goes by whole shapes, so it and Dynamo see a *hollow* tensor: as before in shape and dtype,
but with a storage that has no memory and raises a clear error on any access. The values hang on that storage.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .torch_internals import autocast_disabled, real_tensors, without_memory


class Held:
    """What hangs on a hollow tensor."""

    @property
    def error(self) -> str:
        """What an access raises."""
        raise NotImplementedError

    def converted(self, tensor: Tensor, like: Tensor) -> "Held":
        """For when its `tensor` takes the device and dtype of `like`."""
        raise NotImplementedError


_Kind = TypeVar("_Kind", bound=Held)


def held_by(tensor: Tensor, kind: type[_Kind]) -> _Kind | None:
    held, layout = getattr(tensor.untyped_storage(), "held", (None, None))
    # A view shares the storage, but is no use to anyone.
    return held if isinstance(held, kind) and layout == (tensor.shape, tensor.stride()) else None


def is_hollow(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "held")


def hollow(held: Held, shape: Sequence[int], strides: Sequence[int], like: Tensor) -> Tensor:
    tensor = without_memory(shape, strides, like.dtype, like.device, held.error)
    # The stock `is_shared` would abort the process.
    vars(tensor.untyped_storage()).update(held=(held, (tensor.shape, tensor.stride())), is_shared=bool)
    return tensor


def hollow_out(weight: Tensor, held: Held) -> None:
    """Lets go of the weight's memory. It stays the same object, so a tied weight stays tied."""
    weight.data = hollow(held, weight.shape, weight.stride(), weight)


def converted(tensor: Tensor, held: Held, like: Tensor) -> Tensor:
    return hollow(held.converted(tensor, like), tensor.shape, tensor.stride(), like)


@contextlib.contextmanager
def changing(weight: Tensor) -> Iterator[None]:
    """Whatever modes the call or the compile is in, what is made for a weight must outlast them."""
    with real_tensors(), autocast_disabled(), torch.inference_mode(weight.is_inference()), torch.no_grad():
        yield


def is_stack(weight: Tensor) -> bool:
    """Whether it is several matrices, as experts have, and not a filter or a table with a batch axis."""
    return weight.ndim == 3 and len(weight) > 1 and min(weight.shape[1:]) >= 16


def is_matrix_weight(example: object) -> bool:
    """Whether it is a matrix or a stack that can become hollow."""
    if type(example) is not torch.nn.Parameter or example.is_meta or example.layout != torch.strided:
        return False
    return example.ndim == 2 or is_stack(example)


@dataclasses.dataclass
class Waiting(Held):
    """A weight that has been moved or cast. That happens once a graph says which part or form of it must."""

    values: Tensor
    error = (
        "fxinject: this weight was moved or cast after torch.compile, and waits for the first compiled graph"
        " that reads it. To read, change or copy it, call model.state_dict() first, which finishes the move,"
        " or move the model before torch.compile."
    )

    def converted(self, tensor: Tensor, like: Tensor) -> Held:
        # A cast that is still due rounds the values first.
        return self if like.dtype == tensor.dtype else Waiting(self.values.to(tensor.dtype))


def values_of(weight: Tensor) -> Tensor:
    """Those of a waiting weight, as they were before it was moved; otherwise the weight itself."""
    waiting = held_by(weight, Waiting)
    return waiting.values if waiting else weight


def stop_waiting(weight: Tensor) -> None:
    if waiting := held_by(weight, Waiting):
        with changing(weight):
            weight.data = weight.new_empty_strided(weight.shape, weight.stride()).copy_(waiting.values)
