"""Registers an operator under `fxinject::`, with Triton behind it on CUDA and PyTorch elsewhere."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..torch_internals import parameter_types, write_calls_in_inductor
from .call_site import CallSite, call_source
from .fallback import Launcher

# The plain library interface: `custom_op` would double the host time of each call.
_LIBRARY = torch.library.Library("fxinject", "DEF")
_NEW_SITES: dict[Any, Callable[[], CallSite]] = {}


def takes_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def new_site(operator: Any) -> CallSite:
    return _NEW_SITES[operator]()


def define_operator(
    schema: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    on_cpu: Callable[..., Any] | None = None,
) -> Any:
    """Defines an inference operator. On CUDA it calls `launch` in the module `<name>_kernel`.

    `on_cpu` is a faster form of the reference, which leans on PyTorch's own fused operators.
    """
    quick = on_cpu or reference
    name = _LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))
    launch = Launcher(name, reference)
    _LIBRARY.impl(name, launch, "CUDA")
    _LIBRARY.impl(name, quick, "CPU")
    _LIBRARY.impl(name, reference, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fxinject::{name}", fake, lib=_LIBRARY)

    def direct(*args: Any) -> Any:
        return (launch if takes_kernels(args[0]) else quick if args[0].is_cpu else reference)(*args)

    overloads = getattr(torch.ops.fxinject, name)
    # A replay checks tensors only, so it cannot serve an operator that also takes a size.
    _NEW_SITES[overloads.default] = lambda: CallSite(f"fxinject::{name}", direct, "SymInt" not in schema)
    overloads.sites = defaultdict(_NEW_SITES[overloads.default])
    holds_tensors = ["Tensor" in each for each in parameter_types(overloads.default)]
    write = functools.partial(call_source, f"torch.ops.fxinject.{name}.sites", holds_tensors)
    write_calls_in_inductor(overloads.default, write)
    return overloads.default
