"""Tiny transformers models with weights that do not hide faults."""

import torch
import transformers as hf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from tests.support import DEVICE, operators_run

VOCABULARY = 97
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2}
_GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4}
_FALCON = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_BART_SIZES = {"layers": 2, "attention_heads": 4, "ffn_dim": 88}

CONFIGS = {
    "opt": ("opt", {**_FALCON, "ffn_dim": 88, "word_embed_proj_dim": 64}),
    "llama": ("llama", _GROUPED),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "gpt_neo": (
        "gpt_neo",
        {
            "hidden_size": 64,
            "num_layers": 2,
            "num_heads": 4,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 8,
        },
    ),
    "gptj": ("gptj", {**_GPT, "rotary_dim": 8}),
    "gpt2": ("gpt2", _GPT),
    "bart": (
        "bart",
        {
            "d_model": 64,
            **{
                f"{side}_{name}": size
                for side in ("encoder", "decoder")
                for name, size in _BART_SIZES.items()
            },
        },
    ),
    "t5": (
        "t5",
        {"d_model": 64, "d_kv": 24, "d_ff": 88, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "bert": ("bert", _LLAMA),
    "gpt_neox": ("gpt_neox", _LLAMA),
    "phi3": ("phi3", _GROUPED),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 24}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 8}),
    "gemma2": ("gemma2", {**_GROUPED, "head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0}),
    "falcon": ("falcon", _FALCON),
    "falcon_grouped": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_alibi": (
        "falcon",
        {**_FALCON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
}
_CHOICES = {**_GROUPED, "num_experts_per_tok": 2}
_SMALL_EXPERTS = {**_CHOICES, "moe_intermediate_size": 24}
MIXTURES = {
    "mixtral": ("mixtral", {**_CHOICES, "num_local_experts": 4}),
    "phimoe": ("phimoe", {**_CHOICES, "num_local_experts": 4}),
    "granitemoe": ("granitemoe", {**_CHOICES, "num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", {**_SMALL_EXPERTS, "num_experts": 6, "shared_expert_intermediate_size": 40}),
    "glm4_moe": (
        "glm4_moe",
        {**_SMALL_EXPERTS, "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 0},
    ),
    "llama4": ("llama4_text", {**_GROUPED, "head_dim": 16, "num_local_experts": 4}),
}
PARTLY_FUSED = {
    "gpt_oss": ("gpt_oss", {**_GROUPED, "head_dim": 16, "num_local_experts": 4, "sliding_window": 8}),
    "deepseek_v3": (
        "deepseek_v3",
        {**_LLAMA, "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8},
    ),
}


def build(name, attention=None, dtype=torch.float32, **changes):
    model_type, settings = (CONFIGS | MIXTURES | PARTLY_FUSED)[name]
    config = hf.AutoConfig.for_model(model_type, **{**_TOKENS, **settings, **changes})
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    model = (hf.AutoModelForMaskedLM if name == "bert" else auto).from_config(
        config, attn_implementation=attention
    )
    # Default initialisation has zero biases, unit gains and near-uniform attention.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, 0.07 if name in ("t5", "gpt_neo") else 0.15)
    return model.to(DEVICE, dtype).eval()


def padded_batch(lengths=(7, 4, 5), width=None, side="left"):
    width = width or max(lengths)
    ids = torch.randint(3, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(width))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def compiled(model, **settings):
    return torch.compile(model, backend="fxinject", **settings)


def generate(model, **arguments):
    torch.manual_seed(1)
    return model.generate(**{"max_new_tokens": 12, "min_new_tokens": 12, **arguments})


def assert_generates_as_eager(fast, model, on_the_loop=True, **arguments):
    expected = generate(model, **arguments)
    assert torch.equal(generate(fast, **arguments), expected)
    with operators_run() as operators:
        assert torch.equal(generate(fast, **arguments), expected)
    assert operators["fxinject::attention"] >= 2
    assert (
        operators["fxinject::decode_step"] >= 11
        if on_the_loop
        else operators["fxinject::attention"] >= 2 * 12
    )
    assert not operators["aten::scaled_dot_product_attention"] and not operators["aten::layer_norm"]


def tokenizer():
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w3"))
    words.pre_tokenizer = Whitespace()
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", padding_side="left", model_input_names=names
    )
