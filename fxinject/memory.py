"""A shortage of memory passes, so nothing that is kept, such as a slower fallback, may come of it."""

import torch


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raises the shortage that is behind `error`, without the compilers' wrappings, if there is one."""
    behind: BaseException | None = error
    while behind:
        if isinstance(behind, torch.OutOfMemoryError | MemoryError):
            raise behind from None
        behind = getattr(behind, "inner_exception", None) or behind.__cause__
