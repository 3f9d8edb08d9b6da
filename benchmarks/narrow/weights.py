"""Copies of a model with other weights: torchao's, or those that our narrow ones stand for."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fxinject.quantising import narrowed
from fxinject.triton_kernels.widen import widened


def twin_of(model: Any) -> Any:
    """Its parameters are its own, but lie in the same memory."""
    shared: dict[int, Any] = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    return copy.deepcopy(model, shared)


def linears_of(model: Any) -> list[nn.Linear]:
    """What torchao's `quantize_` takes."""
    return [each for each in model.modules() if isinstance(each, nn.Linear)]


def torchao_config(kind: str) -> Any:
    from torchao import quantization as ao

    if kind == "int4":
        return ao.Int4WeightOnlyConfig(128, False, int4_packing_format="tile_packed_to_4d")
    config = ao.Int8WeightOnlyConfig if kind == "int8" else ao.Float8WeightOnlyConfig
    return config(set_inductor_config=False)


def by_torchao(model: Any, kind: str) -> Any:
    from torchao.quantization import quantize_

    twin = twin_of(model)
    for linear in linears_of(twin):
        quantize_(linear, torchao_config(kind))
        vars(linear).pop("extra_repr", None)  # It cannot be pickled.
        torch.cuda.empty_cache()  # Or the next codes would pin the blocks of these temporaries.
    return twin


def as_rows(model: Any, name: str) -> Tensor:
    """A parameter with a row for each output."""
    weight = model.get_parameter(name).detach()
    return weight.T if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else weight


def rounded(model: Any, kind: str, names: Collection[str]) -> Any:
    """The named parameters are narrowed and widened again."""
    twin = twin_of(model)
    for name in names:
        rows, own = as_rows(model, name), twin.get_parameter(name)
        own.data = torch.empty_like(own)
        if (parts := narrowed(rows, kind)) is not None:
            rows = widened(*parts, rows.shape[-1], rows.dtype)
        as_rows(twin, name).copy_(rows)
    return twin
