"""The configurations of well-known models: transformers' model type, and what differs from its defaults."""

from typing import Any

Shape = tuple[str, dict[str, Any]]


def _sizes(width: int, inner: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


def _both_sides(**sizes: int) -> dict[str, int]:
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


_LLAMA_3 = {"vocab_size": 128256, "rope_theta": 500000.0, "max_position_embeddings": 131072}
MAIN: dict[str, Shape] = {
    "gpt2": ("gpt2", {}),
    "bart-large": ("bart", {}),
    "llama-3.2-1b": ("llama", {**_LLAMA_3, **_sizes(2048, 8192, 16, 32, 8), "tie_word_embeddings": True}),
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
            # It does not scale its scores. With the default of 0.02, rounding would swamp the logit check.
            "initializer_range": 0.006,
            "attention_types": [[["global", "local"], 16]],
        },
    ),
    "gpt-j-6b": ("gptj", {}),
    "llama-3-8b": ("llama", {**_LLAMA_3, **_sizes(4096, 14336, 32, 32, 8)}),
}
OTHERS: dict[str, Shape] = {
    "whisper-small": (
        "whisper",
        {"d_model": 768, **_both_sides(layers=12, attention_heads=12, ffn_dim=3072)},
    ),
    "gemma-3-1b": (
        "gemma3_text",
        {**_sizes(1152, 6912, 26, 4, 1), "vocab_size": 262144, "sliding_window": 512},
    ),
    "qwen2.5-7b": ("qwen2", {**_sizes(3584, 18944, 28, 28, 4), "vocab_size": 152064, "rope_theta": 1e6}),
}
_QWEN_3 = {**_sizes(2048, 6144, 48, 32, 4), "head_dim": 128, "norm_topk_prob": True}
# With a quarter of their layers, so that the peers compile in a minute or two.
MIXTURES: dict[str, Shape] = {
    "qwen3-30b-a3b/4": ("qwen3_moe", {**_QWEN_3, "num_hidden_layers": 12}),
    "mixtral-8x7b/4": ("mixtral", {"num_hidden_layers": 8}),
}
_LARGEST: dict[str, Shape] = {
    "llama-3-70b": ("llama", {**_LLAMA_3, **_sizes(8192, 28672, 80, 64, 8)}),
    "qwen3-30b-a3b": ("qwen3_moe", _QWEN_3),
}
ENCODERS: dict[str, Shape] = {
    "bert-base": ("bert", {}),
    "t5-base-encoder": ("t5", {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}),
    "minilm-l6": ("bert", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "vit-b/16": ("vit", {}),
    "whisper-small-encoder": OTHERS["whisper-small"],
    "modernbert-base": ("modernbert", {}),
    "mpnet-base": ("mpnet", {"max_position_embeddings": 514}),
}
SHAPES = MAIN | OTHERS | MIXTURES | _LARGEST | ENCODERS
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "encoder_layers", "decoder_layers")

TINY = {
    **_sizes(64, 96, 2, 4, 2),
    **_both_sides(layers=2, attention_heads=4, ffn_dim=96),
    **{
        "moe_intermediate_size": 32,
        "ffn_dim": 96,
        "rotary_dim": 8,
        "attention_types": [[["global", "local"], 1]],
    },
    **{"n_embd": 64, "n_layer": 2, "n_head": 4, "d_model": 64, "num_layers": 2, "num_heads": 4},
    **{"d_ff": 96, "d_kv": 16, "image_size": 48, "max_source_positions": 30, "local_attention": 8},
}
"""Replaces whichever of these settings a configuration has, to try the benchmarks out without a GPU."""
