"""A kernel that cannot be built or launched here gives way to its reference, with one warning a cause."""

import contextlib
import contextvars
import importlib
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

_NO_FAULT_OF_THE_KERNEL = ("out of memory", "device-side assert", "during capture", "stream is capturing")
_WARNED: set[str] = set()
_KERNELS_ONLY = contextvars.ContextVar("kernels_only", default=False)


class NoKernel(Exception):
    """A kernel has failed where no reference may take its place."""


@contextlib.contextmanager
def kernels_only() -> Iterator[None]:
    """In the block, a failure raises `NoKernel`. A reference may take an address for the host's."""
    token = _KERNELS_ONLY.set(True)
    try:
        yield
    finally:
        _KERNELS_ONLY.reset(token)


def has_triton() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True


def _is_tritons(error: Exception) -> bool:
    """Triton's failures have no common type, so they are told from bad arguments by where they arise."""
    if any(text in str(error) for text in _NO_FAULT_OF_THE_KERNEL):
        return False
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules += [error.name] if isinstance(error, ImportError) else []
    return any(str(module).partition(".")[0] == "triton" for module in modules)


def _cause(error: BaseException) -> str:
    if not has_triton():
        return "Triton is not installed"
    while error.__cause__:
        error = error.__cause__
    # A compilation error starts with the kernel's source.
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[:300]}"


def _form(argument: Any) -> Hashable:
    """Without lengths, or a failed build would be tried again at each token."""
    if isinstance(argument, list | tuple):
        return tuple(map(_form, argument))
    if isinstance(argument, Tensor):
        return argument.device, argument.dtype, tuple(size == 1 for size in argument.shape)
    return None if type(argument) is int else argument


class Launcher:
    """Calls `launch` in the module `<name>_kernel`, or the reference for calls like one that has failed."""

    def __init__(self, name: str, reference: Callable[..., Any]) -> None:
        self._name, self._reference = name, reference
        self._module: Any = None
        self._failures: dict[Hashable, str] = {}

    def __call__(self, *args: Any) -> Any:
        if not (cause := self._failures and self._failures.get(self._key(args))):
            try:
                # Imported on first use, since Triton does not exist on every platform.
                self._module = self._module or importlib.import_module(f"{__package__}.{self._name}_kernel")
                return self._module.launch(*args)
            except Exception as error:
                if not _is_tritons(error):
                    raise
                cause = self._failures[self._key(args)] = _cause(error)
        if cause not in _WARNED:
            warnings.warn(
                f"fxinject: a kernel ({self._name}) cannot run here, so slower PyTorch operators take the"
                f" place of each that fails for this cause: {cause}",
                stacklevel=2,
            )
            _WARNED.add(cause)
        if _KERNELS_ONLY.get():
            raise NoKernel(f"the {self._name} kernel cannot run here")
        # A cache that the launch has extended no longer ends at its past, so the reference copies that.
        return self._reference(*args)

    @staticmethod
    def _key(args: tuple[Any, ...]) -> Hashable:
        return args[0].shape[-1:], _form(args)
