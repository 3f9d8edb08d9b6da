"""Keeps the ranks in step: they make the same calls, draw the same random numbers and stop together."""

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..hollow import is_hollow
from ..torch_internals import hook_identities
from ..transformers_internals import layers_of
from ..triton_kernels.team import Team
from .shards import origin_of

_DIGEST_BYTES = 32
_TEXT_BYTES = 2**14
_CUDA_STATE_BYTES = 16


def require_process_group() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "fxinject: 'tensor_parallel' needs a process group. Start the script with torchrun, and call"
            " torch.distributed.init_process_group() before torch.compile."
        )


def _checksum(tensor: Tensor) -> int:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)


def require_same_weights(team: Team, model: torch.nn.Module) -> None:
    """Of a matrix it reads only the first, the middle and the last row, as a checkpoint may be mapped."""
    weights = {name: each for name, each in model.named_parameters() if each.numel() and not is_hollow(each)}
    if not team.all_say(len(weights)):
        raise ValueError("fxinject: all ranks must compile the same model, but theirs have other parameters")
    rows = (each[[0, len(each) // 2, -1]] if each.ndim > 1 else each for each in weights.values())
    everyone = torch.stack(team.exchange(torch.tensor([0, *map(_checksum, rows)], device="cpu")))
    for name, differs in zip(weights, (everyone != everyone[0]).any(0)[1:].tolist(), strict=True):
        if differs:
            raise ValueError(
                f"fxinject: {name} differs among the ranks. If it is newly initialised, call"
                " torch.manual_seed with one seed on all ranks before making the model."
            )


def _described_cache(name: str, layers: list[Any]) -> str:
    """The last layer's last position depends on all that came before."""
    keys = getattr(layers[-1], "keys", None)
    if not isinstance(keys, Tensor) or keys.ndim != 4:
        return f"{name} with {len(layers)} layers"
    content = (
        f"from call {origin_of(keys)}"
        if is_hollow(keys)
        else f"with checksum {_checksum(keys[:, :, -1:]):08x}"
    )
    return f"{name} of shape {list(keys.shape)} {content}"


def _described(name: str, given: Any) -> Iterator[str]:
    """A line for each value that steers a call. Of other objects only the class counts."""
    if isinstance(given, Tensor):
        is_weight = isinstance(given, torch.nn.Parameter) or is_hollow(given)
        checksum = "" if is_weight else f" and checksum {_checksum(given):08x}"
        yield f"{name} of shape {list(given.shape)}{checksum}"
    elif isinstance(given, Mapping | list | tuple):
        keys = sorted(given, key=str) if isinstance(given, Mapping) else range(len(given))
        for key in keys:
            yield from _described(f"{name}[{key!r}]" if name else str(key), given[key])
    elif type(given).__name__ == "GenerationConfig":
        yield from _described(name, {key: each for key, each in vars(given).items() if key[0] != "_"})
    elif isinstance(given, int | float | str):
        yield f"{name} = {given!r}"
    elif not isinstance(given, torch.nn.Module) and (layers := layers_of(given)):
        yield _described_cache(name, layers)
    elif given is not None:
        yield f"{name}, a {type(given).__name__}"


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
    with team.calling(), torch.no_grad():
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
        given = [each for each in (*args, *kwargs.values()) if type(each) is Tensor]
        if torch.is_grad_enabled() and any(each.requires_grad for each in given):
            raise RuntimeError(
                "fxinject: a tensor-parallel model gives no gradients, but an input asks for them. Call it"
                " under torch.no_grad(), or detach the input."
            )
        with team.lock:
            if team.is_in_call:
                return function(*args, **kwargs)
            with together(team, model, {"args": args, **kwargs}):
                return function(*args, **kwargs)

    return call


def _require_same_tokens(checksums: Iterable[Tensor]) -> None:
    if len(set(map(int, checksums))) > 1:
        raise RuntimeError(
            "fxinject: the ranks chose different tokens, so a logits processor or a weight differs among them"
        )


def require_same_result(team: Team, sequences: Tensor) -> None:
    _require_same_tokens(team.exchange(torch.tensor([_checksum(sequences)], device="cpu")))


def stop_together(team: Team, sequences: Tensor, is_done: Tensor) -> Tensor:
    """For transformers' loop, where a clock or the caller's code may decide differently on each rank."""
    own = torch.tensor([_checksum(sequences[:, -1]), *is_done.tolist()], device="cpu")
    everyone = torch.stack(team.exchange(own))
    _require_same_tokens(everyone[:, 0])
    return everyone[:, 1:].any(0).to(is_done.device)
