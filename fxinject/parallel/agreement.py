"""Keeps the ranks in step: they make the same calls, draw the same random numbers and stop together."""

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import hook_identities
from ..triton_kernels.team import Team
from .joining import require_process_group
from .shards import is_hollow

_DIGEST_BYTES = 32
_TEXT_BYTES = 2**14
_CUDA_STATE_BYTES = 16


def _checksum(tensor: Tensor) -> int:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)


def _described(name: str, given: Any) -> Iterator[str]:
    """A line for each value that steers a call. Of other objects only the class counts."""
    if isinstance(given, Tensor):
        is_weight = isinstance(given, torch.nn.Parameter) or is_hollow(given)
        yield f"{name} of shape {list(given.shape)}" + (
            "" if is_weight else f" and checksum {_checksum(given):08x}"
        )
    elif isinstance(given, Mapping | list | tuple):
        for key, each in (
            sorted(given.items(), key=lambda item: str(item[0]))
            if isinstance(given, Mapping)
            else enumerate(given)
        ):
            yield from _described(f"{name}[{key!r}]" if name else str(key), each)
    elif type(given).__name__ == "GenerationConfig":
        yield from _described(name, {key: each for key, each in vars(given).items() if key[0] != "_"})
    elif given is not None:
        yield (
            f"{name} = {given!r}"
            if isinstance(given, int | float | str)
            else f"{name}, a {type(given).__name__}"
        )


def _as_tensor(data: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(data[:size].ljust(size, b"\n")), dtype=torch.uint8)


def _disagreement(team: Team, text: str) -> ValueError:
    texts = [bytes(each.numpy()) for each in team.exchange(_as_tensor(text.encode(), _TEXT_BYTES))]
    detail = ""
    for rank, other in enumerate(texts):
        lines = (each.decode(errors="replace").split("\n") for each in (texts[0], other))
        for first, second in zip_longest(*lines, fillvalue=""):
            if first != second and not detail:
                detail = (
                    f" Rank 0 has {first or 'nothing more'}, and rank {rank} has {second or 'nothing more'}."
                )
    return ValueError(f"fxinject: all ranks of a tensor-parallel model must make the same call.{detail}")


def _generators(device: torch.device | None) -> list[torch.Generator]:
    on_gpu = device is not None and device.type == "cuda"
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if on_gpu else [])]  # type: ignore[union-attr]


@contextlib.contextmanager
def together(team: Team, model: Any, call: dict[str, Any]) -> Iterator[None]:
    """Checks that all ranks make this call, and lends them the first one's random state for it."""
    require_process_group()
    tensors = [*call["args"], *call.values()] if model is None else model.parameters()
    device = next((each.device for each in tensors if isinstance(each, Tensor)), None)
    # A hook that looks at a split tensor makes its rank gather it.
    hooks = {} if model is None else {"the number of hooks": len(hook_identities(model))}
    text = "\n".join(_described("", call | hooks))
    with team.lock, team.at_end_of_call, torch.no_grad():
        generators = _generators(device)
        own = [each.get_state() for each in generators]
        digest = _as_tensor(hashlib.sha256(text.encode()).digest(), _DIGEST_BYTES)
        padding = [] if len(own) > 1 else [digest.new_zeros(_CUDA_STATE_BYTES)]
        messages = team.exchange(torch.cat([digest, *own, *padding]))
        if not all(torch.equal(each[:_DIGEST_BYTES], digest) for each in messages):
            raise _disagreement(team, text)
        firsts = messages[0][_DIGEST_BYTES:].split([len(own[0]), _CUDA_STATE_BYTES])
        # Ranks that had the same state go on together. Any other gets its own back.
        borrowers = [
            each for each in zip(generators, own, firsts, strict=False) if not torch.equal(*each[1:])
        ]
        for generator, _, first in borrowers:
            generator.set_state(first.clone())
        try:
            yield
        finally:
            for generator, state, _ in borrowers:
                generator.set_state(state)
        team.finish(device)


def in_step(function: Callable[..., Any], team: Team, model: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with together(team, model, {"args": args, **kwargs}):
            return function(*args, **kwargs)

    return call


def stop_together(team: Team, sequences: Tensor, is_done: Tensor) -> Tensor:
    """For transformers' loop, where a clock or the caller's code may decide differently on each rank."""
    own = torch.tensor([_checksum(sequences[:, -1]), *is_done.tolist()], device="cpu")
    everyone = torch.stack(team.exchange(own))
    if (everyone[:, 0] != own[0]).any():
        raise RuntimeError(
            "fxinject: the ranks chose different tokens, so a logits processor differs among them"
        )
    return everyone[:, 1:].any(0).to(is_done.device)
