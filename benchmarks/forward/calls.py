"""How a contender is called on each batch of a workload, and which of its results are checked."""

import random
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..accuracy import Output, in_float32
from ..cases import OURS, Workload
from ..models import DEVICE, inputs_for, tokenizer_for
from .cases import EAGER, Forward

_CHECKED_BATCHES = 8
_SHORTEST = 4

Batch = dict[str, Tensor]


def batches_of(model: Any, workload: Forward) -> list[Batch]:
    """A prefill is padded on the left, as for `generate()`, and an encoder's batch on the right."""
    lengths, draw = [workload.length], random.Random(0)
    if workload.batches > 1:
        lengths = [
            draw.randint(min(_SHORTEST, workload.length), workload.length) for _ in range(workload.batches)
        ]
    batches = [inputs_for(model, Workload(workload.batch, length, is_padded=True)) for length in lengths]
    if workload.manner == "prefill" or not workload.length:
        return batches
    return [{name: each.flip(1) for name, each in batch.items()} for batch in batches]


def _sentence_encoder(model: Any) -> Any:
    """It loads only from files. Given a plain transformer, it adds mean pooling."""
    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer_for(model).save_pretrained(folder)
        settings = {"dtype": model.dtype}
        return SentenceTransformer(folder, device=DEVICE, local_files_only=True, model_kwargs=settings)


def _texts(batch: Batch) -> list[str]:
    return [" ".join(f"w{token}" for token in row if token) for row in batch["input_ids"].tolist()]


def runner_for(contender: str, model: Any, manner: str) -> Any:
    runner = _sentence_encoder(model) if manner == "encode" else model
    settings: Any = {"backend": OURS} if contender == OURS else {"mode": contender}
    if contender == EAGER:
        return runner
    if manner != "encode":
        return torch.compile(runner, **settings)
    runner.compile(**settings)  # A wrapper's `encode` would be the original's.
    return runner


def calls_for(runner: Any, workload: Forward, batches: list[Batch]) -> list[Callable[[], Any]]:
    if workload.manner == "encode":
        encode = partial(runner.encode, batch_size=workload.batch, show_progress_bar=False)
        return [partial(encode, _texts(batch)) for batch in batches]
    extra = {"logits_to_keep": 1} if workload.manner == "prefill" else {}
    return [partial(runner, **batch, **extra) for batch in batches]


def outputs_of(result: Any, workload: Forward, batch: Batch) -> list[Output]:
    if workload.manner == "encode":
        return [Output(torch.as_tensor(result))]
    is_real = batch["attention_mask"].bool() if "attention_mask" in batch else None
    if workload.manner == "prefill":  # Only the cache shows what the earlier positions computed.
        last_values = result.past_key_values.layers[-1].values
        return [Output(result.logits), Output(last_values.transpose(1, 2).flatten(2), is_real)]
    return [Output(result.last_hidden_state, is_real)]


def checked(workload: Forward) -> range:
    """The numbers of the batches that are compared."""
    return range(0, workload.batches, -(-workload.batches // _CHECKED_BATCHES))


@torch.no_grad()
def expected_of(model: Any, workload: Forward) -> list[list[Tensor]]:
    """For each checked batch, eager's results in float32."""
    batches, expected = batches_of(model, workload), []
    for batch in (batches[number] for number in checked(workload)):
        with in_float32():
            if workload.manner == "encode":
                weights = batch["attention_mask"][..., None]
                result = (model(**batch).last_hidden_state * weights).sum(1) / weights.sum(1)
            else:
                result = calls_for(model, workload, [batch])[0]()
        expected.append([output.values for output in outputs_of(result, workload, batch)])
    return expected
