"""Registers an operator under `fxinject::`, with Triton behind it on CUDA and PyTorch elsewhere."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ..torch_internals import call_directly_from_inductor, profiler_range

# The plain library interface: `custom_op` would double the host time of each call.
_LIBRARY = torch.library.Library("fxinject", "DEF")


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
    operator = getattr(torch.ops.fxinject, name).default
    label = operator.name()

    def direct(*args: Any) -> Any:
        with profiler_range(label):
            return launch(*args) if args[0].is_cuda else reference(*args)

    call_directly_from_inductor(operator, direct)
    return operator
