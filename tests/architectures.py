"""Real model classes at a tiny size, with random weights. The GPU benchmark imports this without Polars."""

_TOKEN_SETTINGS = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
# Weights this large make every response depend on the whole prompt.
_DECODER = _TOKEN_SETTINGS | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
# A window shorter than every prompt.
_WINDOWED = _DECODER | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONFIGS = {
    "mistral": _DECODER | {"sliding_window": 16},
    "qwen2": _WINDOWED | {"use_sliding_window": True, "num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen3": _WINDOWED | {"use_sliding_window": True},
    "gemma3_text": _WINDOWED,
    "gemma3": {
        "text_config": _WINDOWED,
        "vision_config": _VISION | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
        "initializer_range": 0.2,
    },
    "gpt2": _TOKEN_SETTINGS
    | {"n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.2, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {key: value for key, value in _DECODER.items() if key not in ("num_key_value_heads", "head_dim")},
    "bart": _TOKEN_SETTINGS
    | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2, "forced_eos_token_id": None},
    "bloom": _TOKEN_SETTINGS | {"hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "openai-gpt": _TOKEN_SETTINGS | {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2},
    "mamba": _TOKEN_SETTINGS | {"hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2},
    "t5": _TOKEN_SETTINGS
    | {
        "d_model": 32,
        "d_ff": 32,
        "feed_forward_proj": "gated-gelu",
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 2,
    },
}


# `make_tiny_config` gives these values to whichever of the fields a config has.
_TINY_FIELDS = {
    64: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff intermediate_size_mlp "
    "dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size global_head_dim",
    16: "head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input mamba_d_state mamba_chunk_size chunk_size rotary_dim",
    7: "sliding_window attention_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads mamba_n_heads",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    200: "vocab_size vocab_size_per_layer_input",
}
_TINY_OVERRIDES = {
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"floor_scale": 8192},
    "moshi": {"sliding_window": 100},  # Its cache applies the window, and its mask does not.
    "mamba2": {"num_heads": 8, "n_groups": 1},
}


def make_tiny_config(model_type):
    """Shrink the default config of any model type, keeping its other settings."""
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(model_type).to_dict()
    if text_config := defaults.get("text_config"):
        text_config = make_tiny_config(text_config["model_type"]).to_dict()
        return AutoConfig.for_model(model_type, text_config=text_config)
    fields = {name: size for size, names in _TINY_FIELDS.items() for name in names.split() if name in defaults}
    fields = {name: size for name, size in fields.items() if defaults[name] is not None or name == "head_dim"}
    if "num_key_value_heads" in defaults and "kv_lora_rank" not in fields:
        fields["num_key_value_heads"] = 2
    fields |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
    return AutoConfig.for_model(model_type, **fields | _TINY_OVERRIDES.get(model_type, {}))


def save_random_weights(model_type, directory, seed=0, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = AutoConfig.for_model(model_type, **_CONFIGS.get(model_type, _DECODER) | overrides)
    torch.manual_seed(seed)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(directory)
