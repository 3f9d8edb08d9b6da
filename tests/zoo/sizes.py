"""Shrinks any transformers configuration, and keeps what makes the model different."""

import re

import transformers as hf

VOCABULARY = 97
WIDTH, HEADS, HEAD, INNER, LAYERS, WINDOW = 64, 4, 16, 88, 2, 4
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab|ngram_vocab_size_base": VOCABULARY,
    r"(cross_attention_|backbone_|pooler_|encoder_|out_|downsample_)?hidden_size(_global)?|d_model|n_embd|dim"
    r"|emb_dim|embed_dim|word_embed_proj_dim|lru_width|d_latents|attention_hidden_size|projector_.*put_dim"
    r"|(pronunciation|shape|ple)_embed_dim|embedding_dim|output_embedding_size": WIDTH,
    r"(input_)?embedding_size|entity_emb_size|true_hidden_size|intra_bottleneck_size|q_lora_rank|o_lora_rank"
    r"|dim_model_base|embedding_rank|prompt_mid_dim|router_hidden_size|projection_dim|output_channels": 32,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|hidden_dim|mlp_dim"
    r"|feed_forward_size": INNER,
    r"(num_)?(.*_)?attention_heads|n_heads?|num_heads|num_query_groups|linear_num_.*heads"
    r"|n_mamba_heads": HEADS,
    r"(swa_|global_|index_|linear_(key_|value_)?)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size"
    r"|index_n_heads|query_pre_attn_scalar"
    r"|kv_lora_rank|v_head_dim|qk_nope_head_dim|hidden_size_per_layer_input": HEAD,
    r"qk_rope_head_dim|rotary_dim|laurel_rank|adapter_rank|hc_lowrank|(mamba_)?(d_state|dt_rank|chunk_size)"
    r"|(ssm_)?state_size|time_step_rank|num_latents|(n_routed|num|num_local|moe_num)_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|n_groups?|zero_expert_num|hc_sinkhorn_iters|o_groups": 2,
    r"topk_group|first_k_dense_replace|(.*_)?(en|de)coder_layers|num_blocks|depth|num_global_layers"
    r"|conf_num_hidden_layers|num_self_attends_per_block": 1,
    r"num_hidden_layers|n_layers?|num_layers(_per_stack)?": LAYERS,
    r"sliding_window(_size)?|attention_(window|chunk_size|window_size)|window_size|local_attention"
    r"|local_radius|index_topk": WINDOW,
    r"(.*_)?max_(.*_)?position(_embedding)?s|n_positions|n_ctx|max_seq_len": 128,
    r"mamba_(n_heads|num_heads)": 8,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm": 2 * WIDTH,
}
_GROUPS = r"(swa_|global_)?num_(key_value|kv)_heads"
_TOKENS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}

_HYBRID = ["linear_attention", "full_attention"]
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_GEMMA3N = {"num_kv_shared_layers": 1, "num_hidden_layers": 3, "intermediate_size": [INNER] * 3}
_GEMMA3N |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_GEMMA3N |= {"activation_sparsity_pattern": [0.95, 0.0, 0.0]}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_FEW_FILTERS = {"num_filters": 2, "depths": [1] * 7}
_AXIAL = {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (8, 16)}
_SHARED_BLOCKS = {
    "layers_block_type": ["hybrid"] * 2,
    "attention_hidden_size": 2 * WIDTH,
    "attention_head_dim": 2 * HEAD,
}

# What no rule by name can know. A dict under a part's name is for that part of the configuration.
_PARTICULAR = {
    **{name: {"head_dim": HEAD} for name in ("hunyuan_v1_dense", "ministral")},
    **{name: {"decoder_start_token_id": 0} for name in ("longt5", "switch_transformers", "t5")},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": LAYERS},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "esmc": {"vocab_size": VOCABULARY},
    "gemma3n": {"text_config": _GEMMA3N, "vision_config": {"architecture": "test_resnet", "model_args": {}}},
    "gemma3n_text": _GEMMA3N,
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 8, "moe_topk": 2},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "chunk_size": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": _AXIAL | {"attn_layers": ["local", "lsh"]},
    "squeezebert": {"embedding_size": WIDTH},
    "vibevoice_asr": {f"{each}_tokenizer_encoder_config": _FEW_FILTERS for each in ("acoustic", "semantic")},
    "wav2vec2": {"conv_dim": [16] * 7},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS,
    "zamba2": _SHARED_BLOCKS | {"n_mamba_heads": 8, "chunk_size": 8},
}


def _size_for(name, old):
    if token := re.fullmatch(r"(.*)_token_(id|index)", name):
        is_valid = isinstance(old, int) and old < 3
        return old if is_valid or old is None else _TOKENS.get(token[1], VOCABULARY - 1)
    if type(old) is not int:
        return old
    return min([old, *(size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))])


def _one_layer_of_each_kind(settings, layers):
    """Cuts the lists that have an entry for each layer."""
    lists = {
        name: each
        for name, each in settings.items()
        if isinstance(each, list | tuple) and len(each) == layers
    }
    kinds = [repr([each[layer] for each in lists.values()]) for layer in range(layers)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:3]
    kept = kept if len(kept) >= LAYERS else range(min(layers, LAYERS))
    return {name: [each[layer] for layer in kept] for name, each in lists.items()}, len(kept)


def _shrunk(config, particular):
    settings = {name: each for name, each in vars(config).items() if name[0] != "_"}
    small = {name: _size_for(name, old) for name, old in settings.items()}
    heads = getattr(config, "num_attention_heads", None)
    for name, old in settings.items():
        if re.fullmatch(_GROUPS, name) and old:
            small[name] = HEADS if old == heads else min(old, 2)
        elif isinstance(old, hf.PreTrainedConfig):
            small[name] = _shrunk(old, particular.get(name, {}))
    depth = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if (settings.get(depth) or 0) > LAYERS:
        lists, layers = _one_layer_of_each_kind(settings, settings[depth])
        small |= lists | ({depth: layers} if lists else {})
    if "qk_rope_head_dim" in small and "qk_head_dim" in small:
        small |= {
            "qk_head_dim": small["qk_nope_head_dim"] + small["qk_rope_head_dim"],
            "num_key_value_heads": HEADS,
        }
        small |= {"head_dim": small["qk_rope_head_dim"]} if "head_dim" in small else {}
    changes = {name: new for name, new in small.items() if new is not settings[name]}
    parts = {name for name in particular if isinstance(settings.get(name), hf.PreTrainedConfig)}
    return type(config)(**changes | {name: each for name, each in particular.items() if name not in parts})


def small_config(model_type, **changes):
    if model_type == "encoder-decoder":
        return hf.EncoderDecoderConfig.from_encoder_decoder_configs(
            small_config("bert"), small_config("bert"), decoder_start_token_id=1, pad_token_id=0
        )
    return _shrunk(hf.AutoConfig.for_model(model_type), _PARTICULAR.get(model_type, {}) | changes)
