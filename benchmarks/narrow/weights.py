"""Copies of a model with other weights: torchao's, or those that narrow ones stand for."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxinject.hollow import held_by
from fxinject.narrow_weights import Narrow
from fxinject.passes.narrowing import Form
from fxinject.quantising import empty_narrow, narrowed
from fxinject.subclasses import plain_parts
from fxinject.triton_kernels.widen import group_size


def twin_of(model: Any) -> Any:
    """Its parameters are its own, but lie in the same memory."""
    shared: dict[int, Any] = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    return copy.deepcopy(model, shared)


def narrows_of(model: Any) -> dict[str, Narrow]:
    """What the option has made of the parameters, by name."""
    return {name: narrow for name, each in model.named_parameters() if (narrow := held_by(each, Narrow))}


def rounded(model: Any, forms: Mapping[str, Form]) -> Any:
    """The named parameters are narrowed and widened again. Lossless ones must act as the originals."""
    twin = twin_of(model)
    for name, form in forms.items():
        weight = twin.get_parameter(name)
        if form.kind != "lossless" and (parts := narrowed(form.oriented(weight), form.kind)):
            weight.data = Narrow(*parts, form).widened(weight)
    return twin


def linears_of(model: Any) -> list[nn.Linear]:
    """What torchao's `quantize_` takes."""
    return [each for each in model.modules() if isinstance(each, nn.Linear)]


def _quantise(linear: nn.Linear, kind: str) -> None:
    from torchao import quantization as ao

    configs = {
        "int8": ao.Int8WeightOnlyConfig,
        "fp8": ao.Float8WeightOnlyConfig,
        "int4": ao.Int4WeightOnlyConfig,
    }
    settings = {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"} if kind == "int4" else {}
    ao.quantize_(linear, configs[kind](set_inductor_config=False, **settings))


def by_torchao(model: Any, kind: str) -> Any:
    twin = twin_of(model)
    for linear in linears_of(twin):
        _quantise(linear, kind)
        vars(linear).pop("extra_repr", None)  # It cannot be pickled.
        torch.cuda.empty_cache()  # Or the next codes would pin the blocks of these temporaries.
    return twin


def rounded_by_torchao(weight: Tensor, kind: str) -> tuple[Tensor, int]:
    """The matrix that torchao's tensor stands for, and that tensor's bytes."""
    if kind == "int4":
        return _rounded_by_tinygemm(weight.contiguous())
    linear: Any = nn.Linear(1, 1)
    linear.weight = nn.Parameter(weight.contiguous())
    _quantise(linear, kind)
    return linear.weight.dequantize(), sum(each.nbytes for each in plain_parts([linear.weight]))


def _rounded_by_tinygemm(weight: Tensor) -> tuple[Tensor, int]:
    """torchao's int4 tensors need CUDA, so this takes their steps. The groups are as large as ours."""
    from torchao.quantization import quant_primitives as ao

    (width, depth), group = weight.shape, group_size(*empty_narrow(weight.to("meta"), "int4"))
    block, limits = (1, group), (0, 15)
    scale, zero = ao._choose_qparams_affine_tinygemm(
        weight, ao.MappingType.ASYMMETRIC, block, torch.int32, *limits
    )
    codes = ao._quantize_affine_tinygemm(weight, block, scale, zero, torch.int32, *limits)
    # Its kernel rounds once.
    values = ao._dequantize_affine_tinygemm(codes, block, scale, zero, torch.int32, *limits).to(weight.dtype)
    padded = width * (depth + -depth % 1024)
    return values, padded // 2 + padded // group * 2 * weight.itemsize
