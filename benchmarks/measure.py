"""Measures one way of running one model. Each runs in a process of its own."""

import dataclasses
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers as hf

from .models import resident_bytes

CONTENDERS = ("eager", "inductor", "inductor-tuned", "fxinject")


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    prompt: int
    tokens: int
    repeats: int


@dataclasses.dataclass(frozen=True)
class Result:
    wall_ms: float
    gpu_ms: float
    launches: float
    """These three are per token, prefill included."""
    layer_launches: float | None
    peak_bytes: int
    first_call_s: float
    logit_error: float
    """The relative distance from eager's logits for the same tokens."""


def _generate_of(contender: str, model: Any) -> Callable[..., Any]:
    if contender == "eager":
        return model.generate
    if contender == "fxinject":
        return torch.compile(model, backend="fxinject").generate  # type: ignore[attr-defined]
    # With a static cache, transformers compiles the decode step itself, in "reduce-overhead" mode.
    torch._inductor.config.coordinate_descent_tuning = contender == "inductor-tuned"
    return lambda **arguments: model.generate(**arguments, cache_implementation="static")


def _tune_one_at_a_time(gpu: Any) -> None:
    """Inductor picks kernels by timing them, which another process's tuning would distort."""
    from torch._inductor.runtime.benchmarking import benchmarker

    time_kernel = benchmarker.benchmark_gpu

    def alone(*args: Any, **kwargs: Any) -> Any:
        with gpu:
            return time_kernel(*args, **kwargs)

    benchmarker.benchmark_gpu = alone  # type: ignore[method-assign]


def _seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _gpu_events(call: Callable[[], Any]) -> list[Any]:
    """The kernels and copies that a call runs, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(call)
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    on_gpu = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
    return sorted(
        (each for each in on_gpu if not each.is_user_annotation()), key=lambda each: each.start_ns()
    )


def _launches_per_layer(events: list[Any], model: Any) -> float | None:
    """The usual count of launches from one layer's attention to the next layer's."""
    marks = [place for place, event in enumerate(events) if event.name() == "fxinject_attention"]
    marks = marks[:: 2 if model.config.is_encoder_decoder else 1]
    return statistics.median(b - a for a, b in itertools.pairwise(marks)) if marks else None


def _logit_error(model: Any, inputs: dict[str, Any], output: Any) -> float:
    logits, sequences = torch.stack(output.logits, 1).float(), output.sequences[:, :-1]
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            expected = model(**inputs, decoder_input_ids=sequences).logits
        else:
            expected = model(sequences).logits[:, -logits.shape[1] :]
    return ((logits - expected).norm() / expected.float().norm()).item()


def serve(contender: str, workload: Workload, gpu: Any, parent: Connection) -> None:
    """Takes a model, warms up, says so, and measures once the parent replies that the machine is quiet."""
    hf.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    _tune_one_at_a_time(gpu)
    model = parent.recv()
    torch.manual_seed(0)
    ids = torch.randint(10, 1000, (workload.batch, workload.prompt), device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    generate, tokens = _generate_of(contender, model), workload.tokens

    def call(**extra: Any) -> Any:
        return generate(
            **inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0, **extra
        )

    first_call = _seconds(call)
    if contender != "eager":
        call()
    # The weights belong to the parent process, so this one's allocator does not count them.
    peak = resident_bytes(model) + torch.cuda.max_memory_allocated()
    error = _logit_error(model, inputs, call(output_logits=True, return_dict_in_generate=True))
    parent.send(True)
    parent.recv()
    wall = statistics.median(_seconds(call) for _ in range(workload.repeats))
    events = _gpu_events(call)
    gpu_ms = sum(event.duration_ns() for event in events) / 1e6
    per_token = (1e3 * wall / tokens, gpu_ms / tokens, len(events) / tokens)
    parent.send(Result(*per_token, _launches_per_layer(events, model), peak, first_call, error))
