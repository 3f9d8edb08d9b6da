"""`init_inference`: DeepSpeed's call, translated into `torch.compile`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .backend import compile_graph
from .options import Options
from .parallel.joining import own_gpu

_ALIASES = {
    "tp": "tensor_parallel",
    "kernel_inject": "replace_with_kernel_inject",
    "max_tokens": "max_out_tokens",
}
_NEEDLESS = (
    *("replace_with_kernel_inject", "replace_method", "enable_cuda_graph", "use_triton", "triton_autotune"),
    *("max_out_tokens", "min_out_tokens", "triangular_masking", "return_tuple", "base_dir"),
)
"""They tell DeepSpeed what fxinject always does, or reads from the graph."""

_LOAD = "load the model with from_pretrained, which maps safetensors without copying them"
_GROUP = "pass tensor_parallel={'tp_group': group}"
_REFUSED: dict[str, tuple[Any, str]] = {
    "checkpoint": (None, _LOAD),
    "training_mp_size": (1, f"merge the checkpoint, and {_LOAD}"),
    "save_mp_checkpoint_path": (None, "keep the original checkpoint, which serves any number of ranks"),
    "injection_policy": (None, "remove it, since layers are found in the graph"),
    "injection_dict": (None, "remove it, since layers are found in the graph"),
    "mpu": (None, _GROUP),
    "ep_size": (1, "remove it and pass mp_size, which splits every expert over the ranks"),
    "moe": (False, "remove it, since experts are found in the graph, and mp_size splits each of them"),
    "quant": (
        None,
        "remove it, and pass dtype=torch.int8, or use torch.compile with options={'weights': 'int4'}",
    ),
    "zero": (None, "remove it, and use more ranks if the model does not fit"),
}
"""Each with the value that asks for nothing, and what to do instead."""

_DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), torch.bfloat16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    "int8": torch.int8,
}


def _settings(config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = json.loads(Path(config).read_bytes())
    if not isinstance(config, Mapping | None):
        raise ValueError(f"fxinject: 'config' takes a dict or the path of a JSON file; got {config!r}")
    settings: dict[str, Any] = {}
    for name, given in (*(config or {}).items(), *arguments.items()):
        if settings.setdefault(name := _ALIASES.get(name, name), given) != given:
            raise ValueError(f"fxinject: {name!r} is given twice, as {settings[name]!r} and as {given!r}")
    known = ("dtype", "mp_size", "tensor_parallel", *_NEEDLESS)
    for name, given in settings.items():
        if name in _REFUSED and given and given != _REFUSED[name][0]:
            raise ValueError(f"fxinject: init_inference cannot honour {name!r}; {_REFUSED[name][1]}")
        if name not in known and name not in _REFUSED:
            raise ValueError(
                f"fxinject: init_inference has no {name!r}; remove it. It takes {', '.join(known)}"
            )
    return settings


def _dtype(given: Any) -> torch.dtype | None:
    name = str(given).lower().removeprefix("torch.")
    if given is not None and name not in _DTYPES:
        raise ValueError(
            f"fxinject: init_inference cannot honour dtype {given!r}; pass float16, bfloat16, float32 or int8"
        )
    return _DTYPES.get(name)


def _dtype_beside_int8(model: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """DeepSpeed's activations are float16. A model that has 16 bits keeps its own, and so does a CPU's."""
    is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in model.parameters())
    return torch.float16 if device.type == "cuda" and not is_half else None


def _ranks(settings: dict[str, Any]) -> tuple[int, Any]:
    """How many ranks share the model, and their group if the caller has made one."""
    given = settings.get("tensor_parallel") or {}
    if not isinstance(given, Mapping) or given.keys() - {"tp_size", "tp_group", "enabled", "tp_grain_size"}:
        raise ValueError(
            f"fxinject: cannot honour tensor_parallel={given!r}; pass {{'tp_size': n}}, or {_GROUP}"
        )
    group = given.get("tp_group")
    sizes: set[Any] = {settings.get("mp_size"), given.get("tp_size"), group and group.size()} - {None}
    if len(sizes) > 1 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(
            f"fxinject: mp_size, tp_size and tp_group must name one positive number; got {sizes}"
        )
    return (max(sizes, default=1), group) if given.get("enabled", True) else (1, None)


def _joined(size: int, group: Any, device: torch.device) -> bool | DeviceMesh:
    if size == 1:
        return False
    if group:
        return DeviceMesh.from_group(group, device.type)
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if world % size:
        raise ValueError(
            f"fxinject: {size} ranks are to share the model, but there are {world} processes. Start the"
            f" script with `torchrun --nproc-per-node {size}`."
        )
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    if size == world:
        return True
    return init_device_mesh(device.type, (world // size, size), mesh_dim_names=("copies", "tp"))["tp"]


def init_inference(model: torch.nn.Module, config: Any = None, **arguments: Any) -> Any:
    """Compiles `model` in place, on this process's GPU and over `mp_size` ranks. See docs/deepspeed.md."""
    settings = _settings(config, arguments)
    dtype, (size, group) = _dtype(settings.get("dtype")), _ranks(settings)
    device = own_gpu() if torch.cuda.is_available() else torch.device("cpu")
    weights, dtype = ("int8", _dtype_beside_int8(model, device)) if dtype == torch.int8 else (None, dtype)
    options: Any = Options(tensor_parallel=_joined(size, group, device), weights=weights)
    model.compile(backend=compile_graph, options=options)
    engine = torch.compile(model.to(device, dtype), backend=compile_graph, options=options)
    vars(engine)["module"] = model
    return engine
