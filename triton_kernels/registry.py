"""Registers an operator under `fxinject::`, with Triton behind it on CUDA and PyTorch elsewhere."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..torch_internals import parameter_types, write_calls_in_inductor
from .call_site import CallSite, call_source

# The plain library interface: `custom_op` would double the host time of each call.
_LIBRARY = torch.library.Library("fxinject", "DEF")
_NEW_SITES: dict[Any, Callable[[], CallSite]] = {}


def new_site(operator: Any) -> CallSite:
    return _NEW_SITES[operator]()


def define_operator(schema: str, reference: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an inference operator. On CUDA it calls `launch` in the module `<name>_kernel`."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))

    def launch(*args: Any) -> Any:
        nonlocal launch  # Replaces itself on first use, since Triton does not exist on every platform.
        launch = importlib.import_module(f"{__package__}.{name}_kernel").launch
        return launch(*args)

    _LIBRARY.impl(name, lambda *args: launch(*args), "CUDA")
    _LIBRARY.impl(name, reference, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fxinject::{name}", fake, lib=_LIBRARY)

    def direct(*args: Any) -> Any:
        return launch(*args) if args[0].is_cuda else reference(*args)

    overloads = getattr(torch.ops.fxinject, name)
    # A replay checks tensors only, so it cannot serve an operator that also takes a size.
    _NEW_SITES[overloads.default] = lambda: CallSite(f"fxinject::{name}", direct, "SymInt" not in schema)
    overloads.sites = defaultdict(_NEW_SITES[overloads.default])
    holds_tensors = ["Tensor" in each for each in parameter_types(overloads.default)]
    write = functools.partial(call_source, f"torch.ops.fxinject.{name}.sites", holds_tensors)
    write_calls_in_inductor(overloads.default, write)
    return overloads.default
