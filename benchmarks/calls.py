"""How each contender is called, and the check of what it computes."""

import functools
import inspect
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf

from .cases import OURS, Workload
from .models import DEVICE, inputs_for, tokenizer_for

_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}


def seconds(call: Callable[[], Any]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


class Sample(NamedTuple):
    """What a call gave for its outer rows, in a form that another process can check."""

    workload: Workload
    sequences: dict[int, list[int]]
    logits: dict[int, np.ndarray]


class Contender:
    """Changes the model and Inductor's settings, so each but eager needs a process of its own."""

    def __init__(self, name: str, model: Any, options: dict[str, Any] | None = None) -> None:
        self.model = model
        self._runner: Any = torch.compile(model, backend=OURS, options=options) if name == OURS else model
        # With a static cache, transformers compiles the decode step itself, in "reduce-overhead" mode.
        is_static = name.startswith("inductor") or name.endswith("static")
        self._cache = {"cache_implementation": "static"} if is_static else {}
        if name == "inductor-tuned":
            from torch._inductor import config

            config.coordinate_descent_tuning = True
        if name.startswith("compiled-forward"):
            self._forward, model.forward = model.forward, torch.compile(model.forward)
        else:
            self._forward = model.forward

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_for(self.model)

    def call_for(self, workload: Workload) -> Callable[..., Any]:
        inputs, tokens = inputs_for(self.model, workload), workload.tokens
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0, **self._cache}
        settings |= _SAMPLING if workload.manner == "sampling" else {"do_sample": False}
        settings["num_beams"] = workload.beams
        if workload.manner == "pipeline":
            pipe = hf.pipeline(
                "text-generation", self._runner, tokenizer=self._tokenizer, device=self.model.device
            )
            texts = self._tokenizer.batch_decode(inputs["input_ids"])
            return functools.partial(pipe, texts, batch_size=workload.batch, **settings)
        generate = functools.partial(self._runner.generate, **inputs, **settings)
        if workload.manner == "streamer":
            return lambda **extra: generate(streamer=hf.TextIteratorStreamer(self._tokenizer, True), **extra)
        return generate

    def logit_error(self, workload: Workload) -> float:
        return self.error_of(self.sample(workload))

    @torch.no_grad()
    def sample(self, workload: Workload) -> Sample:
        if workload.batch > 16:  # The logits would take gigabytes.
            workload = replace(workload, tokens=min(workload.tokens, 16))
        output = self.call_for(workload)(output_logits=True, return_dict_in_generate=True)
        if len(output.logits) != workload.tokens:
            raise RuntimeError(f"took {len(output.logits)} steps for {workload.tokens} tokens")
        sample = Sample(workload, {}, {})
        for row in {0, workload.batch - 1}:
            sources = output.beam_indices[row].tolist() if workload.beams > 1 else [row] * workload.tokens
            logits = torch.stack([step[source] for step, source in zip(output.logits, sources, strict=True)])
            sample.sequences[row], sample.logits[row] = (
                output.sequences[row].tolist(),
                logits.float().numpy(force=True),
            )
        return sample

    @torch.no_grad()
    def error_of(self, sample: Sample) -> float:
        """The relative distance from one uncached eager pass over the same tokens, at the worse row."""
        inputs, errors = inputs_for(self.model, sample.workload), []
        for row, tokens in sample.sequences.items():
            own = {name: each[row : row + 1] for name, each in inputs.items()}
            sequence = torch.tensor([tokens[:-1]], device=DEVICE)
            expected = self._uncached_logits(own, sequence, sample.workload.tokens).float()
            errors.append(
                (torch.from_numpy(sample.logits[row]).to(DEVICE) - expected).norm() / expected.norm()
            )
        return torch.stack(errors).max().item()

    def _uncached_logits(self, inputs: dict[str, Any], sequence: torch.Tensor, count: int) -> torch.Tensor:
        if self.model.config.is_encoder_decoder:
            inputs = {**inputs, "decoder_input_ids": sequence}
        else:
            inputs = {"input_ids": sequence[:, int((inputs["attention_mask"] == 0).sum()) :]}
        if "logits_to_keep" in inspect.signature(self._forward).parameters:
            inputs["logits_to_keep"] = count
        return self._forward(**inputs, use_cache=False).logits[0, -count:]
