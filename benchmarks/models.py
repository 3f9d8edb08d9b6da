"""The shapes of well-known models, built with random weights so that nothing is downloaded."""

from typing import Any

import torch
import transformers as hf

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500000.0}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "bart-large": ("bart", {}),
    "llama-3.2-1b": (
        "llama",
        {
            **_LLAMA_3,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "tie_word_embeddings": True,
        },
    ),
    "opt-1.3b": (
        "opt",
        {"hidden_size": 2048, "ffn_dim": 8192, "num_hidden_layers": 24, "num_attention_heads": 32},
    ),
    "bloom-1.7b": ("bloom", {"hidden_size": 2048, "n_layer": 24, "n_head": 16}),
    "gpt-neo-2.7b": (
        "gpt_neo",
        {
            "hidden_size": 2560,
            "num_layers": 32,
            "num_heads": 20,
            "attention_types": [[["global", "local"], 16]],
        },
    ),
    "gpt-j-6b": ("gptj", {}),
    "llama-3-8b": (
        "llama",
        {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    ),
}


def build(name: str, dtype: torch.dtype, device: str) -> Any:
    model_type, settings = SHAPES[name]
    config = hf.AutoConfig.for_model(model_type, **settings)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, dtype=dtype).eval()


def resident_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def bytes_read_per_token(model: Any) -> int:
    """The weights of the layers that a decode step calls. An embedding table is only looked up."""
    called: list[torch.nn.Module] = []
    hooks = [
        module.register_forward_hook(lambda module, *_: called.append(module)) for module in model.modules()
    ]
    ids = torch.full((1, 2), 5, device=model.device)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2, pad_token_id=0
    )
    for hook in hooks:
        hook.remove()
    every_step = {
        module for module in called if called.count(module) > 1 and not isinstance(module, torch.nn.Embedding)
    }
    return sum(parameter.nbytes for module in every_step for parameter in module.parameters(recurse=False))
