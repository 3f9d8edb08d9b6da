"""Every model type of the installed transformers, tiny and with weights that do not hide faults."""

import inspect

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

from tests.models import padded_batch
from tests.support import DEVICE
from tests.zoo.sizes import small_config

_KINDS = {
    "causal": (hf.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (hf.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (hf.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech": (hf.AutoModelForSpeechSeq2Seq, ["whisper"]),
    "base": (hf.AutoModel, ["clip", "dinov2", "vit", "wav2vec2"]),
}
NAMES = sorted(f"{model_type}/{kind}" for kind, (_, types) in _KINDS.items() for model_type in types)
_MOST_PARAMETERS = 30 * 10**6


def _randomise(model):
    """Default initialisation has zero biases, unit gains and near-uniform attention."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.1)
        elif parameter.is_floating_point():
            parameter.add_(0.2 * torch.randn_like(parameter))


def build(name, attention=None, dtype=torch.float32):
    model_type, kind = name.split("/")
    maker, config = _KINDS[kind][0], small_config(model_type)
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    settings = {"attn_implementation": attention, "dtype": torch.float32}
    with torch.device("meta"):
        if (size := maker.from_config(config, **settings).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size // 10**6} million parameters")
    torch.manual_seed(0)
    model = maker.from_config(config, **settings)
    with torch.no_grad():
        _randomise(model)
    return model.to(DEVICE, dtype).eval()


def generates(name):
    return name.split("/")[1] in ("causal", "seq2seq", "speech")


def _random(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, model.dtype)


def prompt(name, model):
    """What `generate` takes."""
    config, kind = model.config, name.split("/")[1]
    if kind == "speech":
        return {"input_features": _random(model, 2, config.num_mel_bins, 2 * config.max_source_positions)}
    if model.main_input_name == "input_values" and kind == "base":
        return {"input_values": _random(model, 2, 2000)}
    inputs = padded_batch(side="left" if kind == "causal" else "right")
    if kind == "base":
        side = getattr(config, "vision_config", config).image_size
        takes_text = "input_ids" in inspect.signature(model.forward).parameters
        return {"pixel_values": _random(model, 2, 3, side, side), **(inputs if takes_text else {})}
    return inputs


def forward_inputs(name, model):
    inputs = prompt(name, model)
    if model.config.is_encoder_decoder and not name.endswith("/causal"):
        inputs["decoder_input_ids"] = padded_batch((3,) * len(next(iter(inputs.values()))))["input_ids"]
    return inputs
