"""Takes the place of transformers' own loops, for every call whose result it can reproduce."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import generation

from ..compiler import Compiler
from ..parallel.agreement import require_same_result
from ..search import Unsupported, read_rules
from ..torch_internals import has_usual_stance
from ..transformers_internals import Request, advanced
from ..triton_kernels.cache import expecting
from .loop import Loop, positions_to_hold
from .program import Programs
from .recording import Recordings
from .state import State

log = logging.getLogger(__name__)

_OUTPUTS = {
    (False, False): generation.GenerateDecoderOnlyOutput,
    (False, True): generation.GenerateEncoderDecoderOutput,
    (True, False): generation.GenerateBeamDecoderOnlyOutput,
    (True, True): generation.GenerateBeamEncoderDecoderOutput,
}


def _require_ordinary(request: Request) -> None:
    config, prompt = request.config, request.prompt
    obstacles = {
        "attentions or hidden states are asked for": config.output_attentions or config.output_hidden_states,
        "torch.compiler.set_stance is in force": not has_usual_stance(),
        "use_cache is off": not request.arguments.get("use_cache"),
        "the cache is the caller's": request.has_callers_cache,
        "the model decodes in a way of its own": request.is_customised,
        "the prompt is not a batch of token ids": prompt.ndim != 2 or not prompt.numel(),
        "the device is neither a CUDA GPU nor the CPU": prompt.device.type not in ("cuda", "cpu"),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise Unsupported(reason)


class Decoder:
    def __init__(self, model: Any, compiler: Compiler, dynamic: bool | None) -> None:
        self._model, self._dynamic, self._team = model, bool(dynamic), compiler.team
        self._programs = Programs(model, compiler)
        self._recordings = Recordings()
        self.batch_sizes: set[int] = set()

    def __call__(self, request: Request, stock: Callable[[], Any]) -> Any:
        """`stock` runs transformers' loop, which goes on from the prefill if that has been done."""
        try:
            loop, logits = self.prepare(request)
        except Unsupported as reason:
            log.info("generate() runs in transformers' loop, because %s", reason)
            loop = None
        # The two loops queue different numbers of steps, and one rank's graph may suit only one of them.
        if self._team and not self._team.all_say(loop.checksum() if loop else -1):
            log.info(
                "generate() runs in transformers' loop, because it does on another rank, or has other rules"
            )
            loop = None
        if not loop:
            return stock()
        self.batch_sizes.add(len(request.prompt))
        return self._finish(request, loop, logits)

    def prepare(self, request: Request) -> tuple[Loop, Tensor]:
        """Runs the prompt and finds the step. Returns the logits for the first new token too."""
        prompt, config = request.prompt, request.config
        _require_ordinary(request)
        rules = read_rules(request.processors, request.criteria, config, *request.special_tokens)
        if rules.max_length <= prompt.shape[1] + 1:
            raise Unsupported("there is no step after the prompt")
        with expecting(positions_to_hold(prompt.shape[1] + 1, rules.max_length) - prompt.shape[1]):
            outputs = request.prefill()
        state = State(prompt, request.arguments, advanced(self._model, outputs, request.arguments))
        batch_varies = self._dynamic or not self.batch_sizes <= {state.batch}
        with request.decoding():
            step = self._programs.find(
                state, rules.max_length - state.length, rules.kind.beams > 1, batch_varies
            )
        keeps_logits = bool(config.return_dict_in_generate and config.output_logits)
        loop = Loop(self._recordings, step, state, rules, keeps_logits)
        # Some models return logits for the whole prompt, which need not stay in memory.
        outputs.logits = outputs.logits[:, -1:].clone()
        return loop, outputs.logits[:, 0]

    def _finish(self, request: Request, loop: Loop, logits: Tensor) -> Any:
        config, state = request.config, loop.state
        result: dict[str, Any] = loop.run(
            request.prompt, logits, request.streamer, config.return_dict_in_generate
        )
        if self._team:
            require_same_result(self._team, result["sequences"])
        if request.streamer is not None:
            request.streamer.end()
        if not config.return_dict_in_generate:
            return result["sequences"]
        if not config.output_scores:
            result.pop("sequences_scores", None)
        result |= {"scores": tuple(loop.scores) or None, "logits": tuple(loop.logits) or None}
        kind = _OUTPUTS[config.num_beams > 1, self._model.config.is_encoder_decoder]
        name = state.cache_name if hasattr(kind, state.cache_name) else "past_key_values"
        return kind(**result, **{name: state.cache})
