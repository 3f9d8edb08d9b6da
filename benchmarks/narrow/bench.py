"""What a worker process does with one format of a model's weights."""

import functools
import gc
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fxinject.passes.narrowing import Form
from fxinject.subclasses import plain_parts

from .. import bench
from ..calls import Contender, Sample, seconds
from ..cases import OURS, Workload
from .cases import WHOLE, Entry
from .weights import narrows_of


class Warm(NamedTuple):
    first_call_s: float
    rough_ms: float
    """Of one call, while other workers compile."""
    resident_bytes: int
    """After the first call of the process."""
    forms: dict[str, Form]
    sample: Sample


class Bench(bench.Bench):
    def enter(self, entry: Entry, model: Any) -> bool:
        self._entry = entry
        storages = [each.untyped_storage() for each in plain_parts([*model.parameters(), *model.buffers()])]
        self._shared = {StorageWeakRef(each): each.nbytes() for each in storages}
        return self.take(entry.contender, model)

    @functools.cached_property
    def _contender(self) -> Contender:
        kind, contender, is_torchao = self._entry
        if contender != OURS:
            from torchao.quantization.utils import recommended_inductor_config_setter

            recommended_inductor_config_setter()
        return Contender(contender, self._model, None if is_torchao or kind == WHOLE else {"weights": kind})

    @functools.cached_property
    def _resident_bytes(self) -> int:
        """This process's allocator does not count the parent's tensors. They count while it holds them."""
        gc.collect()
        held = sum(size for storage, size in self._shared.items() if not storage.expired())
        return held + torch.cuda.memory_allocated()

    def try_out(self, workload: Workload) -> Warm:
        call = self._contender.call_for(workload)
        self._calls[workload] = [call]
        try:
            first_call, resident = seconds(call), self._resident_bytes
            # All of a batch's logits would take a gigabyte in each worker.
            checked = replace(workload, tokens=min(workload.tokens, 32)) if workload.batch > 1 else workload
            sample = self._contender.sample(checked)
            with self._alone:
                rough_ms = 1e3 * seconds(call) / workload.tokens
        finally:
            torch.cuda.empty_cache()
        narrows = {} if self._entry.is_torchao else narrows_of(self._model)
        return Warm(
            first_call, rough_ms, resident, {name: each.form for name, each in narrows.items()}, sample
        )

    def time(self, workload: Workload, repeats: int) -> float:
        try:
            seconds(self._calls[workload][0])  # The allocator has given its blocks to the other workers.
            return super().time(workload, repeats)
        finally:
            torch.cuda.empty_cache()
