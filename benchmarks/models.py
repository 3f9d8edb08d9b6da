"""Builds models with random weights, so that nothing is downloaded, and counts the bytes that they read."""

from collections import Counter
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from .cases import Workload
from .shapes import DEPTHS, ENCODERS, SHAPES, TINY

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config_for(name: str, is_tiny: bool, layers: int | None = None) -> Any:
    model_type, settings = SHAPES[name]
    cuts = (TINY if is_tiny else {}) | (dict.fromkeys(DEPTHS, layers) if layers else {})
    known = vars(hf.AutoConfig.for_model(model_type))
    settings = settings | {setting: size for setting, size in cuts.items() if setting in known}
    return hf.AutoConfig.for_model(model_type, **settings)


def build(name: str, dtype: torch.dtype, is_tiny: bool, layers: int | None = None) -> Any:
    config = config_for(name, is_tiny, layers)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    auto = hf.AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else auto
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = (hf.AutoModel if name in ENCODERS else auto).from_config(config, dtype=dtype).eval()
    return model.get_encoder() if name in ENCODERS and config.is_encoder_decoder else model


def tokenizer_for(model: Any) -> Any:
    """Token 17 is the word "w17"."""
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(model.config.vocab_size)}, "w3"))
    words.pre_tokenizer = Whitespace()
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", model_input_names=names)


def padding_mask(batch: int, length: int, is_padded: bool) -> torch.Tensor:
    """Padding is on the left. The rows' lengths fall evenly from the whole length to half of it."""
    padding = torch.linspace(0, length // 2 * is_padded, batch).long()
    return (torch.arange(length) >= padding[:, None]).long()


def inputs_for(model: Any, workload: Workload) -> dict[str, torch.Tensor]:
    batch, prompt, seeded = workload.batch, workload.prompt, torch.Generator().manual_seed(0)
    config, name = model.config, model.main_input_name
    if name != "input_ids":
        if name == "pixel_values":
            shape: tuple[int, ...] = (config.num_channels, config.image_size, config.image_size)
        else:
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        return {name: torch.randn((batch, *shape), generator=seeded).to(DEVICE, model.dtype)}
    mask = padding_mask(batch, prompt, workload.is_padded)
    ids = torch.randint(10, 1000, (batch, prompt), generator=seeded) * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def resident_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def weight_bytes_per_token(model: Any) -> int:
    """The weights of the layers that a decode step calls. An embedding table is only looked up.

    Of a stack of experts, those count that one token chooses.
    """
    calls: Counter[torch.nn.Module] = Counter()
    hooks = [
        each.register_forward_hook(lambda module, *_: calls.update([module])) for each in model.modules()
    ]
    model.generate(
        **inputs_for(model, Workload(prompt=2)), min_new_tokens=2, max_new_tokens=2, pad_token_id=0
    )
    for hook in hooks:
        hook.remove()
    read = [each for each, count in calls.items() if count > 1 and not isinstance(each, torch.nn.Embedding)]
    weights = [parameter for module in read for parameter in module.parameters(recurse=False)]
    choices = getattr(model.config, "num_experts_per_tok", 0)
    return sum(each[:choices].nbytes if choices and each.ndim == 3 else each.nbytes for each in weights)


def cache_bytes_per_token(model: Any, workload: Workload) -> float:
    """The keys and values that the mean timed step reads. For Llama, whose layers see every position."""
    config, positions = model.config, workload.prompt + (workload.discount + workload.tokens) / 2
    width = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return workload.batch * positions * width * model.dtype.itemsize
